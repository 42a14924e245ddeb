"""`load_policy`: reads a policy and, where a game is named, fits the two together."""

from typing import Any

from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike
from dialac_jax.play.environment import check_plays, find_game
from dialac_jax.policy.policy import Policy
from dialac_jax.policy.reader import ImportOptions, read_policy


def load_policy(source: PathLike, game: str | None = None, **options: Any) -> Policy:
    """Loads a bundled policy by name, or a file: ours or another library's.

    Args:
        source: such as "TimePilot", "BankHeist-prior", "model.zip" or a work directory.
        game: for a file that does not record its own. Only this needs the emulator.
        **options: `input_scale`, `quantiles`, `support` or `strides`; see `ImportOptions`.
    """
    policy = read_policy(source, ImportOptions(**options))
    if game is None:
        return policy
    found = find_game(game)
    each, spare = divmod(policy.actions, found.actions)
    if each > 1 and not spare and policy.game is None and policy.obs_shape == found.obs_shape:
        raise DialacError(
            f"{source} has {policy.actions} outputs and {found.name} has {found.actions} actions. "
            "If it plays "
            f"that game, give quantiles={each} for a quantile head or support=(lowest, highest, "
            f"{each}) for C51."
        )
    check_plays(policy, found)
    return policy.replace(game=found.name, limits=found.limits)
