"""The whole experiment from Python: `dx.evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ml_collections import ConfigDict

from dialac_jax.agent.agent import AgentLike, declared
from dialac_jax.envs.resolve import EnvLike
from dialac_jax.files import PathLike
from dialac_jax.results.workdir import EVALUATION, Workdir
from dialac_jax.stages.pipeline import run_stages

if TYPE_CHECKING:
    import pandas as pd


class Results(NamedTuple):
    """What an experiment found.

    Attributes:
        episodes: the rows of `episodes.csv`: one for each episode under each condition.
        report: the HTML page.
        summary: its main results as text.
    """

    episodes: "pd.DataFrame"
    report: Path
    summary: str
    workdir: Path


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
    # These two take a second to import, and most programs that import us need neither.
    import pandas as pd

    from dialac_jax.report.page import write_report

    env = declared(agent).game if env is None else env
    folder = run_stages(config, overrides, workdir, agent=agent, env=env)
    report, evaluation = write_report(folder), Workdir(folder).read(EVALUATION)
    about = {name: evaluation[name] for name in ("game", "policy")}
    rows = [about | row for unit in evaluation["units"] for row in unit["episodes"]]
    episodes = pd.DataFrame(rows)
    empty = [name for name in episodes if episodes[name].isna().all()]
    episodes = episodes.astype(dict.fromkeys(empty, float) | {"capped": "boolean"})
    return Results(episodes, report.path, report.summary, folder)
