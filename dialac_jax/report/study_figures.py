"""The figures across a study's groups: the paper's four, the changes in ρ, and the theory."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.ndimage
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from dialac_jax.analysis import published
from dialac_jax.analysis.study import Group, Study
from dialac_jax.detection import Series
from dialac_jax.policy.history import training_curve
from dialac_jax.report.figures import (
    BLUE,
    G_LABEL,
    GREY,
    OMEGA_LABEL,
    ORANGE,
    Drawing,
    error_bars,
    legend,
    panels,
)
from dialac_jax.report.run_figures import compare
from dialac_jax.results.records import CLEAN, OFFLINE, THEORY
from dialac_jax.results.traces import Examined, Probed

MOST_PANELS = 12
_BARS, _BINS = 20, 80
_SHORT = {"carlini_wagner": "C&W", "elastic_net": "elastic net", "brightness_contrast": "B&C"}
_SHORT |= {"nesterov": "Nesterov", "dct": "DCT"}
_THEIRS = (*published.ATTACKS, *published.SHIFTS)


def study_figures(study: Study) -> Iterator[Drawing]:
    groups = study.subjects[:MOST_PANELS]
    examined = [group for group in groups if group.first.evaluation.theory]
    perturbed = [group for group in groups if group.units(OFFLINE, _THEIRS)]
    trained = [group for group in groups if training_curve(group.first.history)]
    for name, description, draw, shown in (
        ("changes", "The change in ρ under each perturbation", _changes, perturbed),
        ("figure1", "Ω and G at evenly spaced steps of one episode", _bars, groups),
        ("figure2", "The density of Ω and G in clean play", _density, groups),
        ("figure3", "Ω along one episode, with its states sorted by G", _sorted, groups),
        ("ascent", "‖∇Ω‖ along steepest ascent", _ascent, examined),
        ("gaps", "Convexity gaps along segments", _gaps, examined),
        ("rho_and_score", "ρ against the score along training", _rho_and_score, trained),
    ):
        if shown:
            yield Drawing(name, name, description, _one_panel_each(shown, draw), for_print=True)
    if figure := _under_shifts(groups):
        yield Drawing("figure4", "figure4", "Ω against G under each shift", figure, for_print=True)


def _one_panel_each(groups: list[Group], draw: Callable[[Any, Group], None]) -> Figure:
    figure, axes = panels(len(groups), (3.1, 2.5) if len(groups) > 1 else (4.2, 2.9))
    for ax, group in zip(axes, groups, strict=True):
        draw(ax, group)
        ax.set_title(textwrap.fill(group.name, 32))
    if any(ax.get_legend_handles_labels()[0] for ax in axes):
        legend(figure, axes)
    return figure


def _clean(group: Group) -> Series:
    return group.first.trace(CLEAN, Probed).series()


def _first_episode(group: Group) -> tuple[np.ndarray, np.ndarray]:
    omega, g, mask = (x[0] for x in _clean(group))
    return omega[mask], g[mask]


def _changes(ax: Any, group: Group) -> None:
    functions = [name for name in _THEIRS if group.units(OFFLINE, [name])]
    for place, function in enumerate(functions):
        units = group.units(OFFLINE, [function])
        x = place + np.linspace(-0.4, 0.4, len(units) + 2)[1:-1]
        changes = [group.change(unit) for unit in units]
        error_bars(ax, list(x), changes, color=BLUE, marker="o", linestyle="", label="ours")
        if (theirs := published.change(group.game, function)) is not None:
            ax.plot(place, theirs, "x", color=ORANGE, label="the paper's")
    ax.axhline(0, color=GREY, linewidth=0.8)
    names = [_SHORT.get(function, function) for function in functions]
    ax.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    ax.set(ylabel="change in ρ", xlim=(-0.6, len(names) - 0.4))


def _bars(ax: Any, group: Group) -> None:
    omega, g = _first_episode(group)
    steps = np.unique(np.linspace(0, len(g) - 1, _BARS).astype(int))
    width, twin = 0.4 * max(len(g) / _BARS, 1), ax.twinx()
    sides = (ax, omega, -1, BLUE, OMEGA_LABEL), (twin, g, 1, ORANGE, G_LABEL)
    for axis, values, side, colour, label in sides:
        axis.bar(steps + side * width / 2, values[steps], width, color=colour)
        axis.set_ylabel(label, color=colour)
        axis.tick_params(axis="y", colors=colour)
    twin.spines["right"].set_visible(True)
    ax.set_xlabel("step")


def _density(ax: Any, group: Group) -> None:
    omega, g, mask = _clean(group)
    limits = [(0, float(np.quantile(x[mask], 0.99)) or 1) for x in (g, omega)]
    counts = np.histogram2d(g[mask], omega[mask], _BINS, limits)[0]
    density = scipy.ndimage.gaussian_filter(counts, 1.5).T
    image = ax.imshow(
        density / (density.max() or 1),
        cmap="viridis",
        norm=PowerNorm(0.5, 0, 1),
        origin="lower",
        extent=(*limits[0], *limits[1]),
        aspect="auto",
    )
    ax.figure.colorbar(image, label="density over its peak", ticks=(0, 0.25, 1))
    ax.set(xlabel=G_LABEL, ylabel=OMEGA_LABEL)


def _sorted(ax: Any, group: Group) -> None:
    omega, g = _first_episode(group)
    ordered = omega[np.argsort(g, kind="stable")]
    trend = scipy.ndimage.median_filter(ordered, len(g) // 20 * 2 + 1)
    ax.plot(ordered, ".", color=BLUE, markersize=2, alpha=0.5, label="a state")
    ax.plot(trend, color=ORANGE, label="running median")
    ax.set(xlabel="states, by rising G", ylabel=OMEGA_LABEL)


def _ascent(ax: Any, group: Group) -> None:
    norms = group.first.trace(THEORY, Examined).ascent
    norms = norms[norms[..., 0] > 0]
    if len(norms):
        low, middle, high = np.quantile(norms / norms[:, :1], (0.25, 0.5, 0.75), axis=0)
        along = np.linspace(0, 1, len(middle))
        ax.fill_between(along, low, high, color=BLUE, alpha=0.2, linewidth=0)
        ax.plot(along, middle, color=BLUE, label="median and quartiles")
    ax.axhline(1, color=GREY, linestyle=":", label="no change")
    ax.set(xlabel="share of the path", ylabel="‖∇Ω‖ over its first value")


def _gaps(ax: Any, group: Group) -> None:
    trace = group.first.trace(THEORY, Examined)
    sides = ("trained", trace, BLUE, "-"), ("untrained", trace.untrained, ORANGE, "--")
    for name, pair, colour, line in sides:
        gaps = pair.gaps["2"]
        if len(gaps := np.sort(gaps[gaps != 0])):
            ax.plot(gaps, np.linspace(0, 1, len(gaps)), line, color=colour, label=name)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set(xlabel="gap over mean Ω (convex if positive)", ylabel="share of points below")
    ax.set(xlim=(-1, 1), xticks=(-1, -0.5, 0, 0.5, 1), ylim=(0, 1))


def _rho_and_score(ax: Any, group: Group) -> None:
    for run in group.runs:
        curve = training_curve(run.history)
        score, rho = np.array([(p["score"], p["spearman"]) for p in curve], np.float64).T
        ax.plot(score, rho, "o", color=BLUE, markersize=3, label="a validation")
        ax.plot(score[-1], rho[-1], "s", color=ORANGE, label="the last")
    ax.locator_params(axis="x", nbins=4)
    ax.set(xlabel="score", ylabel="Spearman ρ")


def _under_shifts(groups: list[Group]) -> Figure | None:
    """Each shift at the middle of its strengths."""
    shown = [
        (group, units[len(units) // 2])
        for group in groups
        for function in published.SHIFTS
        if (units := group.units(OFFLINE, [function]))
    ]
    if not shown:
        return None
    figure, axes = panels(len(shown), (3.1, 2.4))
    for ax, (group, unit) in zip(axes, shown, strict=True):
        compare(ax, group.first, unit)
        ax.set_title(f"{textwrap.fill(group.name, 32)}\n{textwrap.fill(unit.label, 40)}")
    legend(figure, axes)
    return figure
