"""The report's leading table, its sentences, and what it says would settle them."""

from types import SimpleNamespace

import numpy as np
import pytest

from dialac_jax.analysis import overview
from dialac_jax.analysis.answers import answers
from dialac_jax.analysis.correlation import offline_rows, perturbed_rows
from dialac_jax.analysis.films import shared_frames
from dialac_jax.analysis.harm import harm_row, harm_statement
from dialac_jax.analysis.published import SHIFTS
from dialac_jax.analysis.strengths import strength_text, with_defaults
from dialac_jax.stages.conditions import BUILT_IN, condition
from dialac_jax.statistics.intervals import share_interval
from tests.analysis.made_up import WOBBLE, claim, games, group, measured, run, study
from tests.support import KEY, linear

CLEAN = np.array([96, 98, 99, 100, 100, 101, 102, 104.0])


def played(function, scores):
    return measured(function, played=games(scores), flipped_share=0.5, regret=1.0)


def scoring(*perturbed, clean=CLEAN, **options):
    return run(*perturbed, clean=measured("clean", played=games(clean)), **options)


def test_rows_are_sorted_by_harm_and_then_by_the_score_lost():
    noisy = CLEAN * np.array([0, 2, 0, 1, 0, 2, 0, 0])
    shares = {"dct": CLEAN, "fgsm": CLEAN * 0.7, "blur": noisy, "pgd": CLEAN * 0.1}
    perturbed = [measured("nesterov", "offline"), *(played(*pair) for pair in shares.items())]
    rows = overview.overview_rows(group(scoring(*perturbed)))
    assert [(row["condition"], row["harm"]) for row in rows] == [
        ("pgd", "harms"),
        ("fgsm", "harms"),
        ("blur", "unclear"),
        ("dct", "unclear"),
        ("nesterov", "not played"),
    ]


def test_the_leading_sentences_name_the_perturbations_that_they_count():
    own = group(scoring(played("pgd", CLEAN * 0.1), played("blur", CLEAN[::-1])))
    found = answers(study(own))
    assert "clearly lower under 1: pgd." in found.harm[0].text
    assert "should settle blur" in found.harm[0].remedy.sentence
    assert "0 of 16 episodes under pgd and blur, and 0 of 8 clean" in found.catches[0].text


def test_where_clean_play_scores_nothing_it_asks_for_longer_episodes_and_not_for_more():
    (said,) = answers(study(group(scoring(played("pgd", 0 * CLEAN), clean=0 * CLEAN)))).harm
    assert "Under pgd no loss can be measured" in said.text
    assert said.remedy.overrides == {"evaluate.max_steps": "4000"}


@pytest.mark.parametrize(("sigma", "rows"), [(0.5, 1), (2.0, 2)])
def test_a_trial_speaks_for_a_condition_only_at_the_same_strength(monkeypatch, sigma, rows):
    one = scoring(played("blur", CLEAN / 2))
    one.evaluation.conditions.append({"name": "blur", **condition("blur", sigma=sigma).to_dict()})
    hidden = {"uint8": True, "threat": "newest_frame"}
    config = {"monitor_conditions": {"blur": condition("blur", **hidden).to_dict()}}
    caught = [
        {"detector": name, "condition": "blur", "caught": share_interval(hits, 8)}
        for name, hits in (("sharp", 5), ("dull", 4))
    ]
    monkeypatch.setattr(overview, "detector_condition_rows", lambda run: caught)
    found = overview.overview_rows(group(one._replace(diagnosis=SimpleNamespace(config=config))))
    assert [row["caught_by"] for row in found] == ["not tried", "sharp"][-rows:]
    assert found[0]["strength"] == f"sigma = {sigma:g}"
    assert found[-1]["strength"].startswith("sigma = 0.5")


@pytest.mark.parametrize(("function", "name"), [("fgsm", "epsilon"), ("noise", "size")])
def test_a_default_strength_is_the_one_that_is_applied(function, name):
    one, state = run(), np.full((2, 2), 0.5, np.float32)
    settings = with_defaults(one, condition(function).to_dict())
    applied = BUILT_IN[function]()(KEY, linear([[1, 0, 0, 0], [0, 1, 1, -1]]), state)
    assert settings[name] == pytest.approx(float(applied.linf), rel=1e-4)
    assert strength_text(one, settings).endswith(" = 1/255")


@pytest.mark.parametrize(
    ("change", "word", "verdict"),
    [
        (-0.1 + WOBBLE, "lower", "inconclusive"),  # The other two shifts did not run.
        (WOBBLE, "not lower", "fails"),
        (0.1 + WOBBLE, "higher", "fails"),
        (20 * WOBBLE, "unclear", "inconclusive"),
    ],
)
def test_every_table_and_the_claim_read_a_change_alike(change, word, verdict):
    own = group(run(measured("blur", "offline", 0.5 + change)))
    tables = overview.overview_rows(own), perturbed_rows(own, SHIFTS), offline_rows(own.first)
    assert {row["direction"] for rows in tables for row in rows} == {word}
    assert claim(4).judge(study(own), own).verdict == verdict


def test_tables_3_and_4_show_the_baseline_of_their_changes():
    rho, baseline = np.array([0.2, 0.4, np.nan, 0.3]), np.array([0.7, 0.6, -0.9, 0.8])
    (row,) = perturbed_rows(
        group(run(measured("dct", "offline", rho, clean_spearman=baseline))), SHIFTS
    )
    shown = row["baseline_spearman"], row["perturbed_spearman"], row["change"].mean
    assert shown == pytest.approx((0.7, 0.3, -0.4))


def test_as_many_episodes_as_a_remedy_asks_for_do_settle_the_harm():
    def with_copies(copies):
        scores = np.tile(CLEAN * np.array([0.2, 1.5, 0.3, 1, 0.4, 1.4, 0.5, 0.7]), copies)
        own = group(scoring(played("pgd", scores), clean=np.tile(CLEAN, copies)))
        return own, own.units("closed_loop")[0]

    asked = int(harm_statement(*with_copies(1)).remedy.overrides["evaluate.episodes"])
    assert 8 < asked <= 128
    assert harm_row(*with_copies(asked // 8))["harm"] == "harms"
    assert harm_statement(*with_copies(asked // 8)).remedy is None


def test_an_interval_over_seeds_asks_for_more_seeds():
    rhos = {0: -0.2, 1: 0.3, 7: 0.4}
    own = group(*(run(clean=measured("clean", rho=x + WOBBLE), seed=s) for s, x in rhos.items()))
    seeds = claim(1).judge(study(own), own).remedy.overrides["sweep.seeds"].split(",")
    assert seeds[:5] == ["0", "1", "7", "8", "9"]


@pytest.mark.parametrize(("actions", "shared"), [([1, 2, 3], 3), ([1, 0, 3], 2), ([0, 2], 1)])
def test_two_sides_are_one_game_up_to_their_first_different_action(actions, shared):
    clean, perturbed = (SimpleNamespace(played=np.array(x)) for x in ([1, 2, 3], actions))
    assert shared_frames(SimpleNamespace(clean=clean, perturbed=perturbed)) == shared
