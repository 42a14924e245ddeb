"""The diagnose stage: Algorithm 1's verdict on each episode, and the monitor's trials."""

from typing import NamedTuple

from msgspec.structs import asdict

from dialac_jax.batching import stack_padded
from dialac_jax.detection import DETECTORS, Series, algorithm1
from dialac_jax.detection.calibration import NothingToMonitor
from dialac_jax.detection.dialac import UNDETERMINED
from dialac_jax.play.subject import Subject
from dialac_jax.provenance import Provenance, provenance_of
from dialac_jax.results.records import (
    CALIBRATION,
    CLEAN,
    NEVER_PERTURBED,
    OFFLINE,
    Diagnosis,
    Evaluation,
    Judgement,
    Receipts,
    Unit,
)
from dialac_jax.results.store import Store, receipt_for
from dialac_jax.results.traces import Probed, evenly_spaced
from dialac_jax.results.workdir import DIAGNOSIS, EVALUATION, MONITOR_FILE, VERDICTS_CSV, Workdir
from dialac_jax.stages.conditions import applicable, off_the_grid
from dialac_jax.stages.config import Experiment
from dialac_jax.stages.treatment import treatment_of
from dialac_jax.stages.trials import Calibrating, Trying
from dialac_jax.terminal import say
from dialac_jax.workers import Advance, Errand, run_errands


class TrialOrder(NamedTuple):
    label: str
    recipe: Trying
    episodes: int

    @property
    def trace(self) -> str:
        return f"monitor-{self.label}"


def plan_trials(experiment: Experiment, subject: Subject) -> list[TrialOrder]:
    """The clean trial comes first. There are none where the monitor is off."""
    settings, agent = experiment.diagnose, subject.agent
    if not settings.monitor:
        return []
    calibrating = Calibrating(
        subject,
        experiment.seed,
        experiment.evaluate.epsilon,
        settings.false_alarm_rate,
        settings.calibration_episodes,
        min(settings.max_steps, subject.env.max_steps),
        settings.sticky_probability,
        DETECTORS | experiment.detectors,
    )
    listed = experiment.monitor_conditions
    if not agent.spec.is_pixels:
        # Few of the defaults have a budget here, so the experiment's own conditions join them.
        named = {c.name for c in applicable(off_the_grid(listed), agent)[0]}
        listed = off_the_grid(listed) + [c for c in experiment.conditions if c.name not in named]
    orders = [TrialOrder(CLEAN, Trying(calibrating), settings.clean_episodes)]
    for c in applicable(listed, agent)[0]:
        treatment = treatment_of(c, agent, calibrating.clean_states)
        recipe = Trying(
            calibrating, treatment, c.play["share"], settings.deadline_steps, c.play["threat"]
        )
        label = Unit("", c.name, "", c.function, c.swept, c.strength).label
        orders.append(TrialOrder(label, recipe, settings.perturbed_episodes))
    return orders


def diagnose(experiment: Experiment, trials: list[TrialOrder], workdir: Workdir) -> None:
    """It judges the folder's evaluation, which must be this experiment's."""
    evaluation, notes = workdir.evaluation(), []
    verdicts = _judgements(evaluation, experiment.diagnose.tolerance, workdir.store)
    try:
        receipts = _run_trials(trials, workdir)
    except NothingToMonitor as error:
        trials, receipts, notes = [], {}, [f"There is no monitor: {error}"]
        say(notes[0])
    diagnosis = Diagnosis(
        evaluation=workdir.checksum(EVALUATION),
        config=experiment.config,
        settings=experiment.diagnose,
        verdicts=verdicts,
        trials={order.label: order.trace for order in trials},
        receipts=receipts,
        notes=notes,
    )
    rows = [
        {"condition": unit.condition, "mode": unit.mode, "strength": unit.strength, "episode": i}
        | asdict(judgement)
        for unit in evaluation.units
        for i, judgement in enumerate(verdicts[unit.trace])
    ]
    workdir.conclude(DIAGNOSIS, diagnosis, {VERDICTS_CSV: rows})


def _judgements(
    evaluation: Evaluation, tolerance: float, store: Store
) -> dict[str, list[Judgement]]:
    """μ and σ come from calibration episodes, which are never judged themselves."""

    def series(name: str) -> Series:
        return store.load(name, evaluation.receipts[name], Probed).series()

    whole = series(CALIBRATION)
    picked = evenly_spaced(
        whole.mask.sum(1), evaluation.settings.offline_states, whole.mask.shape[1]
    )
    spaced = stack_padded([Series(*(x[i, steps] for x in whole)) for i, steps in enumerate(picked)])
    verdicts: dict[str, list[Judgement]] = {unit.trace: [] for unit in evaluation.units}
    for unit in evaluation.units:
        clean, rows = spaced if unit.mode == OFFLINE else whole, evaluation.episodes[unit.trace]
        for omega, g, on, row in zip(*series(unit.trace), rows, strict=True):
            outcome = algorithm1(omega[on], g[on], clean, tolerance)
            if row.undetermined == NEVER_PERTURBED:
                outcome = outcome._replace(verdict=UNDETERMINED, reason=NEVER_PERTURBED)
            verdicts[unit.trace].append(Judgement(*outcome))
    return verdicts


def _run_trials(trials: list[TrialOrder], workdir: Workdir) -> Receipts:
    monitor, receipts = workdir.path / MONITOR_FILE, {}
    calibrating = trials[0].recipe.calibrating if trials else None
    if not (calibrating and calibrating.is_saved_at(monitor)):
        workdir.withdraw_monitor()
    if calibrating and not monitor.exists():
        calibrating.save(monitor)
    to_try = []
    for order in trials:
        wanted = provenance_of(order.recipe, order.episodes)
        receipts[order.trace] = receipt_for(wanted)
        if due := workdir.store.missing(order.trace, wanted):
            to_try.append(_trying(order, wanted, due, workdir.store))
    if calibrating and to_try:
        workdir.withdraw(DIAGNOSIS)
        # The first calibrates and plays the held-out games, which the others start from.
        run_errands(to_try[:1], side_by_side=False)
        run_errands(to_try[1:], calibrating.subject.env.runs_in_background)
    return receipts


def _trying(order: TrialOrder, wanted: Provenance, due: range, store: Store) -> Errand:
    def work(advance: Advance) -> None:
        store.add(order.trace, wanted, order.recipe.compute(due, advance))

    return Errand(f"monitor: {order.label}", len(due) * order.recipe.steps, work)
