"""Experiments from Python: run one, load one that is stored, and compare two."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ml_collections import ConfigDict

from dialac_jax.agent.agent import AgentLike, declared
from dialac_jax.analysis.answers import answers
from dialac_jax.analysis.comparison import Names, comparison_rows
from dialac_jax.analysis.study import Study, read_study
from dialac_jax.analysis.tables import tables_of
from dialac_jax.envs.resolve import EnvLike
from dialac_jax.errors import DialacError
from dialac_jax.files import PathLike
from dialac_jax.report.summary import summary
from dialac_jax.results.outputs import REPORT_FILE
from dialac_jax.results.tables import frame
from dialac_jax.stages.pipeline import run_stages

if TYPE_CHECKING:
    import pandas as pd


class Results(NamedTuple):
    """What a run, a sweep or an audit found.

    Attributes:
        episodes: the rows of `episodes.csv`: one for each episode under each condition.
        tables: the report's, as numbers, by name. `tables["harm"]` says what each condition costs.
        report: the HTML page, if it has been written.
        summary: its main results as text.
        study: the typed records behind all these.
    """

    episodes: "pd.DataFrame"
    tables: dict[str, "pd.DataFrame"]
    report: Path | None
    summary: str
    workdir: Path
    study: Study

    def __repr__(self) -> str:
        return self.summary


def evaluate(
    agent: AgentLike,
    env: EnvLike | None = None,
    *,
    config: PathLike | ConfigDict = "default",
    overrides: Mapping[str, Any] = {},
    workdir: PathLike | None = None,
) -> Results:
    """Plays, attacks and diagnoses an agent, and writes the report, as `dialac run` does.

    Args:
        env: any that `rollout` takes. By default the agent's own game, or else the config's.
        config: an experiment's name, its file or its config. Nothing is trained.
        overrides: such as {"evaluate.episodes": 32, "conditions.fgsm.epsilon": 0.05}.
        workdir: by default one under runs/ for this game, experiment and weights. Finished work
            there is reused if the agent and the environment are the same.
    """
    # Matplotlib takes a second to import, and most programs that import us draw nothing.
    from dialac_jax.report.page import write_report

    env = declared(agent).game if env is None else env
    folder = run_stages(config, overrides, workdir, agent=agent, env=env)
    write_report(folder)
    return load_results(folder)


def load_results(workdir: PathLike) -> Results:
    """Reads a run's, a sweep's or an audit's folder. It plays nothing and writes nothing."""
    study = read_study(workdir)
    tables, page = tables_of(study), study.folder / REPORT_FILE
    episodes = frame(study.episodes).astype({"capped": "boolean"})
    text = summary(study, tables, answers(study))
    return Results(episodes, tables, page if page.exists() else None, text, study.folder, study)


def compare(
    first: Results | PathLike,
    second: Results | PathLike | None = None,
    *,
    conditions: Names | None = None,
    variants: Names | None = None,
    measure: str = "score",
) -> "pd.DataFrame":
    """Sets two runs, two conditions or two variants of a sweep side by side.

    A row has the `difference` (first less second), the probability of `improvement` (that an
    episode of the first is higher than one of the second), and each side's mean and interquartile
    mean. Each has its `_low`, `_high` and `_n`. Episodes are nested in seeds, and paired where
    both sides played the same ones.

    Args:
        first, second: results, or their folders. Without a second, both sides are of the first.
        conditions: such as ("pgd", "clean"). By default each is set against its namesake.
        variants: such as ("duel", "prior").
        measure: a column of `episodes.csv`. Scores and lives count up to the lower step limit.
    """
    for name, pair in (("conditions", conditions), ("variants", variants)):
        if pair is not None and (isinstance(pair, str) or len(pair) != 2):
            raise DialacError(f"{name} must name the first side's and the second's, not {pair!r}.")
    if second is None and not (conditions or variants):
        raise DialacError("Name a second work directory, or two conditions or variants of this.")
    ours = _study(first)
    theirs = ours if second is None else _study(second)
    return frame(comparison_rows((ours, theirs), conditions, variants, measure))


def _study(source: Results | PathLike) -> Study:
    return source.study if isinstance(source, Results) else read_study(source)
