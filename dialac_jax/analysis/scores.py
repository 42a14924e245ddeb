"""How well an agent plays whole games."""

import numpy as np

from dialac_jax.analysis import published
from dialac_jax.analysis.study import Group
from dialac_jax.files import Json
from dialac_jax.policy.history import is_imported, trained_steps
from dialac_jax.results.run import Run
from dialac_jax.results.tables import Row
from dialac_jax.statistics.intervals import Estimate, mean_interval


def weakness(own: Estimate, chance: Estimate, history: list[Json]) -> str | None:
    """A sentence for a policy whose mean score is not clear of random play's interval."""
    if own.mean > chance.mean and not own.low <= chance.high:
        return None
    how = "no better than" if own.mean <= chance.mean else "not clearly better than"
    line = f"This policy is {how} random play, so its results may say little about a trained agent."
    if is_imported(history):
        line += " It may be misread: check its game, its activation, its frames, and whether its"
        line += " inputs were rescaled in training, as by VecNormalize."
    return line


def score_lines(scores: np.ndarray, random_scores: np.ndarray, history: list[Json]) -> list[str]:
    """What a user should see of a policy before anything else."""
    own, chance = mean_interval(scores), mean_interval(random_scores)
    line = f"It scores {own.mean:,.1f} over {len(scores)} games."
    line += f" Random play scores {chance.mean:,.1f}."
    warning = weakness(own, chance, history)
    return [line, f"Warning: {warning}"] if warning else [line]


def published_score(group: Group) -> int | None:
    return published.score(group.game, group.algorithm or published.DUEL)


def share_of_published(group: Group) -> float | None:
    theirs = published_score(group)
    return group.score.mean / theirs if theirs else None


def agent_row(group: Group) -> Row:
    return {
        "game": group.name,
        "score": group.score,
        "random_score": group.random_score,
        "published_score": published_score(group),
        "training_steps": trained_steps(group.first.history) or None,
        "games": sum(len(run.games.scores) for run in group.runs),
    }


def player_rows(run: Run) -> list[Row]:
    return [
        {
            "player": name,
            "score": mean_interval(games.scores),
            "games": len(games.scores),
            "mean_steps": games.steps.mean(),
            "cut_off": games.capped.sum(),
        }
        for name, games in ((run.evaluation.policy, run.games), ("random play", run.random_games))
    ]
