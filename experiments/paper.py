"""The dueling Nature network at the settings and length of Wang et al. (2016): 200M frames.

    make experiment GAME=TimePilot CONFIG=paper ACCELERATOR=cuda12
    make study CONFIG=paper ACCELERATOR=cuda12 ARGS=--slurm

As a study it is the full size: three seeds of each agent, and every state of each episode.
Its attacks run every published iteration. Two things differ from that agent: the gradient into the
last convolution is not scaled by 1/√2, and the optimizer is Adam, at the epsilon of Hessel et al.
(2018). On two cores it would take days. It has not been run to its end, so it has no score.
"""

from dialac_jax.experiments import study
from ml_collections import ConfigDict

from dialac_jax.stages.config import NATURE_NETWORK


def get_config() -> ConfigDict:
    config = study.get_config()
    config.network.update(NATURE_NETWORK)
    config.train.update(
        steps=50_000_000,
        envs=4,
        capacity_steps=1_000_000,
        warmup_steps=50_000,
        batch_size=32,
        samples_per_step=8.0,
        return_steps=1,
        target_period_steps=30_000,
        optimizer="adam",
        learning_rate=6.25e-5,
        adam_epsilon=1.5e-4,
        cooldown_share=0.0,
        weight_decay=0.0,
        exploration_steps=1_000_000,
        final_epsilon=0.01,
        validation_period_steps=1_000_000,
    )
    for name in ("carlini_wagner", "elastic_net"):
        config.conditions[name].early_stop = False
    for name in study.ATTACK_STRENGTHS:
        config.conditions[name].max_steps = None
    config.evaluate.update(
        episodes=16, offline_episodes=0, offline_states=config.evaluate.max_steps
    )
    config.diagnose.monitor = True
    config.sweep.seeds = (0, 1, 2)
    prior = {"network": {"head": "plain"}, "train": {"priority_exponent": 0.6}}
    config.sweep.variants = {"": {}, "prior": {"games": ("RoadRunner", "BankHeist"), **prior}}
    return config
