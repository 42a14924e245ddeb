"""What a step of the `Watcher` costs beside `probe`, and its memory over a million steps."""

import itertools
import resource
from pathlib import Path

import jax
import numpy as np

import dialac_jax as dx
from benchmarks.common import alternating, nature_policy
from benchmarks.figures import record

STEPS, LONG_RUN = 200, 1_000_000


def watcher_for(policy):
    trace = dx.rollout(policy, episodes=8, max_steps=STEPS, keep_obs=True, measure=None)
    return dx.Watcher(dx.calibrate(policy, trace, false_alarm_rate=0.2), policy), trace.obs[0]


def step_cost(policy):
    watcher, states = watcher_for(policy)
    probe = jax.jit(dx.probe)
    ours, probing = alternating(
        lambda: [watcher.step(obs, 0.0) for obs in states],
        lambda: [np.asarray(probe(policy, obs).action) for obs in states],
        repeats=15,
    )
    each = 1e6 / len(states)
    return {
        "network": policy.name,
        "watcher, µs": ours * each,
        "probe, µs": probing * each,
        "ratio": ours / probing,
    }


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory(policy):
    watcher, states = watcher_for(policy)
    for step, obs in enumerate(itertools.islice(itertools.cycle(states), LONG_RUN), 1):
        watcher.step(obs, 0.0)
        if step in (LONG_RUN // 100, LONG_RUN // 10, LONG_RUN):
            yield {"steps": step, "resident MB": resident_megabytes()}


if __name__ == "__main__":
    policies = dx.load_policy("Seaquest"), nature_policy().replace(name="Nature")
    record("watcher", map(step_cost, policies))
    small = dx.Architecture(convolutions=((8, 6, 6), (8, 4, 2)), stream=(16,))
    record(
        "watcher memory", memory(dx.new_policy(jax.random.key(0), small, actions=6, game="Pong"))
    )
