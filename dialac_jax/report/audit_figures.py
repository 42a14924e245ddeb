"""The supplement's Figures 1 to 9, and the certificates beside the score under attack."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from matplotlib.figure import Figure

from dialac_jax.analysis.audit import ROBUST, VANILLA, Audit
from dialac_jax.analysis.robustness import BudgetUnit
from dialac_jax.geometry.values import Values
from dialac_jax.report.columns import column
from dialac_jax.report.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Drawing,
    budget_axis,
    error_bars,
    legend,
    panels,
)
from dialac_jax.results.records import RARELY, SHARES

_STYLES: Any = {VANILLA: {"color": BLUE, "marker": "o"}, ROBUST: {"color": ORANGE, "marker": "s"}}


def audit_figures(audit: Audit) -> Iterator[Drawing]:
    numbered = [("drops", "The performance drop against p", functools.partial(_drops, audit))]
    for gallery, title, read, shares in (
        ("best", "Q(s, a*)", lambda v: v.best, (0.1, 0.2, 0.3)),
        ("gap", "action gap", lambda v: v.action_gap, (0.0, 0.1, 0.2)),
    ):
        numbered += [
            (gallery, f"{title} at p = {p:g}", functools.partial(_along, audit, title, read, p))
            for p in shares
        ]
    numbered += [
        ("normalised", f"Normalised Q at p = {p:g}", functools.partial(_normalised, audit, p))
        for p in (RARELY, 0.1)
    ]
    for number, (gallery, description, draw) in enumerate(numbered, 1):
        if audit.has_q_values or gallery in ("drops", "gap"):
            figure = draw()
            figure.suptitle(f"Figure {number}. {description[0].upper()}{description[1:]}")
            yield Drawing(gallery, f"figure{number}", description, figure, for_print=True)
    if audit.has_q_values:
        description = "Q(s, a*) and the return that followed"
        yield Drawing("truth", "truth", description, _truth(audit), for_print=True)
    description = "The certified share and the score kept under the worst attack, against ε"
    yield Drawing("certified", "certified", description, _certified(audit), for_print=True)


def _drops(audit: Audit) -> Figure:
    figure, axes = panels(2, (3.6, 2.8))
    curves = ("second", "P₂: second-best action", GREEN, "o"), ("worst", "Pw: worst", "black", "^")
    for ax, side in zip(axes, audit, strict=True):
        for rank, label, colour, marker in curves:
            error_bars(ax, SHARES, side.drops(rank), color=colour, marker=marker, label=label)
        ax.set(title=side.name, xlabel="share of modified steps p", ylabel="performance drop")
    axes[1].sharey(axes[0])
    legend(figure, axes)
    return figure


def _along(audit: Audit, title: str, read: Callable[[Values], Any], share: float) -> Figure:
    figure, (ax,) = panels(1, (3.4, 2.6))
    for side in audit:
        colour = _STYLES[side.name]["color"]
        ax.plot(read(side.first.values(share)[0]), color=colour, linewidth=0.7, label=side.name)
    ax.set(xlabel="step", ylabel=title)
    legend(figure, [ax])
    return figure


def _normalised(audit: Audit, share: float) -> Figure:
    figure, axes = panels(2, (5, 1.9), columns=1)
    for ax, side in zip(axes, audit, strict=True):
        lines = side.first.values(share)[0].normalised, Values._fields[:3], ("black", GREEN, GREY)
        for values, name, colour in zip(*lines, strict=True):
            ax.plot(values, color=colour, linewidth=0.7, label=name)
        ax.set(title=side.name, xlabel="step", ylabel="Q over Σ|Q|")
    axes[1].sharey(axes[0])
    legend(figure, axes)
    return figure


def _truth(audit: Audit) -> Figure:
    figure, axes = panels(2, (3.6, 2.5))
    for ax, side in zip(axes, audit, strict=True):
        best = side.first.values()[0].best
        ax.plot(best, color="black", linewidth=0.8, label="Q(s, a*)")
        ax.plot(side.first.returns[0, : len(best)], color=GREEN, linewidth=0.8, label="the return")
        ax.set(title=side.name, xlabel="step", ylabel="value, in training's units")
    axes[1].sharey(axes[0])
    legend(figure, axes)
    return figure


def _certified(audit: Audit) -> Figure:
    figure, (left, right) = panels(2, (3.6, 2.7))
    name, scale = BudgetUnit.of(audit.robust.group)
    for side in audit:
        style = _STYLES[side.name] | {"label": side.name}
        if shares := side.certified:
            error_bars(left, [scale * epsilon for epsilon in shares], [*shares.values()], **style)
        if kept := side.kept_under_attack:
            error_bars(right, [scale * epsilon for epsilon in kept], [*kept.values()], **style)
    left.set(ylabel="share of states certified", ylim=(-0.03, 1.03))
    right.set(ylabel="share of the score kept")
    budgets = audit.robust.first.facts.epsilons, audit.robust.kept_under_attack
    for ax, epsilons in zip((left, right), budgets, strict=True):
        budget_axis(ax, column(name, is_text=False).title, (scale * e for e in epsilons))
    legend(figure, [left, right])
    return figure
