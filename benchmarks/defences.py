"""`worst_case` beside an adaptive attack that is written by hand for each defence.

    python -m benchmarks.defences [DEFENCE ...]

Those follow Athalye et al. (2018): PGD on J, with the identity as the gradient of a step that has
none, and with the mean gradient over draws of a random one.
"""

import sys

import jax
import jax.numpy as jnp

import dialac_jax as dx
from benchmarks.figures import record
from dialac_jax.geometry.quantities import cross_entropy

POLICY, EPSILON = "RoadRunner-vanilla", 2 / 255
EPISODES, STEPS, PGD_STEPS, DRAWS = 8, 400, 10, 4


def adaptive(name, policy):
    """Gives the values that the attacker differentiates, from an observation and a key."""
    seen_through = dx.Agent(lambda _, obs: obs.ravel(), obs=dx.ObsSpec(policy.obs_shape, "chw"))
    defended = dx.defences.BY_NAME[name]
    if name == "smoothing":
        return lambda obs, key: jax.vmap(lambda key: defended(policy).with_key(key)(obs))(
            jax.random.split(key, DRAWS)
        ).mean(0)
    if name == "median":  # It has a gradient of its own.
        return lambda obs, key: defended(policy)(obs)
    return lambda obs, key: policy(
        obs + jax.lax.stop_gradient(defended(seen_through)(obs).reshape(obs.shape) - obs)
    )


def by_hand(values):
    def attack(key, agent, clean):
        first, *keys = jax.random.split(key, PGD_STEPS + 1)
        action = values(clean, first).argmax()

        def step(obs, key):
            gradient = jax.grad(lambda obs: cross_entropy(values(obs, key), action))(obs)
            obs = jnp.clip(obs + EPSILON / 4 * jnp.sign(gradient), clean - EPSILON, clean + EPSILON)
            return jnp.clip(obs, 0, 1), None

        return jax.lax.scan(step, clean, jnp.stack(keys))[0]

    return attack


def rows(names):
    policy = dx.load_policy(POLICY)
    for name in names:
        attacks = {
            "clean": None,
            "by hand": by_hand(adaptive(name, policy)),
            '`aim="lowest"`': dx.attacks.worst_case(EPSILON, aim="lowest"),
            '`aim="any"`': dx.attacks.worst_case(EPSILON),
        }
        row = {"defence": f"`{name}`"}
        for label, attack in attacks.items():
            trace = dx.rollout(
                dx.defences.BY_NAME[name](policy),
                episodes=EPISODES,
                max_steps=STEPS,
                perturbation=attack,
                measure=None,
            )
            row[label] = trace.scores.mean()
        yield row


if __name__ == "__main__":
    record("defences", rows(sys.argv[1:] or dx.defences.BY_NAME))
