"""The evaluate stage: plays each condition and stores its trace. Finished traces are kept."""

import dataclasses
from typing import Any

import numpy as np

from dialac_jax import files
from dialac_jax.files import Json
from dialac_jax.intervals import mean_interval
from dialac_jax.play.environment import Game
from dialac_jax.policy.file import describe
from dialac_jax.policy.policy import Policy
from dialac_jax.stages import controls, traces
from dialac_jax.stages.audit import audit_jobs
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, applicable
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.film import FILM, film_job
from dialac_jax.stages.jobs import GAMES, RANDOM_GAMES, THEORY, Job, Jobs
from dialac_jax.stages.terminal import progress_bar, say
from dialac_jax.stages.traces import Unit
from dialac_jax.stages.workdir import DIAGNOSIS, EVALUATION, Arrays, Workdir


def evaluate(experiment: Experiment, game: Game, policy: Policy, workdir: Workdir) -> None:
    conditions, notes = applicable(experiment.conditions, policy)
    maker = Jobs(experiment.evaluate, experiment.seed, game, policy, workdir)
    for job in maker.score_jobs():
        _run(job, workdir)
    for line in score_lines(*(workdir.trace(name)["scores"] for name in (GAMES, RANDOM_GAMES))):
        say(line)
    for note in notes:
        say(note)

    settings = experiment.evaluate
    units = [Unit(CLEAN, CLEAN, CLOSED_LOOP, max_steps=min(settings.max_steps, game.max_steps))]
    jobs, played, extras = maker.clean_jobs(), [], dict[str, Any]()
    if settings.controls:
        jobs.append(maker.theory_job())
    for c in conditions:
        for mode in c.modes:
            name = "-".join(str(part) for part in (c.name, c.strength, mode) if part is not None)
            limit = maker.step_limit(c) if mode == CLOSED_LOOP else None
            units.append(Unit(name, c.name, mode, c.function, c.swept, c.strength, limit))
            jobs.append(maker.condition_job(c, units[-1]))
            if limit:
                played.append((c, units[-1]))
    if played and settings.film_steps and game.is_atari:
        c, unit = min(played, key=lambda pair: pair[0].function != "fgsm")
        jobs.append(film_job(maker, c))
        extras[FILM] = unit.label
    if experiment.audit.enabled:
        more, extras["audit"] = audit_jobs(experiment, maker)
        jobs += more
    for job in jobs:
        _run(job, workdir)

    about, clean = {"game": game.name, "policy": policy.name}, workdir.trace(CLEAN)
    rows = {unit.trace: _episode_rows(unit, workdir.trace(unit.trace), clean) for unit in units}
    if settings.controls:
        extras[THEORY] = controls.theory_rows(workdir.trace(THEORY))
        files.write_csv(workdir.path / "theory.csv", (about | row for row in extras[THEORY]))
    files.write_csv(
        workdir.path / "episodes.csv", (about | row for unit in rows.values() for row in unit)
    )
    files.write_csv(workdir.path / "games.csv", _game_rows(about, workdir))
    workdir.write(
        EVALUATION,
        {
            **about,
            "policy_digest": policy.digest(),
            "description": describe(policy),
            "settings": dataclasses.asdict(experiment.evaluate),
            "conditions": [
                {"name": c.name, "function": c.function, **c.settings, **c.play} for c in conditions
            ],
            "notes": notes,
            "units": [{**unit._asdict(), "episodes": rows[unit.trace]} for unit in units],
            **extras,
        },
    )


def score_lines(scores: np.ndarray, random_scores: np.ndarray) -> list[str]:
    """What a user should see of a policy before anything else."""
    own, chance = scores.mean(), random_scores.mean()
    line = f"It scores {own:,.1f} over {len(scores)} games. Random play scores {chance:,.1f}."
    warning = weakness(scores, random_scores)
    return [line, f"Warning: {warning}"] if warning else [line]


def weakness(scores: np.ndarray, random_scores: np.ndarray) -> str | None:
    """A sentence for a policy whose mean score is not clear of random play's interval."""
    own, chance = mean_interval(scores), mean_interval(random_scores)
    if own.mean > chance.mean and not own.low <= chance.high:
        return None
    how = "no better than" if own.mean <= chance.mean else "not clearly better than"
    return f"This policy is {how} random play, so its results may say little about a trained agent."


def _run(job: Job, workdir: Workdir) -> None:
    if not workdir.holds(job.trace, job.inputs):
        workdir.outdate(EVALUATION, DIAGNOSIS)
        with progress_bar(job.title, job.total) as bar:
            workdir.make(job.trace, job.inputs, lambda: job.compute(bar.update))
            bar.update(job.total - bar.n)


def _episode_rows(unit: Unit, arrays: Arrays, clean: Arrays) -> list[Json]:
    parts = traces.episode_rows(unit, arrays, clean), controls.control_cells(arrays)
    return [row | cells for row, cells in zip(*parts, strict=True)]


def _game_rows(about: Json, workdir: Workdir) -> list[Json]:
    rows = []
    for name, player in ((GAMES, about["policy"]), (RANDOM_GAMES, "random")):
        games = workdir.trace(name)
        for i, score in enumerate(games["scores"]):
            outcome = {"steps": games["steps"][i], "score": score, "capped": games["capped"][i]}
            rows.append(about | {"policy": player, "episode": i} | outcome)
    return rows
