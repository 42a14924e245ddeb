"""`load_policy`: reads a policy and, where a game is named, fits the two together."""

import dataclasses
from typing import Any

from dialac_jax.agent.spec import VECTOR
from dialac_jax.envs.atari import Atari
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.resolve import EnvLike, as_env, pair_up
from dialac_jax.errors import DialacError, check_choice
from dialac_jax.files import PathLike
from dialac_jax.policy.foreign.options import ImportOptions, Setting
from dialac_jax.policy.policy import Policy, fields_for
from dialac_jax.policy.reader import read_policy


def load_policy(source: PathLike, game: EnvLike | None = None, **options: Any) -> Policy:
    """Loads a bundled policy by name, or a file: ours or another library's.

    Args:
        source: such as "TimePilot", "BankHeist-prior", "model.onnx" or a work directory.
        game: for a file that does not record its own. Only this needs the emulator.
        **options: what the file does not record, such as `activation`. See `ImportOptions`.
    """
    for name in options:
        check_choice("option", name, (field.name for field in dataclasses.fields(ImportOptions)))
    if game is None:
        return read_policy(source, ImportOptions(**options))
    env = as_env(game)
    return fitted(read_policy(source, ImportOptions(**options), setting_of(env)), env)


def setting_of(env: Environment) -> Setting:
    return Setting(env.name, env.obs, env.actions, isinstance(env, Atari))


def fitted(policy: Policy, env: Environment) -> Policy:
    """The policy with the environment's game and bounds. Refuses one that cannot play there."""
    each, spare = divmod(policy.actions, env.actions)
    if each > 1 and not spare and policy.game is None and policy.obs_shape == env.obs.shape:
        hint = (
            f" If it plays that game, give quantiles={each} for a quantile head or "
            f"support=(lowest, highest, {each}) for C51."
        )
    else:
        hint = ""
    try:
        _, env = pair_up(policy, env)
    except DialacError as error:
        raise DialacError(f"{error}{hint}") from None
    # An image's scale is part of what the weights mean. A vector's bounds only hold attacks in.
    limits = fields_for(env.obs)["limits"] if policy.obs.layout == VECTOR else policy.limits
    return policy.replace(game=env.game, limits=limits)
