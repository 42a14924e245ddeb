"""The rough cost of an experiment's play and attacks. It touches no device."""

from dialac_jax.envs.interface import Environment
from dialac_jax.results.records import CLOSED_LOOP
from dialac_jax.stages.conditions import Condition
from dialac_jax.stages.config import Experiment
from dialac_jax.training.cost import PASSES_A_GRADIENT, Cost

_USUAL_GAME_STEPS, _EARLY_STOP_STEPS = 1_500, 200
_AUDIT_RUNS, _WORST_CASE_STEPS = 22, 30
_FILM_PLAY_STEPS = 1_400


def evaluation_cost(experiment: Experiment, env: Environment) -> Cost:
    e, d = experiment.evaluate, experiment.diagnose
    length = min(e.max_steps, env.max_steps, _USUAL_GAME_STEPS)
    steps = 2 * e.games * min(e.game_max_steps, env.max_steps, _USUAL_GAME_STEPS)
    runs = 2 + _AUDIT_RUNS * experiment.audit.enabled
    runs += len(experiment.robustness.epsilons) * experiment.robustness.enabled
    steps += (e.calibration_episodes + runs * e.episodes) * length
    if d.monitor:
        perturbed = d.perturbed_episodes * len(experiment.monitor_conditions)
        steps += (d.calibration_episodes + d.clean_episodes) * d.max_steps
        steps += perturbed * (d.max_steps // 2 + d.deadline_steps)
    attacking = 0
    for c in experiment.conditions:
        played = e.episodes * c.step_limit(length)
        filmed = e.film_steps * (CLOSED_LOOP in c.modes)
        steps += played * (CLOSED_LOOP in c.modes) + _FILM_PLAY_STEPS * bool(filmed)
        sampled = e.sampled_episodes * e.offline_states
        states = (played if mode == CLOSED_LOOP else sampled for mode in c.modes)
        attacking += (sum(states) + filmed) * _gradients_a_state(c)
    return Cost(steps, (steps + attacking) * PASSES_A_GRADIENT)


def _gradients_a_state(c: Condition) -> int:
    if c.function in ("worst_case", "transfer"):
        return _WORST_CASE_STEPS
    if c.settings.get("early_stop"):
        return _EARLY_STOP_STEPS
    return c.settings.get("steps", 1) * c.settings.get("searches", 1)
