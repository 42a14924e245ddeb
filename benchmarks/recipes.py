"""The comparison by which the trainer's defaults were picked: each recipe on each game, briefly.

    taskset -c 0 python -m benchmarks.recipes [GAME ...]

It takes about 12 minutes a training, so `make bench` leaves it out, and it skips those that
figures.json has. Scores are on validation seeds.
"""

import itertools
import sys
import tempfile

import dialac_jax as dx
from benchmarks.figures import record, rows_so_far
from dialac_jax.analysis.wording import points

STEPS, GAMES_PLAYED, GAME_STEPS = 300_000, 16, 5_000
GAMES = (
    *("Boxing", "Breakout", "Pong", "SpaceInvaders"),
    *("RoadRunner", "BankHeist", "Seaquest", "Riverraid", "Jamesbond", "TimePilot"),
)
GENTLE = {
    "learning_rate": 6e-4,
    "weight_decay": 0.03,
    "samples_per_step": 2.0,
    "revival_period_steps": 50_000,
}
RECIPES = {
    "middle": GENTLE | {"return_steps": 5, "discount": 0.98},
    "near": GENTLE | {"return_steps": 3, "discount": 0.95},
    "far": {
        "learning_rate": 1.5e-3,
        "weight_decay": 0.1,
        "samples_per_step": 3.0,
        "revival_period_steps": 0,
        "return_steps": 10,
        "discount": 0.99,
    },
}


def trained(game, recipe):
    settings = dx.TrainSettings(
        steps=STEPS, validation_period_steps=STEPS, validation_games=1, **recipe
    )
    with tempfile.TemporaryDirectory() as folder:
        return dx.train(game, folder, settings)


def score(policy, **options):
    trace = dx.rollout(
        policy,
        episodes=GAMES_PLAYED,
        max_steps=GAME_STEPS,
        purpose="validation",
        measure=None,
        **options,
    )
    return points(dx.mean_interval(trace.scores))


def rows(games):
    yield from (done := rows_so_far("recipes"))
    skipped = {(row["game"], row["recipe"]) for row in done}
    for game, name in itertools.product(games, RECIPES):
        if (game, name) not in skipped:
            yield row(game, name, trained(game, RECIPES[name]))


def row(game, name, policy):
    scores = {"score": score(policy), "random play": score(policy, epsilon=1.0)}
    return {"game": game, "recipe": name, **scores}


if __name__ == "__main__":
    record("recipes", rows(sys.argv[1:] or GAMES), "envpool")
