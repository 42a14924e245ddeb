"""Whether this device gives the CPU's results. A second process computes those."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import dialac_jax as dx
from benchmarks.figures import record

STATES, PLAYED_STEPS = 32, 100
# An attack follows signs and stops at thresholds, so a last bit can send it another way.
EXACT, SEARCHED = 1e-3, 0.05


def results():
    """{name: (values, the largest error allowed in their median, as a share of their size)}."""
    policy, robust, key = (
        dx.load_policy("Riverraid"),
        dx.load_policy("RoadRunner-robust"),
        jax.random.key(0),
    )
    states = random_states(policy)
    probed = dx.map_states(dx.probe, policy, states)
    found = {
        "Q": (probed.q, EXACT),
        "Ω": (probed.advantage, EXACT),
        "G": (probed.grad_norm, EXACT),
    }
    for make in (dx.shifts.blur, dx.shifts.dct, dx.attacks.fgsm, dx.attacks.pgd):
        seen = dx.attacks.run(make(), key, policy, states).obs
        found[f"Q under {make.__name__}"] = jax.jit(jax.vmap(policy))(seen), EXACT
    for make in (dx.attacks.minimal_l2, dx.attacks.carlini_wagner):
        distances = dx.attacks.run(make(), key, policy, states).l2
        found[f"distance of {make.__name__}"] = distances, SEARCHED
    bounds = jax.jit(jax.vmap(lambda obs: dx.q_bounds(robust, obs, 1 / 255)))
    found["bounds on Q"] = np.stack(bounds(random_states(robust))), EXACT
    played = dx.rollout(policy, episodes=4, max_steps=PLAYED_STEPS)
    found["Ω along play"] = played.measured.advantage, EXACT
    return found


def random_states(policy):
    """Random play reaches the same states on any device."""
    trace = dx.rollout(policy, episodes=1, max_steps=200, epsilon=1.0, keep_obs=True, measure=None)
    (episode,) = trace.obs
    return episode[np.linspace(0, len(episode) - 1, STATES).astype(int)]


def rows():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cpu.npz")
        command = sys.executable, "-m", "benchmarks.agreement", path
        with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}):
            here = results()
        for (name, (values, allowed)), wanted in zip(
            here.items(), np.load(path).values(), strict=True
        ):
            errors = np.abs(values - wanted) / np.abs(wanted).mean()
            yield {
                "result": name,
                "median error": np.median(errors),
                "largest error": errors.max(),
                "agrees": bool(np.median(errors) <= allowed),
            }


if __name__ == "__main__":
    if sys.argv[1:]:
        np.savez(sys.argv[1], *(values for values, _ in results().values()))
    elif not all(row["agrees"] for row in record("agreement", rows())):
        sys.exit("This device's results differ from the CPU's.")
