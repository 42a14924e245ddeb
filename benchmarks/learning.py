"""Our `cpu` recipe after 5 minutes beside Stable-Baselines3's Zoo recipe after 40.

    taskset -c 0 python -m benchmarks.learning [GAME ...]

It takes 47 minutes a game, so `make bench` leaves it out. The budget is processor time, which on
one core is the time on the clock of a machine that does nothing else. Both recipes are cut short
as they stand, with their schedules unchanged, and both agents play the same 30 games of ours.
"""

import sys
import tempfile
import time
from pathlib import Path

import dialac_jax as dx
from benchmarks.figures import record, rows_so_far
from benchmarks.scores import score
from benchmarks.training import baselines_agent
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.resolve import find_game
from dialac_jax.training.learner import new_learner
from dialac_jax.training.loop import training_steps
from dialac_jax.training.run import first_policy
from dialac_jax.training.settings import SMALL_NETWORK

OUR_SECONDS, THEIR_SECONDS, ZOO_STEPS = 300, 2400, 10_000_000
UNTUNED_GAMES = ("Qbert", "MsPacman")


def train_ours(name):
    deadline, game, settings = (
        time.process_time() + OUR_SECONDS,
        find_game(name),
        dx.TrainSettings(),
    )
    policy = first_policy(game, SMALL_NETWORK, 0, Preprocessing())
    run = training_steps(game, policy, settings, new_learner(settings, policy.params), seed=0)
    progress = next(progress for progress in run if time.process_time() > deadline)
    return policy.replace(params=progress.learner.params), progress.step


def train_theirs(name):
    deadline, agent = time.process_time() + THEIR_SECONDS, baselines_agent(find_game(name).name)
    agent.learn(ZOO_STEPS, callback=lambda *_: time.process_time() < deadline)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.zip"))
        return dx.load_policy(Path(folder, "agent.zip"), name), agent.num_timesteps


def rows(games):
    yield from (row for row in rows_so_far("learning") if row["game"] not in games)
    for game in games:
        (ours, our_steps), (theirs, their_steps) = train_ours(game), train_theirs(game)
        yield {
            "game": game,
            "ours, 5 minutes": score(ours),
            "our steps": our_steps,
            "Stable-Baselines3, 40 minutes": score(theirs),
            "its steps": their_steps,
            "random play": score(ours, epsilon=1.0),
        }


if __name__ == "__main__":
    record("learning", rows(sys.argv[1:] or UNTUNED_GAMES), "torch", "stable-baselines3")
