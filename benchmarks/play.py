"""Closed-loop play with `probe`, beside the same loop on ale-py, PyTorch and Foolbox.

    python -m benchmarks.play [GAME ...]

Both sides open their emulators inside the time, and play the same number of games at once. The
limit is the time of our parts one after the other: the emulators alone, already open, and the
network alone, on states that are already on the device.
"""

import functools
import re
import sys

import ale_py.vector_env
import foolbox
import jax
import jax.numpy as jnp
import numpy as np
import torch

import dialac_jax as dx
from benchmarks.common import TORCH_DEVICE, alternating, played_states, rate, timed, torch_twin
from benchmarks.figures import record
from benchmarks.gradients import torch_probe
from dialac_jax.agent.pixels import to_uint8
from dialac_jax.devices import on_cpu
from dialac_jax.envs.resolve import find_game

GAMES = ("Jamesbond", "Seaquest")
EPISODES, STEPS, REPEATS = (32, 400, 3) if on_cpu() else (128, 150, 1)
PART_STEPS, PART_SIZES = 40, (8, 32)
EPSILON, EXPLORATION = 1 / 255, 0.01
CONDITIONS = {
    "clean": (None, None),
    "blur": (dx.shifts.blur(), None),
    "FGSM": (dx.attacks.fgsm(EPSILON), foolbox.attacks.FGSM()),
    "PGD": (dx.attacks.pgd(EPSILON), foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)),
}


def torch_play(twin, game, attack, steps):
    model = foolbox.PyTorchModel(twin, bounds=(0, 1), device=TORCH_DEVICE)
    rng, measured = np.random.default_rng(0), []
    envs = ale_py.vector_env.AtariVectorEnv(
        re.sub("(?<!^)(?=[A-Z])", "_", game).lower(),
        EPISODES,
        repeat_action_probability=0.0,
        reward_clipping=False,
    )
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        states = torch.from_numpy(obs).to(TORCH_DEVICE, memory_format=torch.channels_last) / 255
        if attack:
            greedy = foolbox.Misclassification(twin(states).argmax(1))
            states = attack.run(model, states, greedy, epsilon=EPSILON)
        _, actions, _, advantage, grad_norm = torch_probe(twin, states)
        measured.append((advantage.detach(), grad_norm))
        at_random = rng.integers(envs.single_action_space.n, size=EPISODES)
        explores = rng.random(EPISODES) < EXPLORATION
        obs, *_ = envs.step(np.where(explores, at_random, actions.cpu().numpy()))
    envs.close()


def emulator_seconds(game):
    """For a step, and for opening all the emulators."""
    env, rng = find_game(game), np.random.default_rng(0)
    opening, pool = timed(lambda: env.open(range(EPISODES), env.max_steps))
    actions = rng.integers(env.actions, size=(PART_STEPS, EPISODES))
    (seconds,) = alternating(lambda: [pool.step(row).reward for row in actions], repeats=3)
    return seconds / actions.size, opening


def network_seconds(policy, perturbation, states):
    """For a state, at the best batch size."""

    def measure(policy, obs):
        seen = perturbation(jax.random.key(0), policy, obs).obs if perturbation else obs
        return dx.probe(policy, seen)

    batched = jax.jit(jax.vmap(measure, (None, 0)))
    batches = (jnp.asarray(states[:size]) for size in PART_SIZES)
    return 1 / max(rate(functools.partial(batched, policy, x), len(x)) for x in batches)


def rows(games):
    for game in games:
        policy = dx.load_policy(game)
        twin = torch_twin(policy).to(memory_format=torch.channels_last)  # Its faster layout.
        states = to_uint8(played_states(policy, EPISODES))
        for name, (ours, theirs) in CONDITIONS.items():
            played = []

            def our_play(steps):
                trace = dx.rollout(policy, episodes=EPISODES, max_steps=steps, perturbation=ours)
                played.append(trace.steps.sum())

            # Foolbox's blur is a search, so that row has no peer.
            has_peer = bool(theirs) or not ours
            their_play = functools.partial(torch_play, twin, game, theirs)
            sides = [our_play, their_play] if has_peer else [our_play]
            for side in sides:
                side(2)  # To compile.
            whole = [functools.partial(side, STEPS) for side in sides]
            our_seconds, *their_seconds = alternating(*whole, repeats=REPEATS, warm=True)
            our_rate = played[-1] / our_seconds
            row = {"game": game, "condition": name, "ours": our_rate}
            if on_cpu():
                step, opening = emulator_seconds(game)
                limit = 1 / (step + network_seconds(policy, ours, states))
                row["limit"], row["share of it"] = limit, our_rate / limit
                row["share, once open"] = played[-1] / (our_seconds - opening) / limit
            if has_peer:
                row["peer"] = EPISODES * STEPS / their_seconds[0]
                row["ratio"] = our_rate / row["peer"]
            yield row


if __name__ == "__main__":
    record("play", rows(sys.argv[1:] or GAMES), "envpool", "ale-py", "torch", "foolbox")
