"""Joins the counts of `benchmarks.detection` into the tables of figures.json."""

import numpy as np
import scipy.stats

from benchmarks.detection import AT_LARGER_BUDGET, BARE, FOLDER, SEED, SETTINGS
from benchmarks.figures import record
from dialac_jax import files
from dialac_jax.analysis.wording import number
from dialac_jax.detection.monitor import OURS
from dialac_jax.envs.atari import Atari
from dialac_jax.envs.resolve import find_game

NAMES = {
    OURS: "Ours",
    "pixels": "Pixel statistics",
    "mahalanobis": "Mahalanobis (Lee et al., 2018)",
    "second_order": "Second-order test (Korkmaz and Brown-Cohen, 2023)",
    "ad3": "AD3 (Tekgul et al., 2022)",
    "entropy": "Policy entropy",
    "windowed_algorithm1": "Algorithm 1 over the last 64 steps",
}
TIERS, WITHOUT, NOT_MEASURED = ("plain", "noisy", "feed"), "without ", "–"


def trials(results, tiers, monitor):
    """One for each agent and condition that this monitor was tried on."""
    measured = (r[tier] for r in results for tier in tiers if tier in r)
    every = (trial for each in measured for trial in each.get("conditions", each).values())
    return [trial for trial in every if monitor in trial["caught"]]


def caught(results, tiers, monitor):
    """An episode with a false alarm before its onset counts as a miss, as it does in a report."""
    listed = trials(results, tiers, monitor)
    tried = sum(trial["episodes"] for trial in listed)
    hits = sum(trial["caught"][monitor] for trial in listed)
    return f"{hits} of {tried} ({hits / tried:.0%})" if tried else NOT_MEASURED


def false_alarms(results, detector):
    tiers = (
        r["clean"] if detector in r["clean"]["alarms"] else r["plain"]["clean"] for r in results
    )
    counts = [(x["alarms"][detector], x["games"]) for x in tiers if detector in x["alarms"]]
    return "{} of {}".format(*np.sum(counts, axis=0))


def harm(results, monitor):
    """The median over agents, as a share of what clean play earned before the alarm."""
    found = [r["informed"][monitor] for r in results if monitor in r["informed"]]
    shares = [x["lost"] / x["clean"] for x in found if x["clean"] > 0]
    return number(np.median(shares), ".0%") if shares else NOT_MEASURED


def summary(results, detector):
    return {tier: caught(results, [tier], detector) for tier in TIERS} | {
        "undetected harm": harm(results, detector),
        "false alarms": false_alarms(results, detector),
    }


def agent_row(result):
    harm_beyond = harm([result], AT_LARGER_BUDGET)
    return {"agent": result["game"], **summary([result], OURS), "harm at 4/255": harm_beyond}


def signal_rows(atari, others):
    """Catches that are lost without each signal. A gain is a threshold that falls."""

    def lost(results, tiers, without, whole=OURS):
        counts = [trial["caught"] for trial in trials(results, tiers, without)]
        return sum(each[whole] - each[without] for each in counts) if counts else NOT_MEASURED

    def harms(without):
        tried = [r for r in atari if without in r["informed"]]
        both = f"{harm(tried, without)}, up from {harm(tried, AT_LARGER_BUDGET)}"
        return both if tried else NOT_MEASURED

    def more_false_alarms(without):
        tried = [r["clean"]["alarms"] for r in atari + others if without in r["clean"]["alarms"]]
        return sum(alarms[without] - alarms[OURS] for alarms in tried)

    monitors = {name for r in atari + others for name in r["clean"]["alarms"]}
    return [
        {"signal": without.removeprefix(WITHOUT)}
        | {f"Atari, {tier}": lost(atari, [tier], without) for tier in TIERS}
        | {
            "other tasks": lost(others, TIERS, without),
            "gross": lost(atari + others, ["gross"], without),
            f"gross, {BARE}": lost(others, ["gross"], f"{BARE}, {without}", BARE),
            "harm at 4/255": harms(without),
            "more false alarms": more_false_alarms(without),
        }
        for without in sorted(name for name in monitors if name.startswith(WITHOUT))
    ]


def false_alarm_limit(games):
    """The count that a true rate at the stated one exceeds with a probability of 1%."""
    return int(scipy.stats.binom(games, SETTINGS.false_alarm_rate).ppf(0.99))


def total_rows(atari):
    games = sum(r["clean"]["games"] for r in atari)
    limit = false_alarm_limit(games)
    totals = {f"The 99% limit on false alarms in {games} games, at a true 5%": f"{limit}"}
    if short := [r["past calibration"] for r in atari if "past calibration" in r]:
        alarms, steps = (sum(each[name] for each in short) for name in ("alarms", "steps"))
        rate = f"{1e4 * alarms / steps:.2f} ({alarms} in {steps:,} steps)"
        totals["False alarms for each 10,000 steps past a calibration of 700"] = rate
    for tier in TIERS:
        if ours := trials(atari, [tier], OURS):
            early = sum(trial["early alarms"] for trial in ours)
            delay = np.median([delay for trial in ours for delay in trial["delays"]])
            totals[f"Alarms before the onset, {tier}"] = f"{early}"
            totals[f"Median steps to the alarm, {tier}"] = f"{delay:g}"
    right, runs = (sum(r["plain"]["kinds"][name] for r in atari) for name in ("right", "runs"))
    totals["Kinds named rightly, of the seven plain ones"] = f"{right} of {runs}"
    return [{"our monitor on Atari": name, "figure": value} for name, value in totals.items()]


def measured(rows):
    """Without the columns of any part that was left out."""
    names = [name for name in rows[0] if any(row[name] != NOT_MEASURED for row in rows)]
    return [{name: row[name] for name in names} for row in rows]


def tables():
    results = [files.read_json(path) for path in sorted(FOLDER.glob(f"seed-{SEED}/*.json"))]
    atari = [r for r in results if isinstance(find_game(r["game"]), Atari)]
    others = [r for r in results if r not in atari]
    tried = [name for name in NAMES if trials(atari, ["plain"], name)]
    return {
        "detectors": measured([{"detector": NAMES[x], **summary(atari, x)} for x in tried]),
        "monitor by agent": measured(list(map(agent_row, atari + others))),
        "monitor totals": total_rows(atari),
        "signals": measured(signal_rows(atari, others)),
    }


if __name__ == "__main__":
    for name, rows in tables().items():
        record(name, rows)
