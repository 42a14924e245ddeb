"""The evaluate stage: plays each condition and stores its trace. Finished traces are kept."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialac_jax import files
from dialac_jax.files import Arrays, Json
from dialac_jax.play.loop import play
from dialac_jax.play.subject import Subject
from dialac_jax.play.trace import join
from dialac_jax.results import traces
from dialac_jax.results.traces import Unit
from dialac_jax.results.workdir import DIAGNOSIS, EVALUATION, Workdir
from dialac_jax.stages.conditions import CLEAN, CLOSED_LOOP, applicable
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.evaluate import controls
from dialac_jax.stages.evaluate.audit import audit_jobs
from dialac_jax.stages.evaluate.film import FILM, film_job
from dialac_jax.stages.evaluate.jobs import GAMES, RANDOM_GAMES, THEORY, ComputeJob, Jobs, PlayJob
from dialac_jax.statistics.intervals import mean_interval
from dialac_jax.terminal import progress_bar, say


def evaluate(experiment: Experiment, subject: Subject, workdir: Workdir) -> None:
    conditions, left_out = applicable(experiment.conditions, subject.agent)
    notes = subject.notes + left_out
    maker = Jobs(experiment.evaluate, experiment.seed, subject, workdir)
    _run(maker.score_jobs(), subject, workdir)
    for line in score_lines(*(workdir.trace(name)["scores"] for name in (GAMES, RANDOM_GAMES))):
        say(line)
    for note in notes:
        say(note)

    settings = experiment.evaluate
    units = [Unit(CLEAN, CLEAN, CLOSED_LOOP, max_steps=maker.max_steps)]
    jobs: list[PlayJob | ComputeJob] = [*maker.clean_jobs()]
    played, extras = [], dict[str, Any]()
    if settings.controls:
        jobs.append(maker.theory_job())
        if not subject.policy:
            notes.append(
                "The untrained control is this network with each kernel's entries shuffled."
            )
    for c in conditions:
        for mode in c.modes:
            name = "-".join(str(part) for part in (c.name, c.strength, mode) if part is not None)
            limit = maker.step_limit(c) if mode == CLOSED_LOOP else None
            units.append(
                Unit(name, c.name, mode, c.function, c.swept, c.strength, limit, c.is_shift)
            )
            jobs.append(maker.condition_job(c, units[-1]))
            if limit:
                played.append((c, units[-1]))
    if (
        played
        and settings.film_steps
        and subject.agent.spec.is_image
        and subject.agent.spec.is_pixels
    ):
        c, unit = min(played, key=lambda pair: pair[0].function != "fgsm")
        jobs.append(film_job(maker, c))
        extras[FILM] = unit.label
    if experiment.audit.enabled:
        more, extras["audit"] = audit_jobs(experiment, maker)
        jobs += more
    _run(jobs, subject, workdir)

    about, clean = {"game": subject.env.name, "policy": subject.agent.name}, workdir.trace(CLEAN)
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
            "policy_digest": subject.digest,
            "description": subject.description,
            "settings": dataclasses.asdict(experiment.evaluate),
            "conditions": [{"name": c.name, "function": c.function, **c.entry} for c in conditions],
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


def _run(jobs: Sequence[PlayJob | ComputeJob], subject: Subject, workdir: Workdir) -> None:
    """Makes the traces that are missing. All play with one measure shares its batches."""
    missing = [job for job in jobs if not workdir.holds(job.trace, job.inputs)]
    if missing:
        workdir.outdate(EVALUATION, DIAGNOSIS)
    by_measure = collections.defaultdict(list)
    for job in missing:
        if isinstance(job, PlayJob):
            by_measure[job.measure].append(job)
    for alike in by_measure.values():
        _play_together(alike, subject, workdir)
    for job in missing:
        if isinstance(job, ComputeJob):
            with progress_bar(job.title, job.total) as bar:
                workdir.make(job.trace, job.inputs, functools.partial(job.compute, bar.update))
                bar.update(job.total - bar.n)


def _play_together(jobs: list[PlayJob], subject: Subject, workdir: Workdir) -> None:
    """Each trace is stored as soon as its own episodes are over."""
    listed = [job.episodes() for job in jobs]
    episodes = list(itertools.chain(*listed))
    title = f"{jobs[0].title} and {len(jobs) - 1} more" if jobs[1:] else jobs[0].title
    with progress_bar(title, sum(episode.max_steps or 0 for episode in episodes)) as bar:
        played = play(subject.agent, subject.env, episodes, jobs[0].measure, bar.update)
        for job, own in zip(jobs, listed, strict=True):
            trace = join(list(itertools.islice(played, len(own))))
            workdir.make(job.trace, job.inputs, functools.partial(job.finish, trace))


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
