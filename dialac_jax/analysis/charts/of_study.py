"""The figures across a study's groups: the paper's four, the changes in ρ, and the theory."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import scipy.ndimage

from dialac_jax.analysis import published
from dialac_jax.analysis.charts.chart import (
    G_LABEL,
    OMEGA_LABEL,
    Chart,
    Marks,
    Panel,
    with_intervals,
)
from dialac_jax.analysis.study import Group, Study
from dialac_jax.detection import Series
from dialac_jax.policy.history import training_curve
from dialac_jax.results.records import CLEAN, OFFLINE, THEORY, Unit
from dialac_jax.results.run import Run
from dialac_jax.results.traces import Examined, Offline, Probed

MOST_PANELS = 12
_BARS, _BINS, _MOST_POINTS = 20, 40, 1024
_SHORT = {"carlini_wagner": "C&W", "elastic_net": "elastic net", "brightness_contrast": "contrast"}


def study_charts(study: Study) -> list[Chart]:
    groups = study.subjects[:MOST_PANELS]
    examined = [group for group in groups if group.first.evaluation.theory]

    def each(panel: Callable[[Group], Panel], shown: list[Group] = groups) -> list[Panel]:
        return [panel(group)._replace(title=group.name) for group in shown]

    return [
        Chart(
            "changes",
            "The change in ρ under the paper's perturbations",
            "Each dot is the mean change on the same states, with its 95% interval. Several "
            "strengths run from left to right. The paper does not give its own strengths.",
            each(
                _changes,
                [group for group in groups if group.units(OFFLINE, published.PERTURBATIONS)],
            ),
        ),
        Chart(
            "change_by_strength",
            "The change in ρ against the strength",
            "Each point is the mean change on the same states, with its 95% interval.",
            _changes_by_strength(groups),
        ),
        Chart(
            "figure1",
            "Ω and G along an episode (the paper's Figure 1)",
            "The bars are evenly spaced steps of the first clean episode.",
            each(_bars),
        ),
        Chart(
            "figure2",
            "The density of Ω and G (the paper's Figure 2)",
            "It covers all clean episodes, up to the 99th percentile of each quantity.",
            each(_density),
        ),
        Chart(
            "figure3",
            "Ω with the states sorted by G (the paper's Figure 3)",
            "These are the states of the first clean episode. A correlation makes the line rise.",
            each(_sorted),
        ),
        Chart(
            "figure4",
            "Ω against G under each shift (the paper's Figure 4)",
            "Each dot is a sampled state, clean or shifted. Of several strengths, the middle one "
            "is shown.",
            [
                clouds(group.first, unit)._replace(title=f"{group.name}\n{unit.label}")
                for group in groups
                for unit in middle_shifts(group)
            ],
        ),
        Chart(
            "ascent",
            "The slope of Ω along steepest ascent",
            "The slope ‖∇Ω‖ would rise along the path if Ω were convex.",
            each(_ascent, examined),
        ),
        Chart(
            "gaps",
            "Convexity gaps between two states",
            "Each curve gives the share of points with a smaller gap. Ω is convex where the gap "
            "is positive.",
            each(_gaps, examined),
        ),
        Chart(
            "rho_and_score",
            "ρ against the score along training",
            "Each dot is one validation of the training run.",
            each(_rho_and_score, [g for g in groups if training_curve(g.first.history)]),
        ),
    ]


def middle_shifts(group: Group) -> list[Unit]:
    by_shift = (group.units(OFFLINE, [function]) for function in published.SHIFTS)
    return [units[len(units) // 2] for units in by_shift if units]


def clouds(run: Run, unit: Unit) -> Panel:
    """Ω against G under one condition, over clean play's."""

    def cloud(label: str, series: Series) -> Marks:
        omega, g, mask = series
        stride = math.ceil(mask.sum() / _MOST_POINTS)
        return Marks("cloud", label, g[mask][::stride], omega[mask][::stride])

    if unit.mode == OFFLINE:
        own = run.trace(unit.trace, Offline)
        clean, perturbed = own.series(own.clean), own.series()
    else:
        clean, perturbed = (run.trace(name, Probed).series() for name in (CLEAN, unit.trace))
    return Panel(
        unit.label, G_LABEL, OMEGA_LABEL, [cloud(CLEAN, clean), cloud("perturbed", perturbed)]
    )


def _clean(group: Group) -> Series:
    return group.first.trace(CLEAN, Probed).series()


def _first_episode(group: Group) -> tuple[np.ndarray, np.ndarray]:
    omega, g, mask = (x[0] for x in _clean(group))
    return omega[mask], g[mask]


