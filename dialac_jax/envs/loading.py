"""`load_policy`: reads a policy and, where a game is named, fits the two together."""

from typing import Any

from dialac_jax.agent.spec import VECTOR
from dialac_jax.envs.interface import Environment
from dialac_jax.envs.resolve import find_game, pair_up
from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike
from dialac_jax.policy.policy import Policy, fields_for
from dialac_jax.policy.reader import ImportOptions, read_policy


def load_policy(source: PathLike, game: str | None = None, **options: Any) -> Policy:
    """Loads a bundled policy by name, or a file: ours or another library's.

    Args:
        source: such as "TimePilot", "BankHeist-prior", "model.zip" or a work directory.
        game: for a file that does not record its own. Only this needs the emulator.
        **options: `input_scale`, `quantiles`, `support` or `strides`; see `ImportOptions`.
    """
    policy = read_policy(source, ImportOptions(**options))
    return policy if game is None else fitted(policy, find_game(game))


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
