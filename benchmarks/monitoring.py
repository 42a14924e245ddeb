"""What the monitor costs beside `probe`, and what checking a long recording costs."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import dialac_jax as dx
from benchmarks.common import nature_policy, print_machine, rate
from dialac_jax.detection.recordings import open_recordings

BATCH = 32


def step_cost(policy, episodes, monitor):
    states = jnp.asarray(episodes[0][:BATCH])
    probe = jax.jit(jax.vmap(dx.probe, (None, 0)))
    update = jax.jit(jax.vmap(dx.detection.update, (None, None, 0, 0)))
    memories = jax.vmap(lambda _: dx.detection.init(monitor, policy))(states)
    ratios = [
        rate(lambda: probe(policy, states), 1, 0.2)
        / rate(lambda: update(monitor, policy, memories, states), 1, 0.2)
        for _ in range(5)
    ]
    print(f"{policy.name}: a step of the monitor costs {np.median(ratios):.2f} times a probe")
    return rate(lambda: probe(policy, states), BATCH)


def recording_cost(policy, episode, monitor, probe_rate):
    endless = monitor.replace(steps=100_000, threshold=jnp.inf)
    dx.detect(endless, policy, episode)
    for steps in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder, "frames.npy"), np.resize(episode[:, -1], (steps, 84, 84)))
            (recording,) = open_recordings([path], policy.obs_shape)
            start = time.perf_counter()
            dx.detect(endless, policy, recording)
            share = steps / (time.perf_counter() - start) / probe_rate
            tracemalloc.start()
            dx.detect(endless, policy, recording)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(
            f"checking {steps:,} steps: {share:.0%} of probe's rate, "
            f"in {peak / 1e6:.0f} MB of host arrays"
        )


def main():
    print_machine()
    for policy in (nature_policy().replace(name="Nature"), dx.load_policy("Seaquest")):
        episodes = dx.rollout(policy, episodes=8, max_steps=200, keep_obs=True, measure=None).obs
        monitor = dx.calibrate(policy, episodes, false_alarm_rate=0.2)
        probe_rate = step_cost(policy, episodes, monitor)
    recording_cost(policy, episodes[0], monitor, probe_rate)


if __name__ == "__main__":
    main()
