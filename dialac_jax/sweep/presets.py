"""The sweeps that have a command of their own: the study, the audit and the robustness table."""

from collections.abc import Mapping
from pathlib import Path

from dialac_jax.analysis.published import GAMES as PAPER_GAMES
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.names import folder_name
from dialac_jax.policy.reader import find_bundled
from dialac_jax.results.request import request_for
from dialac_jax.stages.config import (
    as_dict,
    load_config,
)
from dialac_jax.sweep.plan import Plan, plan_sweep, source_label


def plan_command(
    command: str, source: str | None, overrides: Json, sides: Mapping[str, str | None]
) -> Plan:
    """A study is a sweep of the paper's games, and an audit one of a game's two policies."""
    asked = overrides | {side: policy for side, policy in sides.items() if policy}
    request = request_for(command, source or command, asked)
    return _plan_command(command, source, overrides, sides)._replace(request=request)


def _plan_command(
    command: str, source: str | None, overrides: Json, sides: Mapping[str, str | None]
) -> Plan:
    config, name = as_dict(load_config(source or command)), Path(source or command).stem
    if command == "robustness":
        return _plan_robustness(config, name, overrides)
    if command != "audit":
        plan = plan_sweep(config, overrides, PAPER_GAMES if command == "study" else ())
        return plan._replace(default_folder=Path("runs", name))
    named = {f"sweep.variants.{side}.policy": p or f"{{game}}-{side}" for side, p in sides.items()}
    plan = plan_sweep(config, {"audit.enabled": True} | overrides | named)
    firsts = {(job.entry.game, job.entry.label): job for job in reversed(plan.jobs)}
    if sorted(label for _, label in firsts) != sorted(sides):
        raise DialacError("An audit takes one game, and sweeps nothing but seeds.")
    game = plan.jobs[0].entry.game
    parts = game, name, *(firsts[game, side].policy_label for side in sides if sides[side])
    return plan._replace(default_folder=Path("runs", "-".join(parts)))


def _plan_robustness(config: Json, name: str, overrides: Json) -> Plan:
    """A variant for each listed agent. By default those are the game's bundled pair, or its one."""
    overrides = {"robustness.enabled": True} | overrides
    listed = [entry.strip() for entry in overrides.pop("policy", "").split(",") if entry.strip()]
    plain = plan_sweep(config, overrides)
    games = {job.entry.game for job in plain.jobs}
    if len(games) > 1:
        raise DialacError("A robustness table takes one game.")
    (game,) = games
    pair = [f"{game}-{side}" for side in ("vanilla", "robust")]
    if not listed and not plain.jobs[0].entry.label and all(map(find_bundled, pair)):
        listed = pair
    variants = dict(map(_agent_variant, listed))
    if len(variants) < len(set(listed)):  # Files of one name in several folders.
        variants = {entry: _agent_variant(entry)[1] for entry in listed}
    sweep = config.get("sweep", {}) | ({"variants": variants} if variants else {})
    plan = plan_sweep(config | {"sweep": sweep}, overrides)
    return plan._replace(default_folder=Path("runs", f"{folder_name(game)}-{name}"))


def _agent_variant(entry: str) -> tuple[str, Json]:
    """The label and the settings of POLICY, or of POLICY+DEFENCE."""
    policy, defence = entry, ""
    if "+" in entry and not Path(entry).expanduser().exists():
        policy, _, defence = (part.strip() for part in entry.rpartition("+"))
    labels = (source_label(part) for part in (policy, defence) if part)
    return "+".join(labels), {"policy": policy} | ({"defence": defence} if defence else {})
