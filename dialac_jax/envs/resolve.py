"""How whatever a user passes as an environment becomes one, and an agent is fitted to it."""

import functools
from collections.abc import Callable
from typing import Any

from dialac_jax.agent.agent import Agent, AgentLike, as_agent, declared
from dialac_jax.agent.preprocessing import Preprocessing
from dialac_jax.envs.atari import atari
from dialac_jax.envs.envpool import EnvPoolTask, describe_task, families
from dialac_jax.envs.gymnasium import from_gymnasium
from dialac_jax.envs.gymnax import from_gymnax
from dialac_jax.envs.interface import Environment
from dialac_jax.errors import DialacError, unknown
from dialac_jax.names import game_key

# A task's name in EnvPool, a function that makes a Gymnasium environment, or a gymnax pair.
EnvLike = str | Callable[[], Any] | tuple[Any, Any] | Environment


@functools.cache
def find_game(name: str) -> Environment:
    """Looks a game up by any usual spelling. Version suffixes never change the preprocessing."""
    tasks = families()
    games = {task for task, family in tasks.items() if family == "envpool.atari"}
    # Later entries win: the newest version of a task, and Atari over a namesake.
    by_key = {game_key(task): task for task in sorted(tasks, key=lambda t: (t in games, t))}
    task_id = name if name in tasks else by_key.get(game_key(name))
    if task_id is None:
        raise unknown("game", name, (task.removesuffix("-v5") for task in games))
    return atari(task_id) if task_id in games else EnvPoolTask(**describe_task(task_id))


def as_env(source: EnvLike) -> Environment:
    if isinstance(source, Environment):
        return source
    if isinstance(source, str):
        return find_game(source)
    if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "step"):
        return from_gymnax(*source)
    import gymnasium  # EnvPool brings it, but it is slow to import.

    if callable(source):
        made = source()
        return from_gymnasium(source, made) if isinstance(made, gymnasium.Env) else as_env(made)
    if isinstance(source, gymnasium.Env):
        raise DialacError(
            "Each episode needs an environment of its own, so give a function that makes one, "
            "such as lambda: gymnasium.make(...)."
        )
    raise DialacError(
        "An environment is a game's name, a function that makes one Gymnasium environment, or the "
        f"pair from gymnax.make, not a {type(source).__name__}."
    )


def pair_up(
    q_fn: AgentLike, source: EnvLike | None, preprocessing: Preprocessing | None = None
) -> tuple[Agent, Environment]:
    """The traced agent, and the environment as it sees it. By default both are its own."""
    own = declared(q_fn)
    if source is None and own.game is None:
        raise DialacError("This policy does not record its game, so name one.")
    env = as_env(own.game or "" if source is None else source)
    # A user's own environment has done its preprocessing, whatever the agent was trained with.
    env = env.preprocessed(preprocessing or (own.preprocessing if env.game else Preprocessing()))
    if own.game and env.game and game_key(own.game) != game_key(env.game):
        raise DialacError(f"The policy {own.name} plays {own.game}, not {env.name}.")
    agent = as_agent(own if own.obs else q_fn, env.obs)
    if (agent.spec.shape, agent.actions) != (env.obs.shape, env.actions):
        raise DialacError(
            f"The policy {agent.name} maps {agent.spec.shape} to {agent.actions} actions, but "
            f"{env.name} has observations of shape {env.obs.shape} and {env.actions} actions."
        )
    return agent, env
