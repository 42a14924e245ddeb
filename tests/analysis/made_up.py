"""Runs made of chosen numbers, so that what follows from them can be worked out by hand."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from dialac_jax.analysis.claims import CLAIMS
from dialac_jax.analysis.study import Group, Study
from dialac_jax.detection.dialac import ABSENT
from dialac_jax.results.records import EpisodeRow, Evaluation, Judgement, Receipt, Unit
from dialac_jax.results.run import Measured, Run
from dialac_jax.results.settings import EvaluateSettings
from dialac_jax.results.traces import Games

WOBBLE = np.linspace(-0.005, 0.005, 8)
STEPS = 10


def games(scores, steps=STEPS, lives=0):
    """Each gathers its score evenly, loses lives on its first steps, and ends at the limit."""
    scores = np.asarray(scores, float)
    return Games(
        steps=np.full(len(scores), steps),
        scores=scores,
        capped=np.ones(len(scores), bool),
        rewards=np.repeat(scores[:, None] / steps, steps, 1),
        life_lost=np.tile(np.arange(steps) < lives, (len(scores), 1)),
    )


def measured(function, mode="closed_loop", rho=0.5 + WOBBLE, verdicts=None, played=None, **cells):
    """`cells` are columns of episodes.csv: one value for all episodes, or one for each."""
    count = len(played.scores if played else rho)
    played = played or (games(np.zeros(count)) if mode == "closed_loop" else None)
    rho = np.resize(rho, count)
    cells = dict.fromkeys(("spearman", "kendall", "pearson"), rho) | {"clean_spearman": 0.5} | cells
    cells |= {"zero_gradient_share": 0, "steps": STEPS} | (
        {"score": played.scores} if played else {}
    )
    columns = {name: np.broadcast_to(x, count).tolist() for name, x in cells.items()}
    rows = [
        EpisodeRow(
            condition=function, mode=mode, episode=i, **{k: x[i] for k, x in columns.items()}
        )
        for i in range(count)
    ]
    is_clean = function == "clean"
    unit = Unit(
        function if is_clean else f"{function}-{mode}-{rho.mean():.6f}",
        function,
        mode,
        "" if is_clean else function,
        max_steps=int(played.steps[0]) if played else None,
        is_shift=function in ("blur", "brightness_contrast", "dct"),
    )
    judgements = [Judgement(v, 0.0, 0.0, 0.0, STEPS) for v in verdicts or [ABSENT] * count]
    return Measured(unit, rows, judgements, played)


def run(*perturbed, clean=None, prior=False, digest=0, seed=0, traces=(), whole=None, **fields):
    """`whole` holds the whole games' scores: its own, and random play's."""
    clean = clean or measured("clean")
    history = [{"event": "training", "train": {"priority_exponent": 0.6 * prior, "steps": 1}}]
    head = {"head": "plain" if prior else "dueling"}
    evaluation = Evaluation(
        game="Pong",
        policy=f"policy{digest}",
        policy_digest=str(digest),
        seed=seed,
        description={"history": history, "architecture": head, "is_pixels": True},
        settings=EvaluateSettings(game_max_steps=STEPS),
        conditions=[],
        notes=[],
        receipts=dict.fromkeys(traces, Receipt("")),
        units=[],
        episodes={},
        **fields,
    )
    workdir = SimpleNamespace(store=SimpleNamespace(load=lambda name, *_: traces[name]))
    own, chance = map(games, whole or (clean.played.scores, 0 * clean.played.scores))
    return Run(workdir, evaluation, None, [], own, chance, clean.played, [clean, *perturbed], {})


def claim(number):
    return next(each for each in CLAIMS if each.number == str(number))


def group(*runs, label=""):
    return Group("Pong", label, list(runs))


def study(*groups):
    return Study(Path(), list(groups), [])
