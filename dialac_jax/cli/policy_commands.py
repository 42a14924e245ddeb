"""The commands for a user's own checkpoint: import and info."""

import collections
from collections.abc import Iterator
from pathlib import Path

from dialac_jax.agent.agent import Q_VALUES
from dialac_jax.analysis.scores import score_lines
from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike
from dialac_jax.play.rollout import rollout
from dialac_jax.policy.file import save_policy
from dialac_jax.policy.graph import Graph
from dialac_jax.policy.history import provenance
from dialac_jax.policy.network import Architecture
from dialac_jax.policy.policy import Policy

_CHECK_GAMES = 8


def refuse_to_overwrite(path: PathLike) -> Path:
    if (path := Path(path).expanduser()).exists():
        raise DialacError(f"{path} exists already. Choose another name, or delete it first.")
    return path


def outline(policy: Policy) -> str:
    """A policy in a few lines."""
    facts = {
        "policy": f"{policy.name} ({policy.digest()})",
        "game": policy.game or "not recorded",
        "maps": f"{policy.obs_shape} to {'Q' if policy.outputs == Q_VALUES else 'logits'} of "
        f"{policy.actions} actions",
        "network": _layers(policy.architecture),
        "weights": f"{sum(array.size for array in policy.weights.values()):,}",
    }
    if policy.obs.is_image:
        settings = policy.preprocessing.stored().items()
        facts["frames"] = ", ".join(f"{name} {value}" for name, value in settings)
    lines = [f"{name:9}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, *provenance(policy.history)])


def _layers(design: Architecture | Graph) -> str:
    if isinstance(design, Graph):
        counts = collections.Counter(node.operator for node in design.nodes)
        return ", ".join(f"{count} {operator}" for operator, count in counts.items())
    layers = [f"conv {n} x {size}x{size} / {stride}" for n, size, stride in design.convolutions]
    layers += [f"dense {width}" for width in design.shared]
    head = f"{design.head} head"
    head += f" with hidden {', '.join(map(str, design.stream))}" if design.stream else ""
    head += f" over {len(design.support)} atoms" if design.support else ""
    return ", ".join([*layers, head, *(f"{k} {x}" for k, x in design.later_fields().items())])


def import_policy(policy: Policy, out: PathLike) -> Iterator[str]:
    """Writes our policy file. Plays first, where the game is known, so that a misread shows."""
    out = refuse_to_overwrite(out)
    yield outline(policy)
    if policy.game:
        own, chance = (
            rollout(policy, episodes=_CHECK_GAMES, epsilon=e, measure=None).scores
            for e in (0.01, 1.0)
        )
        yield from score_lines(own, chance, policy.history)
    else:
        yield "It has not been played, as its game is unknown. Give --game to check its score."
    save_policy(policy, out)
    yield f"Wrote {out}"
