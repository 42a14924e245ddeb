"""Two accounts of why Ω and G correlate: the paper's, by convexity, and a simpler one.

Each active unit of the last hidden layer adds a term to the advantages and one to their gradient.
So both may simply grow with the number of those units.
"""

from dialac_jax.analysis.remedies import Narrow, Remedy
from dialac_jax.analysis.study import Group
from dialac_jax.analysis.verdicts import FAILS, HOLDS, NOT_TESTED, Finding, above, all_of, finding
from dialac_jax.results.tables import Row

_WITH_THEIR_NUMBER = ("units_advantage_spearman", "units_grad_norm_spearman")
_FAVOURED = {
    (HOLDS, HOLDS): "both",
    (HOLDS, FAILS): "convexity",
    (FAILS, HOLDS): "active units",
    (FAILS, FAILS): "neither",
}


def convexity_explains(group: Group) -> Finding:
    if not group.first.evaluation.theory:
        remedy = Remedy("This turns them on.", {"evaluate.controls": "True"})
        return Finding(NOT_TESTED, "The checks of the theory were off.", remedy)
    under, lead = group.theory("convex_2"), group.theory_lead("convex_2", "untrained_convex_2")
    rising, linked = group.theory("ascent_rising_share"), group.theory("slope_spearman")

    def decide(narrow: Narrow) -> str:
        parts = (under, 0.5), (lead, 0), (rising, 0.5), (linked, 0)
        return all_of(above(narrow(estimate), level) for estimate, level in parts)

    evidence = (
        f"Ω lies under the straight line between two states at {under:.0%} of the points tried, "
        f"and that share less an untrained network's is {lead:.0%}. "
        f"Its slope grows along steepest ascent from {rising:.0%} of the states. "
        f"Its mean rank correlation with that slope is {linked:.2f}."
    )
    return finding(group, decide, evidence)


def active_units_explain(group: Group) -> str:
    """Whether Ω and G both rise with their number, and holding it fixed lowers ρ."""
    if not group.theory("fixed_units_spearman").episodes:
        return NOT_TESTED
    rises = map(group.theory, _WITH_THEIR_NUMBER)
    return all_of(map(above, (*rises, group.theory_lead("spearman", "fixed_units_spearman"))))


def explanation_row(group: Group) -> Row:
    verdicts = convexity_explains(group).verdict, active_units_explain(group)
    names = "spearman", "fixed_units_spearman", *_WITH_THEIR_NUMBER
    return {
        "game": group.name,
        "favoured": _FAVOURED.get(verdicts, "unclear"),
        "by_convexity": verdicts[0],
        "by_active_units": verdicts[1],
        **{name: group.theory(name) for name in names},
    }
