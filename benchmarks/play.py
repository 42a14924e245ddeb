"""Closed-loop play with `probe`, beside the same loop on ale-py, PyTorch and Foolbox.

    python -m benchmarks.play [GAME ...]

Both sides open their emulators inside the time, and play the same number of games at once.
"""

import re
import sys

import ale_py.vector_env
import foolbox
import numpy as np
import torch

import dialac_jax as dx
from benchmarks.common import TORCH_DEVICE, alternating, torch_twin
from benchmarks.figures import record
from benchmarks.gradients import torch_probe
from dialac_jax.devices import on_cpu

GAMES = ("Jamesbond", "Seaquest")
EPISODES, STEPS, REPEATS = (32, 400, 3) if on_cpu() else (128, 150, 1)
EPSILON, EXPLORATION = 1 / 255, 0.01
CONDITIONS = {
    "clean": (None, None),
    "FGSM": (dx.attacks.fgsm(EPSILON), foolbox.attacks.FGSM()),
    "PGD": (dx.attacks.pgd(EPSILON), foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)),
}


def torch_play(twin, game, attack):
    model = foolbox.PyTorchModel(twin, bounds=(0, 1), device=TORCH_DEVICE)
    rng, measured = np.random.default_rng(0), []
    envs = ale_py.vector_env.AtariVectorEnv(
        re.sub("(?<!^)(?=[A-Z])", "_", game).lower(),
        EPISODES,
        repeat_action_probability=0.0,
        reward_clipping=False,
    )
    obs, _ = envs.reset(seed=0)
    for _ in range(STEPS):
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


def rows(games):
    for game in games:
        policy = dx.load_policy(game)
        twin = torch_twin(policy).to(memory_format=torch.channels_last)  # Its faster layout.
        for name, (ours, theirs) in CONDITIONS.items():
            traces = []

            def our_play():
                traces.append(
                    dx.rollout(policy, episodes=EPISODES, max_steps=STEPS, perturbation=ours)
                )

            our_seconds, their_seconds = alternating(
                our_play, lambda: torch_play(twin, game, theirs), repeats=REPEATS
            )
            our_rate = traces[-1].steps.sum() / our_seconds
            their_rate = EPISODES * STEPS / their_seconds
            yield {
                "game": game,
                "condition": name,
                "ours": our_rate,
                "peer": their_rate,
                "ratio": our_rate / their_rate,
            }


if __name__ == "__main__":
    record("play", rows(sys.argv[1:] or GAMES), "envpool", "ale-py", "torch", "foolbox")
