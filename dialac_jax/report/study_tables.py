"""The tables across a study's groups: the verdicts, the paper's four, the theory, the controls."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

from dialac_jax.policy.history import trained_steps, training_curve
from dialac_jax.report import published
from dialac_jax.report.claims import CLAIMS
from dialac_jax.report.published import DUEL, PRIOR
from dialac_jax.report.run import Run
from dialac_jax.report.study import Group, Study
from dialac_jax.report.tables import CORRELATIONS, NONE, Table, interval, number, points, share
from dialac_jax.results.traces import Unit
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, OFFLINE
from dialac_jax.stages.evaluate.controls import CORNERS, FACTORS
from dialac_jax.stages.evaluate.jobs import THEORY
from dialac_jax.statistics.intervals import Estimate, known

Row = dict[str, str]

_THEIRS = {"spearman": "Paper's ρ", "kendall": "Paper's τ", "pearson": "Paper's r"}


def study_tables(study: Study) -> list[Table]:
    subjects = study.subjects
    examined = [group for group in subjects if THEORY in group.first.evaluation]
    return [
        *_verdicts(study),
        Table("agents", [_agent(group) for group in study.groups]),
        Table("table1", [_clean(g) | {"Sample": g.sample} for g in subjects]),
        Table("table2", [_by_algorithm(group) for group in _rivals(study)]),
        Table("table3", [row for g in subjects for row in _perturbed(g, published.ATTACKS)]),
        Table("table4", [row for g in subjects for row in _perturbed(g, published.SHIFTS)]),
        Table("detection", [row for group in subjects for row in _detection(group)]),
        Table("theory", [_theory(group) for group in examined]),
        Table("convexity", [row for group in examined for row in _clean_convexity(group)]),
        Table("convexity_perturbed", [row for g in examined for row in _perturbed_convexity(g)]),
        Table("controls", [_controls(group) for group in examined]),
        Table("noise_control", [row for group in examined for row in _noise_control(group)]),
        Table("replay_control", [row for group in examined for row in _replay_control(group)]),
    ]


def _verdicts(study: Study) -> tuple[Table, Table]:
    rows, evidence = [], []
    for group in study.subjects:
        findings = {claim.short: claim.judge(study, group) for claim in CLAIMS}
        cells = {short: finding.verdict for short, finding in findings.items()}
        rows.append({"Game": group.name} | cells | {"Of the published score": _strength(group)})
        evidence += [
            {"Game": group.name, "Claim": short, "Verdict": verdict, "Evidence": text}
            for short, (verdict, text) in findings.items()
        ]
    return Table("claims", rows), Table("evidence", evidence)


def _strength(group: Group) -> str:
    theirs = published.score(group.game, group.algorithm or DUEL)
    return f"{group.score.mean / theirs:.0%}" if theirs else NONE


def _agent(group: Group) -> Row:
    return {
        "Game": group.name,
        "Score": points(group.score),
        "Random play": points(group.random_score),
        "Published": number(published.score(group.game, group.algorithm or DUEL), ","),
        "Training steps": number(trained_steps(group.first.history) or None, ","),
        "Games": str(sum(len(run.games["scores"]) for run in group.runs)),
    }


def _clean(group: Group) -> Row:
    row = {"Game": group.name}
    for name, title in CORRELATIONS.items():
        theirs = published.correlation(group.game, group.algorithm or DUEL, name)
        row |= {title: interval(group.clean(name)), _THEIRS[name]: number(theirs)}
    return row


def _rivals(study: Study) -> list[Group]:
    games = [{g.game for g in study.groups if g.algorithm == kind} for kind in (DUEL, PRIOR)]
    return [g for g in study.groups if g.algorithm and g.game in games[0] & games[1]]


def _by_algorithm(group: Group) -> Row:
    about = {"Game": group.name, "Agent": group.algorithm or "", "Score": points(group.score)}
    return about | _clean(group) | {"Training seeds": str(len(group.policies))}


def _perturbed(group: Group, functions: Sequence[str]) -> list[Row]:
    def row(unit: Unit, theirs: str) -> Row:
        cells = {"Game": group.name, "Condition": unit.label}
        for name in ("spearman", "kendall"):
            title, paper = CORRELATIONS[name], published.correlation(group.game, theirs, name)
            cells[title] = interval(group.column(unit, name))
            cells[_THEIRS[name]] = number(paper)
        return cells

    units = group.units(OFFLINE, functions)
    effects = [
        {
            "Change in ρ": interval(group.change(unit), ".3f"),
            "Paper's change": number(published.change(group.game, unit.function), ".3f"),
            "Actions flipped": number(group.column(unit, "flipped_share").mean, ".0%"),
        }
        for unit in units
    ]
    rows = [row(unit, unit.function) | effect for unit, effect in zip(units, effects, strict=True)]
    return rows and [row(group.first.clean.unit, DUEL) | dict.fromkeys(effects[0], NONE), *rows]


def _detection(group: Group) -> list[Row]:
    def row(unit: Unit) -> Row:
        flagged = np.concatenate([run.of(unit).is_flagged for run in group.runs])
        ended = np.concatenate([run.of(unit).column("capped") == 0 for run in group.runs])
        return {
            "Game": group.name,
            "Condition": unit.label,
            "Flagged": f"{flagged.sum()} of {len(flagged)}",
            "Change in ρ": interval(group.change(unit)) if unit.trace != CLEAN else NONE,
            "Step limit": number(unit.max_steps, ","),
            "Ended early": share(ended),
        }

    return [row(unit) for unit in (group.first.clean.unit, *group.units(CLOSED_LOOP))]


def _theory(group: Group) -> Row:
    errors = [row["identity_error"] for run in group.runs for row in run.evaluation[THEORY]]
    return {
        "Game": group.name,
        "Identity's largest error": number(max(known(errors), default=None), ".0e"),
        "Softmax from uniform": interval(group.theory("unevenness")),
        "Distance over the bound": interval(group.theory("tightness")),
        "Distance over ‖∇Ω‖": interval(group.theory("relative_distance")),
        "‖∇Ω‖ rises": interval(group.theory("ascent_rising_share"), ".0%"),
        "‖∇Ω‖, end over start": interval(group.theory("ascent_growth")),
    }


def _convexity(group: Group, label: str, read: Callable[[str], Estimate]) -> Row:
    row = {"Game": group.name, "States": label}
    for k in CORNERS:
        row[f"Under the chord, k = {k}"] = interval(read(f"convex_{k}"), ".0%")
    return row | {f"Gap, k = {k}": interval(read(f"gap_{k}")) for k in (CORNERS[0], CORNERS[-1])}


def _clean_convexity(group: Group) -> list[Row]:
    return [
        _convexity(group, CLEAN, group.theory),
        _convexity(group, "clean, untrained", lambda name: group.theory(f"untrained_{name}")),
    ]


def _perturbed_convexity(group: Group) -> list[Row]:
    units = group.units(OFFLINE)
    return [_convexity(group, u.label, functools.partial(group.column, u)) for u in units]


def _controls(group: Group) -> Row:
    titles = {"As it is": "spearman", "Untrained": "untrained_spearman"}
    titles |= {f"Q × {factor}": f"times_{factor}_spearman" for factor in FACTORS}
    titles |= {"With ‖∇Ω‖ for G": "slope_spearman", "Without G = 0": "nonzero_spearman"}
    cells = {title: interval(group.theory(name)) for title, name in titles.items()}
    along = group.estimate(lambda run: [_along_training(run)])
    return {"Game": group.name} | cells | {"Along training": interval(along)}


def _along_training(run: Run) -> float:
    """The rank correlation of ρ and the score over the validations."""
    curve = [(p["spearman"], p["score"]) for p in training_curve(run.history) if p["spearman"]]
    if len(curve) < 3 or not np.ptp(curve, axis=0).all():
        return np.nan
    # SciPy's, because a sweep's launcher writes this report and must not take a device.
    return scipy.stats.spearmanr(curve).statistic


def _attacks(group: Group, mode: str) -> list[Unit]:
    return [unit for unit in group.units(mode) if not unit.is_shift]


def _noise_control(group: Group) -> list[Row]:
    return [
        {
            "Game": group.name,
            "Attack": unit.label,
            "L2": number(group.column(unit, "l2").mean, ".3g"),
            "Change in ρ": interval(group.change(unit), ".3f"),
            "Under noise of that norm": interval(group.change(unit, "noise_spearman"), ".3f"),
        }
        for unit in _attacks(group, OFFLINE)
    ]


def _replay_control(group: Group) -> list[Row]:
    return [
        {
            "Game": group.name,
            "Attack": unit.label,
            "Change in ρ": interval(group.change(unit)),
            "With its actions on clean frames": interval(group.change(unit, "replayed_spearman")),
        }
        for unit in _attacks(group, CLOSED_LOOP)
    ]