def _changes(group: Group) -> Panel:
    functions = [name for name in published.PERTURBATIONS if group.units(OFFLINE, [name])]
    marks = [Marks("level", "", y=0)]
    for place, function in enumerate(functions):
        units = group.units(OFFLINE, [function])
        x = place + np.linspace(-0.4, 0.4, len(units) + 2)[1:-1]
        marks.append(with_intervals("points", "ours", x, list(map(group.change, units))))
        if (theirs := published.change(group.game, function)) is not None:
            marks.append(Marks("points", "the paper's", [place], [theirs]))
    names = [_SHORT.get(function, function) for function in functions]
    return Panel("", "", "mean change in ρ", marks, (-0.6, len(names) - 0.4), categories=names)


def _changes_by_strength(groups: list[Group]) -> list[Panel]:
    """A panel for each condition whose strengths are numbers, with a curve for each agent."""
    curves: dict[tuple[str, str], list[Marks]] = {}
    for group in groups:
        swept = (unit for unit in group.units(OFFLINE) if type(unit.strength) in (int, float))
        for names, own in itertools.groupby(swept, lambda u: (u.condition, u.swept or "")):
            strengths, changes = zip(*((u.strength, group.change(u)) for u in own), strict=True)
            curve = with_intervals("curve", group.name, strengths, changes)
            curves.setdefault(names, [Marks("level", "", y=0)]).append(curve)
    return [Panel(*names, "mean change in ρ", marks) for names, marks in curves.items()]


def _bars(group: Group) -> Panel:
    omega, g = _first_episode(group)
    steps = np.arange(0, len(g), math.ceil(len(g) / _BARS))
    marks = [Marks("bars", "Ω", steps, omega[steps]), Marks("right bars", "G", steps, g[steps])]
    return Panel("", "step", OMEGA_LABEL, marks, right_label=G_LABEL)


def _density(group: Group) -> Panel:
    omega, g, mask = _clean(group)
    finite = mask & np.isfinite(omega) & np.isfinite(g)
    limits = [
        (0, float(np.quantile(x[finite], 0.99) if finite.any() else 0) or 1) for x in (g, omega)
    ]
    counts, *edges = np.histogram2d(g[finite], omega[finite], _BINS, limits)
    density = scipy.ndimage.gaussian_filter(counts, 0.75).T
    x, y = np.meshgrid(*((edge[1:] + edge[:-1]) / 2 for edge in edges))
    marks = Marks("density", "clean", x, y, density=(density / (density.max() or 1)).round(4))
    return Panel("", G_LABEL, OMEGA_LABEL, [marks], right_label="density over its peak")


def _sorted(group: Group) -> Panel:
    omega, g = _first_episode(group)
    ordered, ranks = omega[np.argsort(g, kind="stable")], np.arange(len(g))
    trend = scipy.ndimage.median_filter(ordered, len(g) // 20 * 2 + 1)
    marks = Marks("cloud", "a state", ranks, ordered), Marks("line", "running median", ranks, trend)
    return Panel("", "states, by rising G", OMEGA_LABEL, marks)


def _ascent(group: Group) -> Panel:
    norms = group.first.trace(THEORY, Examined).ascent
    marks = [Marks("level", "no change", y=1)]
    if len(norms := norms[norms[..., 0] > 0]):
        low, middle, high = np.quantile(norms / norms[:, :1], (0.25, 0.5, 0.75), axis=0)
        along = np.linspace(0, 1, len(middle))
        marks.append(Marks("band", "median and quartiles", along, middle, low, high))
    return Panel("", "share of the path", "‖∇Ω‖ over its first value", marks)


def _gaps(group: Group) -> Panel:
    trace, marks = group.first.trace(THEORY, Examined), [Marks("moment", "", x=0)]
    for name, pair in (("trained", trace), ("untrained", trace.untrained)):
        gaps = np.sort(pair.gaps["2"][pair.gaps["2"] != 0])
        marks.append(Marks("line", name, gaps, np.linspace(0, 1, len(gaps))))
    return Panel("", "gap over mean Ω", "share of points below", marks, (-1, 1), (0, 1))


def _rho_and_score(group: Group) -> Panel:
    marks = []
    for run in group.runs:
        curve = training_curve(run.history)
        score, rho = np.array([(p["score"], p["spearman"]) for p in curve], np.float64).T
        marks.append(Marks("points", "a validation", score[:-1], rho[:-1]))
        marks.append(Marks("points", "the last", score[-1:], rho[-1:]))
    return Panel("", "mean score", "mean ρ", marks)
