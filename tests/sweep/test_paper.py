"""The full-size study takes a cluster weeks, so its every path is run here in miniature."""

import subprocess
import sys

import pytest

import dialac_jax as dx
from dialac_jax.analysis.claims import CLAIMS

SMALL = {
    "sweep.seeds": "0",
    "train.steps": 240,
    "train.warmup_steps": 200,
    "train.capacity_steps": 1000,
    "train.samples_per_step": 2,
    "train.validation_games": 1,
    "train.validation_max_steps": 10,
    "evaluate.games": 2,
    "evaluate.game_max_steps": 20,
    "evaluate.episodes": 2,
    "evaluate.max_steps": 8,
    "evaluate.calibration_episodes": 3,
    "evaluate.offline_states": 4,
    "evaluate.theory_states": 2,
    "evaluate.film_steps": 2,
    "diagnose.false_alarm_rate": 0.2,
    "diagnose.calibration_episodes": 12,
    "diagnose.clean_episodes": 2,
    "diagnose.perturbed_episodes": 1,
    "diagnose.max_steps": 42,
    "diagnose.deadline_steps": 8,
    "conditions.carlini_wagner.steps": 2,
    "conditions.carlini_wagner.searches": 2,
    "conditions.elastic_net.steps": 2,
    "conditions.elastic_net.searches": 2,
    "conditions.nesterov.steps": 2,
}


@pytest.mark.slow
def test_it_trains_both_agents_and_judges_every_claim(tmp_path):
    flags = [f"--config.{name}={value}" for name, value in SMALL.items()]
    command = [sys.executable, "-m", "dialac_jax", "study", "--config=paper", "--game=RoadRunner"]
    subprocess.run([*command, *flags], cwd=tmp_path, check=True)
    tables = dx.load_results(tmp_path / "runs" / "paper").tables
    assert list(tables["table2"].agent) == ["Duel", "Prior"]
    assert list(tables["agents"].training_steps) == [240, 240]
    assert set(tables["evidence"].claim) == {claim.short for claim in CLAIMS}
    assert len(tables["table3"]) == len(tables["table4"]) == 2 * 3 * 3
