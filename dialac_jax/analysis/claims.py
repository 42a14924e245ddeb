"""DIAL-AC's six claims, each with the rule that decides it from a group's intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dialac_jax.analysis.detection import flagged, kinds_named
from dialac_jax.analysis.published import ATTACKS, DUEL, PRIOR, SHIFTS
from dialac_jax.analysis.scores import share_of_published
from dialac_jax.analysis.study import Group, Reader, Study
from dialac_jax.analysis.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOT_TESTED,
    Finding,
    above,
    all_of,
    any_of,
)
from dialac_jax.policy.history import trained_steps
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import Estimate, unpaired

SMALLEST_DROP = 0.01  # The smallest that the paper reports is 0.015.
FEWEST_SEEDS = 3


class Claim(NamedTuple):
    short: str
    statement: str
    rule: str
    judge: Callable[[Study, Group], Finding]


def verdict_tables(study: Study) -> dict[str, list[Row]]:
    verdicts, evidence = [], []
    for group in study.subjects:
        about: Row = {"game": group.name}
        findings = {claim.short: claim.judge(study, group) for claim in CLAIMS}
        cells = {short: finding.verdict for short, finding in findings.items()}
        verdicts.append(about | cells | {"share_of_published": share_of_published(group)})
        evidence += [about | {"claim": short, **f._asdict()} for short, f in findings.items()]
    return {"claims": verdicts, "evidence": evidence}


def _correlates(study: Study, group: Group) -> Finding:
    return Finding(above(group.clean()), f"ρ = {group.clean():.2f}.")


def _duel_leads(study: Study, group: Group) -> Finding:
    prior = _nearest(study, group, PRIOR)
    duel = _nearest(study, group, DUEL, prior and trained_steps(prior.first.history))
    if not (duel and prior):
        return Finding(NOT_TESTED, f"There is no {PRIOR if duel else DUEL} agent.")

    def lead(read: Reader) -> Estimate:
        return unpaired(duel.policies.values(read), prior.policies.values(read))

    rho, score = lead(lambda run: run.clean.column("spearman")), lead(lambda run: run.games.scores)
    seeds = len(duel.policies.runs), len(prior.policies.runs)
    evidence = (
        f"Duel less Prior: ρ {rho:.2f}, score {score:,.0f}. "
        f"Training seeds: {seeds[0]} and {seeds[1]}."
    )
    if min(seeds) < FEWEST_SEEDS:
        return Finding(INCONCLUSIVE, evidence)
    worse_yet_higher = above(rho) == HOLDS and above(score) == FAILS
    return Finding(FAILS if worse_yet_higher else above(rho), evidence)


def _nearest(study: Study, group: Group, algorithm: str, steps: int | None = None) -> Group | None:
    """The game's group of that algorithm that shares the most swept settings with this one.

    One that was trained for `steps` comes first, since only equal budgets compare algorithms.
    """
    own = set(group.label.split(", "))
    fitting = (g for g in study.groups if (g.game, g.algorithm) == (group.game, algorithm))

    def closeness(other: Group) -> tuple[bool, int]:
        return trained_steps(other.first.history) == steps, len(own & set(other.label.split(", ")))

    return max(fitting, key=closeness, default=None)


def lowers(change: Estimate) -> str:
    return HOLDS if change.high < 0 else FAILS if change.low > -SMALLEST_DROP else INCONCLUSIVE


def _each_lowers(functions: Sequence[str]) -> Callable[[Study, Group], Finding]:
    def judge(study: Study, group: Group) -> Finding:
        verdicts, lines = [], []
        for function in functions:
            changes = {unit: group.change(unit) for unit in group.units(OFFLINE, [function])}
            verdict = any_of(map(lowers, changes.values()))
            rises = any(above(change) == HOLDS for change in changes.values())
            verdicts.append(INCONCLUSIVE if verdict == HOLDS and rises else verdict)
            listed = ", ".join(f"{change:.3f}" for change in changes.values())
            lines.append(f"{function} {verdicts[-1]}" + (f": {listed}." if changes else "."))
        return Finding(all_of(verdicts), " ".join(lines))

    return judge


def _detects(study: Study, group: Group) -> Finding:
    verdicts, lines = [], []
    for function in (*ATTACKS, *SHIFTS):
        shares = [flagged(group, unit) for unit in group.units(CLOSED_LOOP, [function])]
        verdicts.append(any_of(above(share, 0.5) for share in shares))
        if shares:
            means = [share.mean for share in shares if share.episodes]
            lines.append(f"{function} {max(means):.0%}" if means else f"{function} undetermined")
    if not lines:
        return Finding(NOT_TESTED, "None of the paper's perturbations ran in closed loop.")
    evidence = f"Episodes flagged, at the strength most flagged: {', '.join(lines)}."
    if len(lines) > 1:
        kinds = kinds_named(group)
        verdicts.append(above(kinds, 0.5))
        evidence += f" Kind named from ρ, among {len(lines)}: {kinds:.0%}."
    return Finding(all_of(verdicts), evidence)


def _convexity_explains(study: Study, group: Group) -> Finding:
    if not group.first.evaluation.theory:
        return Finding(NOT_TESTED, "evaluate.controls is off.")
    under, rising = group.theory("convex_2"), group.theory("ascent_rising_share")
    linked = group.theory("slope_spearman")
    return Finding(
        all_of([above(under, 0.5), above(rising, 0.5), above(linked)]),
        f"Under the chord: {under:.0%}. ‖∇Ω‖ rises along steepest ascent: {rising:.0%}. "
        f"ρ of Ω and ‖∇Ω‖: {linked:.2f}.",
    )


_LOWERS = (
    "One holds if the interval of its paired offline change in ρ is below 0 at some strength and "
    f"above 0 at none. It fails if every strength rules out a drop of {SMALLEST_DROP}."
)
CLAIMS = (
    Claim(
        "1 Correlated",
        "Ω and G correlate positively in clean play.",
        "Holds if the interval of ρ is above 0, and fails if it is below.",
        _correlates,
    ),
    Claim(
        "2 Duel over Prior",
        "The dueling agent correlates more than the prioritized one, and better agents more.",
        f"Needs {FEWEST_SEEDS} training seeds a side. Holds if the interval of the difference in ρ "
        "is above 0. Fails if it is below, or if it is above while Duel clearly scores less.",
        _duel_leads,
    ),
    Claim(
        "3 Attacks lower ρ",
        "C&W, elastic net and Nesterov lower the correlation.",
        f"Each attack is a part. {_LOWERS}",
        _each_lowers(ATTACKS),
    ),
    Claim(
        "4 Shifts lower ρ",
        "Blur, brightness and contrast, and DCT compression lower it.",
        "Each shift is a part, judged as the attacks are.",
        _each_lowers(SHIFTS),
    ),
    Claim(
        "5 Detected",
        "Algorithm 1 detects these six, and ρ tells their kinds apart.",
        "Each of the six is a part: at some strength, over half of its closed-loop episodes are "
        "flagged, of those that are not undetermined. So is naming the kind of over half of them "
        "by the nearest mean ρ.",
        _detects,
    ),
    Claim(
        "6 Convexity",
        "Ω is approximately convex between visited states, and that explains claim 1.",
        "The parts are the steps of its argument: Ω is under the chord at over half of the points "
        "between two states; ‖∇Ω‖ rises along steepest ascent from over half of the states; and "
        "Ω correlates with ‖∇Ω‖.",
        _convexity_explains,
    ),
)
