"""DIAL-AC's six claims, each part with the rule that decides it from a group's intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dialac_jax.analysis import published
from dialac_jax.analysis.correlation import (
    LOWER,
    SMALLEST_DROP,
    UNCLEAR,
    change_sentence,
    direction,
)
from dialac_jax.analysis.detection import flagged, kinds_named
from dialac_jax.analysis.drops import drop_rows, falls_as_far
from dialac_jax.analysis.explanations import convexity_explains
from dialac_jax.analysis.published import ATTACKS, PERTURBATIONS, SHIFTS
from dialac_jax.analysis.remedies import Narrow, Remedy
from dialac_jax.analysis.rivals import FEWEST_SEEDS, better_correlates_more, duel_leads
from dialac_jax.analysis.scores import share_of_published
from dialac_jax.analysis.study import Group, Study
from dialac_jax.analysis.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOT_TESTED,
    Finding,
    above,
    all_of,
    any_of,
    finding,
)
from dialac_jax.analysis.wording import listing, number
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE, Unit
from dialac_jax.results.request import Request
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import Estimate


class Claim(NamedTuple):
    """`source` names the table or the section that holds its evidence."""

    short: str
    statement: str
    rule: str
    source: str
    judge: Callable[[Study, Group], Finding]

    @property
    def number(self) -> str:
        """The second half of a claim has a letter, as in "3b"."""
        return self.short.split()[0]


def verdict_tables(study: Study) -> dict[str, list[Row]]:
    verdicts, evidence = [], []
    for group in study.subjects:
        about: Row = {"game": group.name}
        findings = {claim.short: claim.judge(study, group) for claim in CLAIMS}
        cells = {short: found.verdict for short, found in findings.items()}
        verdicts.append(about | cells | {"share_of_published": share_of_published(group)})
        evidence += [
            about | {"claim": short, "verdict": found.verdict, "evidence": found.evidence}
            for short, found in findings.items()
        ]
    return {"claims": verdicts, "evidence": evidence}


def _correlates(study: Study, group: Group) -> Finding:
    rho = group.clean()
    return finding(group, lambda narrow: above(narrow(rho)), f"The mean ρ is {rho:.2f}.")


def _lowers(changes: list[Estimate]) -> str:
    """One perturbation, at each of its strengths."""
    directions = set(map(direction, changes))
    if LOWER in directions:
        return HOLDS
    return INCONCLUSIVE if UNCLEAR in directions else FAILS if directions else NOT_TESTED


def _deciding(group: Group, strengths: list[Unit]) -> Unit:
    """The one whose own verdict is that of them all."""

    def rank(unit: Unit) -> tuple[int, float]:
        change = group.change(unit)
        return (HOLDS, INCONCLUSIVE, FAILS).index(_lowers([change])), change.mean

    return min(strengths, key=rank)


def _each_lowers(functions: Sequence[str]) -> Callable[[Study, Group], Finding]:
    def judge(study: Study, group: Group) -> Finding:
        units = [group.units(OFFLINE, [function]) for function in functions]
        changes = [[group.change(unit) for unit in own] for own in units]

        def decide(narrow: Narrow) -> str:
            return all_of(_lowers(list(map(narrow, own))) for own in changes)

        sentences = [change_sentence(group, _deciding(group, own)) for own in units if own]
        if any(own[1:] for own in units):
            sentences.append("Of several strengths, the one that favours the claim most is given.")
        found = finding(group, decide, " ".join(sentences))
        return _noting_missing(found, group, OFFLINE, functions)

    return judge


def _each_falls_as_far(functions: Sequence[str]) -> Callable[[Study, Group], Finding]:
    def judge(study: Study, group: Group) -> Finding:
        if group.game not in published.GAMES:
            return Finding(NOT_TESTED, f"The paper has no figures for {group.game}.")
        parts = [
            (list(map(group.change, group.units(OFFLINE, [function]))), theirs)
            for function in functions
            if (theirs := published.change(group.game, function)) is not None
        ]

        def decide(narrow: Narrow) -> str:
            return all_of(falls_as_far(map(narrow, own), theirs) for own, theirs in parts)

        sentences = (
            f"Under {row['condition']} ({row['at_strength']}), the mean change in ρ is "
            f"{row['change']:.3f}, and the paper's is {number(row['paper_change'], '.3f')}."
            for row in drop_rows(group, functions)
        )
        found = finding(group, decide, " ".join(sentences))
        return _noting_missing(found, group, OFFLINE, functions)

    return judge


def _noting_missing(found: Finding, group: Group, mode: str, functions: Sequence[str]) -> Finding:
    """Where a part did not run, no larger sample can make the claim hold."""
    if not (missing := [name for name in functions if not group.units(mode, [name])]):
        return found
    where = "offline" if mode == OFFLINE else "in closed loop"
    evidence = f"{found.evidence} This experiment did not run {listing(missing)} {where}.".strip()
    if found.verdict == FAILS:
        return Finding(FAILS, evidence)
    if not group.first.evaluation.description["is_pixels"]:
        needs = "A shift needs an image, and nesterov needs an epsilon of yours."
        return Finding(found.verdict, evidence, Remedy(needs))
    remedy = Remedy("The default experiment runs them all.", other=Request("run", "default", {}))
    return Finding(found.verdict, evidence, remedy)


def _detects(study: Study, group: Group) -> Finding:
    shares = {
        function: [flagged(group, unit) for unit in group.units(CLOSED_LOOP, [function])]
        for function in PERTURBATIONS
    }
    most = {
        function: max(own, key=lambda share: share.mean if share.episodes else -1)
        for function, own in shares.items()
        if own
    }
    kinds = [kinds_named(group)] if len(most) > 1 else []

    def decide(narrow: Narrow) -> str:
        caught = (any_of(above(narrow(share), 0.5) for share in own) for own in shares.values())
        return all_of([*caught, *(above(narrow(named), 0.5) for named in kinds)])

    listed = listing([f"{share:.0%} under {function}" for function, share in most.items()])
    evidence = listed and f"At its best strength, the share of episodes flagged is {listed}."
    for named in kinds:
        evidence += f" Among these {len(most)} kinds, ρ names the right one in {named:.0%}."
    return _noting_missing(finding(group, decide, evidence), group, CLOSED_LOOP, list(shares))


_LOWERS = (
    "A part holds if ρ is lower on the same states at some strength. "
    f"It fails if every strength rules out a drop of {SMALLEST_DROP}."
)
CLAIMS = (
    Claim(
        "1 Correlated",
        "Ω and G correlate positively in clean play.",
        "It holds if the interval of ρ is above 0, and fails if it is below.",
        "table1",
        _correlates,
    ),
    Claim(
        "2 Duel over Prior",
        "ρ is higher for an agent with a dueling head (Duel) than for one with prioritized replay "
        "(Prior).",
        f"It needs {FEWEST_SEEDS} training seeds a side. It holds if the interval of the "
        "difference in ρ is above 0. It fails if that is below 0, or above 0 while Duel clearly "
        "scores less.",
        "agents",
        duel_leads,
    ),
    Claim(
        "2b Better agents",
        "ρ is higher for better agents.",
        f"It needs {FEWEST_SEEDS} trainings in one game. Each gives the rank correlation of ρ and "
        "the score over its checkpoints. It holds if the interval of their mean is above 0.",
        "controls",
        better_correlates_more,
    ),
    Claim(
        "3 Attacks lower ρ",
        "The Carlini–Wagner, elastic-net and Nesterov attacks lower ρ.",
        f"Each attack is a part. {_LOWERS}",
        "table3",
        _each_lowers(ATTACKS),
    ),
    Claim(
        "3b As far as published",
        "Those attacks lower it as far as the paper reports.",
        "Each attack is a part, which holds if at some strength the whole interval of the change "
        "is beyond the paper's. It fails if every strength rules that out.",
        "drops",
        _each_falls_as_far(ATTACKS),
    ),
    Claim(
        "4 Shifts lower ρ",
        "Blur, a change of brightness and contrast, and JPEG-like compression (dct) lower ρ.",
        "Each shift is a part, judged as the attacks are.",
        "table4",
        _each_lowers(SHIFTS),
    ),
    Claim(
        "4b As far as published",
        "Those shifts lower it as far as the paper reports.",
        "Each shift is a part, judged as the attacks are.",
        "drops",
        _each_falls_as_far(SHIFTS),
    ),
    Claim(
        "5 Detected",
        "Algorithm 1 detects these six perturbations, and ρ tells their kinds apart.",
        "Each of the six is a part, which holds if at some strength over half of the episodes that "
        "could be judged are flagged. A last part holds if the nearest mean ρ names the right kind "
        "in over half of the episodes.",
        "detection",
        _detects,
    ),
    Claim(
        "6 Convexity",
        "Ω is approximately convex between visited states, and that explains claim 1.",
        "The parts are the steps of its argument: Ω is under the chord at over half of the points "
        "between two states, and more often than in an untrained network; ‖∇Ω‖ rises along "
        "steepest ascent from over half of the states; and Ω correlates with ‖∇Ω‖.",
        "convexity",
        lambda study, group: convexity_explains(group),
    ),
)
