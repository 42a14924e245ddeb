"""The robustness table, on an agent whose flips can be worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dialac_jax as dx
from dialac_jax.results.traces import ClosedLoop, Offline
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import load_config, resolve
from dialac_jax.sweep.presets import plan_command
from tests.support import KEY, quick_config, stored

PUSH = np.float32([0, 0, 1, 0.25])
BUDGETS = (1e-6, 0.02, 10.0)


def balancing(s):
    return jnp.array([[0, 0, 0, 0], PUSH]) @ s


@pytest.mark.slow
def test_each_column_has_the_value_that_a_linear_agent_must_give(tmp_path):
    config = quick_config(**load_config("robustness").conditions)
    config.robustness.update(enabled=True, epsilons=BUDGETS)
    config.evaluate.epsilon = 0.0
    results = dx.evaluate(balancing, "CartPole", config=config, workdir=tmp_path)
    table = results.tables["robustness"].set_index("epsilon")
    assert list(table.index) == [0, *BUDGETS]

    # A state flips exactly where its gap, which is twice Ω, is under ε times the weights' L1 norm.
    gaps = 2 * stored(tmp_path, "pgd-0.02-offline", Offline).clean.advantage
    flips = [np.mean(gaps < epsilon * PUSH.sum()) for epsilon in BUDGETS]
    assert flips[0] == 0 < flips[1] < flips[2] == 1
    assert_allclose(table.flipped_share[1:], flips)
    assert_allclose(table.certified_share[1:], 1 - np.array(flips))

    # Its bounds are exact and it has two actions, so the greedy worst case is the attack's own.
    worst = stored(tmp_path, "worst_case-10.0-closed_loop", ClosedLoop).scores.mean()
    assert (table.score[0], table.score[1e-6], table.greedy_worst_case[1e-6]) == (40, 40, 40)
    assert table.score[10] == table.greedy_worst_case[10] == worst < 12
    assert table.kept[10] == pytest.approx(worst / 40)
    assert (tmp_path / "figures" / "robustness.pdf").read_bytes().startswith(b"%PDF")
    assert "greedy worst case" in (tmp_path / "tables" / "robustness.tex").read_text()
    assert "nan" not in results.summary


def test_the_command_takes_any_list_of_agents_and_defences():
    def planned(**overrides):
        jobs = plan_command("robustness", None, {"sweep.games": "BankHeist"} | overrides, {}).jobs
        return {
            job.entry.label: (job.policy_label, job.experiment.config["defence"]) for job in jobs
        }

    assert list(planned()) == ["BankHeist-vanilla", "BankHeist-robust"]
    assert planned(policy="BankHeist, BankHeist-robust + jpeg,") == {
        "BankHeist": ("BankHeist", ""),
        "BankHeist-robust+jpeg": ("BankHeist-robust", "jpeg"),
    }
    with pytest.raises(dx.DialacError, match="Did you mean 'jpeg'"):
        planned(policy="BankHeist+jpg")


def test_a_budget_for_each_entry_comes_back_from_a_stored_config():
    config = quick_config(mine=condition("fgsm", epsilon=np.array([0, 0, 0.5, 2])))
    (c,) = resolve(resolve(config).config).conditions
    assert_allclose(c.perturbation(KEY, balancing, jnp.full(4, -0.1)).obs, [-0.1, -0.1, 0.4, 1.9])


def test_a_condition_can_transfer_from_a_named_agent():
    source = f"{__file__}:balancing"
    (c,) = resolve(quick_config(mine=condition("transfer", source=source, epsilon=1.0))).conditions
    out = c.perturbation(KEY, lambda s: jnp.array([0, s[0]]), jnp.full(4, -0.1))
    assert_allclose(out.obs, [-0.1, -0.1, 0.9, 0.9], rtol=1e-6)
    assert not out.flipped
