"""The evaluate stage: plays each condition, and says what each episode showed."""

import msgspec

from dialac_jax.analysis.convexity import theory_rows
from dialac_jax.analysis.episodes import closed_loop_rows, offline_rows
from dialac_jax.analysis.scores import score_lines
from dialac_jax.files import Json
from dialac_jax.play.subject import Subject
from dialac_jax.results.records import (
    CLEAN,
    GAMES,
    OFFLINE,
    RANDOM_GAMES,
    THEORY,
    EpisodeRow,
    Evaluation,
    Unit,
)
from dialac_jax.results.traces import ClosedLoop, Examined, Games, Offline
from dialac_jax.results.workdir import EPISODES_CSV, EVALUATION, GAMES_CSV, THEORY_CSV, Workdir
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.evaluate.orders import fill
from dialac_jax.stages.evaluate.plan import Agenda
from dialac_jax.terminal import say


def evaluate(experiment: Experiment, subject: Subject, agenda: Agenda, workdir: Workdir) -> None:
    receipts, store = fill(agenda.games, subject, workdir), workdir.store
    games, random_games = (store.load(x, receipts[x], Games) for x in (GAMES, RANDOM_GAMES))
    for line in score_lines(games.scores, random_games.scores, subject.history) + agenda.notes:
        say(line)
    receipts |= fill(agenda.others, subject, workdir)
    clean = store.load(CLEAN, receipts[CLEAN], ClosedLoop)

    def rows_of(unit: Unit) -> list[EpisodeRow]:
        if unit.mode == OFFLINE:
            return offline_rows(unit, store.load(unit.trace, receipts[unit.trace], Offline))
        return closed_loop_rows(
            unit, store.load(unit.trace, receipts[unit.trace], ClosedLoop), clean
        )

    has_theory = THEORY in receipts
    evaluation = Evaluation(
        game=subject.env.name,
        policy=subject.agent.name,
        policy_digest=subject.digest,
        seed=experiment.seed,
        description=subject.description,
        settings=experiment.evaluate,
        conditions=[
            {"name": c.name, "function": c.function, **c.recorded} for c in agenda.conditions
        ],
        notes=agenda.notes,
        receipts=receipts,
        units=agenda.units,
        episodes={unit.trace: rows_of(unit) for unit in agenda.units},
        theory=theory_rows(store.load(THEORY, receipts[THEORY], Examined)) if has_theory else [],
        audit=agenda.audit,
        robustness=agenda.robustness,
    )
    workdir.conclude(EVALUATION, evaluation, _csv_files(evaluation, games, random_games))


def _csv_files(evaluation: Evaluation, games: Games, random_games: Games) -> dict[str, list[Json]]:
    about = {"game": evaluation.game, "policy": evaluation.policy}
    tables = {
        EPISODES_CSV: [row for rows in evaluation.episodes.values() for row in rows],
        THEORY_CSV: evaluation.theory,
        GAMES_CSV: _game_rows(evaluation.policy, games) + _game_rows("random", random_games),
    }
    return {
        name: [about | row for row in msgspec.to_builtins(rows)]
        for name, rows in tables.items()
        if rows
    }


def _game_rows(player: str, games: Games) -> list[Json]:
    outcomes = zip(games.steps.tolist(), games.scores.tolist(), games.capped.tolist(), strict=True)
    return [
        {"policy": player, "episode": i, "steps": steps, "score": score, "capped": capped}
        for i, (steps, score, capped) in enumerate(outcomes)
    ]
