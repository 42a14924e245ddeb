"""Timing, and PyTorch twins of our networks, so that both sides do the same arithmetic."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import dialac_jax as dx
from dialac_jax.agent.pixels import from_uint8
from dialac_jax.devices import full_precision, on_cpu

TORCH_DEVICE = "cpu" if on_cpu() else "cuda"


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def rate(function, items, seconds=0.6):
    """Items a second: the median over calls, after one that warms up."""
    timed(function)
    times = []
    while sum(times) < seconds or len(times) < 3:
        times.append(timed(function)[0])
    return items / np.median(times)


def alternating(*functions, repeats=7, warm=False):
    """The median seconds of each, taken in turn so that a slow spell falls on all alike."""
    for function in () if warm else functions:
        timed(function)
    rounds = [[timed(function)[0] for function in functions] for _ in range(repeats)]
    return np.median(rounds, axis=0)


class Way(NamedTuple):
    """One way to do some work, such as at one batch size. A call does `items` of it."""

    call: Callable
    items: float


def side_by_side(work, our_ways, peer, their_ways, repeats=7):
    """A row of two rates. A brief trial picks each side's fastest way, and those then alternate."""
    ours, theirs = (_fastest(list(ways), repeats // 2) for ways in (our_ways, their_ways))
    our_seconds, their_seconds = alternating(ours.call, theirs.call, repeats=repeats, warm=True)
    return beside(work, ours.items / our_seconds, peer, theirs.items / their_seconds)


def _fastest(ways, repeats):
    seconds = alternating(*(way.call for way in ways), repeats=repeats)
    return ways[np.argmax([way.items for way in ways] / seconds)]


def beside(work, ours, peer, theirs):
    """A row of two rates."""
    return {
        "a second": work,
        "ours": ours,
        "beside": peer,
        "theirs": theirs,
        "ratio": ours / theirs,
    }


def nature_policy():
    return dx.new_policy(jax.random.key(0), actions=10, game="TimePilot")


def played_states(policy, count):
    """Float states from across one episode, on seeds that no setting was chosen on."""
    (episode,) = dx.rollout(
        policy, episodes=1, max_steps=1000, seed=1234, keep_obs=True, measure=None
    ).obs
    return from_uint8(
        episode[np.linspace(min(50, len(episode) // 4), len(episode) - 1, count).astype(int)]
    )


def reference_policies():
    """Other people's Pong and Freeway agents, where DIALAC_REFERENCE_DIR holds them."""
    folder = os.environ.get("DIALAC_REFERENCE_DIR")
    return [
        dx.load_policy(Path(folder, "ad3", f"{game}.pt"), game, activation="relu")
        for game in ("Pong", "Freeway")
        if folder
    ]


def torch_twin(policy):
    """The same function as `policy`, as an ordinary PyTorch module."""
    import torch
    from torch import nn

    design = policy.architecture
    weights = {name: torch.tensor(np.array(array)) for name, array in policy.weights.items()}

    def load(layer, name, weight):
        layer.load_state_dict({"weight": weight, "bias": weights[f"{name}/bias"]})
        return layer

    def dense(names, reads_convolutions):
        layers = []
        for name in names:
            kernel = weights[f"{name}/kernel"]
            if reads_convolutions and not layers:  # PyTorch flattens channels first.
                kernel = (
                    kernel.reshape(-1, design.convolutions[-1][0], kernel.shape[1])
                    .transpose(0, 1)
                    .flatten(0, 1)
                )
            layers += [load(nn.Linear(*kernel.shape), name, kernel.T), nn.ReLU()]
        return layers

    def stream(name):
        names = [f"{name}{i}" for i in range(len(design.stream))] + [f"{name}_out"]
        return nn.Sequential(*dense(names, not design.shared)[:-1])

    class Twin(nn.Module):
        def __init__(self):
            super().__init__()
            layers = []
            for i, (features, size, stride) in enumerate(design.convolutions):
                kernel = weights[f"conv{i}/kernel"].permute(3, 2, 0, 1)
                layers += [
                    load(nn.Conv2d(kernel.shape[1], features, size, stride), f"conv{i}", kernel),
                    nn.ReLU(),
                ]
            self.trunk = nn.Sequential(
                *layers,
                nn.Flatten(),
                *dense([f"shared{i}" for i in range(len(design.shared))], True),
            )
            self.register_buffer("mean_frame", weights.get("mean_frame"))
            self.advantage = stream("advantage")
            self.value = stream("value") if design.head == "dueling" else None

        def forward(self, x):
            if design.centred:
                x = (x - self.mean_frame) * design.gain
            x = self.trunk(x)
            q = self.advantage(x)
            return q if self.value is None else self.value(x) + q - q.mean(1, keepdim=True)

    twin = Twin().eval().requires_grad_(False)
    states = np.random.default_rng(0).random((2, *policy.obs_shape), np.float32)
    ours = np.asarray(full_precision(jax.jit(jax.vmap(policy)))(states))
    np.testing.assert_allclose(twin(torch.tensor(states)), ours, atol=1e-4 * np.abs(ours).max())
    torch.backends.cudnn.benchmark = True  # As XLA does, it tries each way to convolve.
    return twin.to(TORCH_DEVICE)
