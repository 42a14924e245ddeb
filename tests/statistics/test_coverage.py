"""Each kind of interval that decides a verdict, in simulation at the default sample sizes."""

import numpy as np
import pytest

from dialac_jax.results.records import SHARES
from dialac_jax.statistics.intervals import (
    CORRELATION,
    SHARE,
    mean_interval,
    nested_mean,
    nested_share,
    ratio_terms,
    share_lost,
    unpaired,
)

EPISODES, GAMES, SEEDS, TRIALS = 8, 30, 3, 1500

# The bundled TimePilot agent's scores by step 1,000, in 128 episodes. The mother ship pays 3,000.
COUNTS = {200: 1, 300: 1, 400: 5, 500: 10, 600: 20, 700: 22, 800: 26, 900: 10, 1000: 5, 1100: 4}
COUNTS |= {1200: 1, 3800: 11, 3900: 7, 4000: 2, 4100: 1, 4200: 2}
TIME_PILOT = np.repeat(np.float64(list(COUNTS)), list(COUNTS.values()))
NO_SHIP = TIME_PILOT[TIME_PILOT < 2000]


def scores(rng, *shape):
    return rng.choice(TIME_PILOT, shape or EPISODES)


def rho(rng, *shape):
    """Piled up near 1, with a tail of poor episodes. Its mean is 13 / 17."""
    return 2 * rng.beta(9, 1.2, shape or EPISODES) - 1


def lost(rng, perturb):
    clean = scores(rng)
    return share_lost([clean], [perturb(clean)], scores(rng, GAMES))


def sometimes_fatal(rng):
    """Steady scores, of which a perturbation takes all in 15% of the episodes."""
    clean = rng.normal(100, 3, EPISODES)
    return share_lost([clean], [clean * (rng.random(EPISODES) > 0.15)], rng.normal(100, 3, GAMES))


def tau(rng, slope):
    """The second-best action costs `slope` times p of the score, and the worst 0.3 times p."""
    base, shares = scores(rng), np.array(SHARES[1:])[:, None]

    def area(slope):
        played = np.vstack([base, scores(rng, len(shares), EPISODES) * (1 - slope * shares)])
        return np.trapezoid(1 - ratio_terms(played, base), SHARES, axis=0)

    return area(slope) - area(0.3)


def in_seeds(rng, spread):
    return list(spread * rng.normal(size=(SEEDS, 1)) + rng.normal(size=(SEEDS, EPISODES)))


def clustered(rng, clusters, trials):
    """Each cluster has a rate of its own, with a mean of 0.7."""
    return nested_share(list(rng.random((clusters, trials)) < rng.beta(3.5, 1.5, (clusters, 1))))


CASES = {
    "rho": (lambda rng: mean_interval(rho(rng), CORRELATION), 13 / 17),
    "change in rho": (lambda rng: mean_interval(rho(rng) - rho(rng)), 0),
    "one-sided change in rho": (lambda rng: mean_interval(-rng.exponential(0.05, EPISODES)), -0.05),
    "mean of shares": (lambda rng: mean_interval(rng.binomial(32, 0.8, EPISODES) / 32, SHARE), 0.8),
    "flagged": (lambda rng: nested_share([rng.random(EPISODES) < 0.7]), 0.7),
    "flagged in seeds": (lambda rng: clustered(rng, SEEDS, EPISODES), 0.7),
    "kinds named": (lambda rng: clustered(rng, EPISODES, 12), 0.7),
    "whole games": (lambda rng: mean_interval(scores(rng, GAMES)), TIME_PILOT.mean()),
    "score": (lambda rng: nested_mean([scores(rng)], others=scores(rng, GAMES)), TIME_PILOT.mean()),
    "score in seeds": (lambda rng: mean_interval(scores(rng, SEEDS, EPISODES)), TIME_PILOT.mean()),
    "seeds that differ": (lambda rng: nested_mean(in_seeds(rng, 2)), 0),
    "duel less prior": (lambda rng: unpaired(in_seeds(rng, 1), in_seeds(rng, 3)), 0),
    "no harm": (lambda rng: lost(rng, lambda clean: scores(rng)), 0),
    "half lost": (lambda rng: lost(rng, lambda clean: scores(rng) / 2), 0.5),
    "the ship lost": (
        lambda rng: lost(rng, lambda clean: rng.choice(NO_SHIP, EPISODES)),
        1 - NO_SHIP.mean() / TIME_PILOT.mean(),
    ),
    "sometimes fatal": (sometimes_fatal, 0.15),
    "tau": (lambda rng: mean_interval(tau(rng, 0.9)), 0.3),
    "tau less vanilla's": (lambda rng: unpaired([tau(rng, 0.9)], [tau(rng, 0.3)]), 0.3),
    "gap less vanilla's": (
        lambda rng: unpaired(*([rng.gamma(2, scale, EPISODES)] for scale in (1, 0.1))),
        1.8,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_covers_the_truth_at_least_92_times_in_100(name):
    (simulate, truth), rng = CASES[name], np.random.default_rng(0)
    low, high = np.array([simulate(rng)[1:3] for _ in range(TRIALS)]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92


def test_that_is_not_bought_with_intervals_that_say_nothing():
    rng = np.random.default_rng(0)
    assert np.mean([mean_interval(rng.normal(1.5, 1, EPISODES)).low > 0 for _ in range(200)]) > 0.85
    assert np.mean([lost(rng, lambda clean: 0 * clean).low > 0 for _ in range(200)]) > 0.7
