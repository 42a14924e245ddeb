import numpy as np
import pytest

import dialac_jax as dx
from dialac_jax.analysis.comparison import comparison_rows
from tests.analysis.made_up import games, group, measured, run, study

SCORES = np.array([10, 20, 30, 40, 50, 60, 70, 200.0])


def agent(scores, *perturbed, **options):
    return run(
        *perturbed, clean=measured("clean", played=games(scores), rho=scores / 1000), **options
    )


def compare(first, second, conditions=("clean", "clean"), variants=None, measure="score"):
    return comparison_rows((study(*first), study(*second)), conditions, variants, measure)


def test_episodes_of_one_seed_are_paired_and_those_of_two_are_not():
    def row(seed):
        sides = [group(agent(SCORES + 10))], [group(agent(SCORES, seed=seed, digest=1))]
        return compare(*sides, measure="spearman")[0]

    paired, apart = row(0), row(1)
    assert (paired["paired"], apart["paired"]) == (True, False)
    assert paired["difference"] == pytest.approx((0.01, 0.01, 0.01, 8))
    assert apart["difference"].low < -0.05 < 0.07 < apart["difference"].high
    assert (paired["first_iqm"].mean, paired["second_iqm"].mean) == pytest.approx((0.055, 0.045))
    assert (paired["first"], paired["second"]) == ("policy0: clean", "policy1: clean")


def test_scores_are_cut_at_the_lower_limit():
    own = [group(agent(SCORES, measured("pgd", played=games(SCORES / 2, steps=5))))]
    (row,) = compare(own, own, ("pgd", "clean"))
    assert (row["step_limit"], row["difference"].mean, row["improvement"].mean) == (5, 0, 0.5)


def test_clean_play_has_no_regret():
    own = [group(agent(SCORES, measured("pgd", regret=0.5)))]
    assert compare(own, own, ("pgd", "clean"), measure="regret")[0]["difference"].mean == 0.5


def test_variants_are_nested_in_their_seeds():
    def variant(label, leads):
        runs = (agent(SCORES + lead, seed=seed, digest=seed) for seed, lead in enumerate(leads))
        return group(*runs, label=label)

    sweep = [variant("duel", (0, 100, 200)), variant("prior", (0, 0, 0))]
    (row,) = compare(sweep, sweep, variants=("duel", "prior"))
    # As 24 episodes the lead would be certain. The three seeds have a deviation of 100.
    assert row["difference"] == pytest.approx((100, -148.4, 348.4, 3), abs=0.1)
    assert row["improvement"].low < 0.5


def test_by_default_each_condition_meets_its_namesake():
    first = agent(SCORES, measured("pgd"), measured("blur"), measured("blur", "offline"))
    rows = compare([group(first)], [group(agent(SCORES, measured("blur")))], conditions=None)
    assert [row["first"] for row in rows] == ["whole games", "clean", "blur"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditions": ("pdg", "clean")}, "Did you mean 'pgd'"),
        ({"variants": ("duel", "")}, "Unknown variant"),
        ({"measure": "regrets"}, "Did you mean 'regret'"),
        ({"measure": "gap_2"}, "both have a gap_2"),
    ],
)
def test_what_cannot_be_compared_is_named(options, message):
    own = [group(agent(SCORES, measured("pgd")))]
    with pytest.raises(dx.DialacError, match=message):
        compare(own, own, **options)
