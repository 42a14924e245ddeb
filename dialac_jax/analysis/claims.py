"""DIAL-AC's six claims, each with the rule that decides it from a group's intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dialac_jax.analysis.correlation import (
    HIGHER,
    LOWER,
    SMALLEST_DROP,
    UNCLEAR,
    change_sentence,
    direction,
)
from dialac_jax.analysis.detection import flagged, kinds_named
from dialac_jax.analysis.published import ATTACKS, DUEL, PRIOR, SHIFTS
from dialac_jax.analysis.remedies import Narrow, Remedy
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
    finding,
)
from dialac_jax.analysis.wording import counted, listing
from dialac_jax.policy.history import trained_steps
from dialac_jax.results.records import CLOSED_LOOP, OFFLINE
from dialac_jax.results.request import Request
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import Estimate, unpaired

FEWEST_SEEDS = 3
_TRAIN_BOTH = Remedy(
    f"This trains both kinds of agent with {FEWEST_SEEDS} seeds each, which takes hours.",
    other=Request(
        "sweep",
        "cpu",
        {
            "sweep.seeds": ",".join(map(str, range(FEWEST_SEEDS))),
            "sweep.variants.duel.network.head": "dueling",
            "sweep.variants.prior.network.head": "plain",
            "sweep.variants.prior.train.priority_exponent": "0.6",
        },
    ),
)


class Claim(NamedTuple):
    """`source` names the table or the section that holds its evidence."""

    short: str
    statement: str
    rule: str
    source: str
    judge: Callable[[Study, Group], Finding]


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


def _duel_leads(study: Study, group: Group) -> Finding:
    prior = _nearest(study, group, PRIOR)
    duel = _nearest(study, group, DUEL, prior and trained_steps(prior.first.history))
    if not (duel and prior):
        return Finding(NOT_TESTED, f"There is no {PRIOR if duel else DUEL} agent.", _TRAIN_BOTH)

    def lead(read: Reader) -> Estimate:
        return unpaired(duel.policies.values(read), prior.policies.values(read))

    rho, score = lead(lambda run: run.clean.column("spearman")), lead(lambda run: run.games.scores)
    seeds = len(duel.policies.runs), len(prior.policies.runs)
    evidence = (
        f"Duel less Prior is {rho:.2f} in mean ρ and {score:,.0f} in mean score. "
        f"Duel has {counted(seeds[0], 'training seed')}, and Prior has {seeds[1]}."
    )
    if min(seeds) < FEWEST_SEEDS:
        return Finding(INCONCLUSIVE, evidence, _TRAIN_BOTH)

    def decide(narrow: Narrow) -> str:
        higher = above(narrow(rho))
        return FAILS if higher == HOLDS and above(narrow(score)) == FAILS else higher

    return finding(duel, decide, evidence)


def _nearest(study: Study, group: Group, algorithm: str, steps: int | None = None) -> Group | None:
    """The game's group of that algorithm that shares the most swept settings with this one.

    One that was trained for `steps` comes first, since only equal budgets compare algorithms.
    """
    own = set(group.label.split(", "))
    fitting = (g for g in study.groups if (g.game, g.algorithm) == (group.game, algorithm))

    def closeness(other: Group) -> tuple[bool, int]:
        return trained_steps(other.first.history) == steps, len(own & set(other.label.split(", ")))

    return max(fitting, key=closeness, default=None)


def _lowers(changes: list[Estimate]) -> str:
    """One perturbation, at each of its strengths."""
    directions = set(map(direction, changes))
    if LOWER in directions:
        return INCONCLUSIVE if HIGHER in directions else HOLDS
    return INCONCLUSIVE if UNCLEAR in directions else FAILS if directions else NOT_TESTED


def _each_lowers(functions: Sequence[str]) -> Callable[[Study, Group], Finding]:
    def judge(study: Study, group: Group) -> Finding:
        units = [group.units(OFFLINE, [function]) for function in functions]
        changes = [[group.change(unit) for unit in own] for own in units]

        def decide(narrow: Narrow) -> str:
            return all_of(_lowers(list(map(narrow, own))) for own in changes)

        sentences = [change_sentence(group, unit, unit.label) for own in units for unit in own]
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
        for function in (*ATTACKS, *SHIFTS)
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


def _convexity_explains(study: Study, group: Group) -> Finding:
    if not group.first.evaluation.theory:
        remedy = Remedy("This turns them on.", {"evaluate.controls": "True"})
        return Finding(NOT_TESTED, "The checks of the theory were off.", remedy)
    under, rising = group.theory("convex_2"), group.theory("ascent_rising_share")
    linked = group.theory("slope_spearman")

    def decide(narrow: Narrow) -> str:
        return all_of(
            [above(narrow(under), 0.5), above(narrow(rising), 0.5), above(narrow(linked))]
        )

    evidence = (
        f"Ω lies under the straight line between two states at {under:.0%} of the points tried. "
        f"Its slope grows along steepest ascent from {rising:.0%} of the states. "
        f"Its mean rank correlation with that slope is {linked:.2f}."
    )
    return finding(group, decide, evidence)


_LOWERS = (
    "A part holds if ρ is lower on the same states at some strength, and higher at none. "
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
        "(Prior), and higher for better agents.",
        f"It needs {FEWEST_SEEDS} training seeds a side. It holds if the interval of the "
        "difference in ρ is above 0. It fails if that is below 0, or above 0 while Duel clearly "
        "scores less.",
        "agents",
        _duel_leads,
    ),
    Claim(
        "3 Attacks lower ρ",
        "The Carlini–Wagner, elastic-net and Nesterov attacks lower ρ.",
        f"Each attack is a part. {_LOWERS}",
        "table3",
        _each_lowers(ATTACKS),
    ),
    Claim(
        "4 Shifts lower ρ",
        "Blur, a change of brightness and contrast, and JPEG-like compression (dct) lower ρ.",
        "Each shift is a part, judged as the attacks are.",
        "table4",
        _each_lowers(SHIFTS),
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
        "between two states; ‖∇Ω‖ rises along steepest ascent from over half of the states; and "
        "Ω correlates with ‖∇Ω‖.",
        "convexity",
        _convexity_explains,
    ),
)
