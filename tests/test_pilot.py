import numpy as np
import pytest

from benchmarks import pilot
from dialac_jax.statistics.intervals import mean_interval
from dialac_jax.sweep.presets import plan_command
from tests.analysis import made_up


def test_the_pilot_shares_the_studys_agents_and_strengths_but_no_seed():
    small, whole = (plan_command("study", name, {}, {}).jobs for name in ("pilot", "study"))
    assert not {job.entry.seed for job in small} & {job.entry.seed for job in whole}

    def subjects(jobs):
        return {
            (job.policy, job.experiment.evaluate.offline_states, c.name, str(c.settings))
            for job in jobs
            for c in job.experiment.conditions
            if c.name != "fgsm"
        }

    assert subjects(small) == subjects(whole)


def test_fresh_samples_of_the_size_that_it_gives_have_about_that_precision():
    rng = np.random.default_rng(0)
    sizes = [pilot.episodes_needed(rng.normal(0, 0.1, 8), 0.03) for _ in range(40)]
    fresh = [mean_interval(rng.normal(0, 0.1, int(np.median(sizes)))) for _ in range(40)]
    assert np.median([(e.high - e.low) / 2 for e in fresh]) == pytest.approx(0.03, rel=0.25)


def test_a_size_serves_three_quarters_of_the_cases():
    wobbles = [scale * made_up.WOBBLE for scale in (1, 1, 30, 60)]
    run = made_up.run(
        *(made_up.measured("blur", "offline", 0.5 + wobble) for wobble in wobbles),
        made_up.measured("blur", "offline", np.full(8, np.nan)),
        made_up.measured("blur", "closed_loop", 0.5 + 90 * made_up.WOBBLE),
    )
    row = pilot.row(pilot.MEASUREMENTS[1], [run])
    # With three more episodes at the extreme x, half the width is near 1.96 σ / √n + 3 x / n.
    assert (row["cases"], row["size"], row["size for the worst case"]) == (4, 72, 224)
