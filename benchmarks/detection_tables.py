"""Joins the counts of `benchmarks.detection` into the tables of figures.json."""

import numpy as np
import scipy.stats

from benchmarks.detection import FOLDER, SEED, SETTINGS
from benchmarks.figures import record
from dialac_jax import files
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
TIERS = ("plain", "noisy", "feed")


def outcomes(results, tier, detector):
    """One for each agent and condition that this detector was tried on."""
    tiers = (r[tier].get("conditions", r[tier]) for r in results if tier in r)
    return [x[detector] for conditions in tiers for x in conditions.values() if detector in x]


def caught(listed):
    """Of the episodes that came to their onset without a false alarm."""
    tried = sum(each["episodes"] - each["early_alarms"] for each in listed)
    hits = sum(each["caught"] for each in listed)
    return f"{hits} of {tried} ({hits / tried:.0%})" if tried else "–"


def false_alarms(results, detector):
    tiers = (
        r["clean"] if detector in r["clean"]["alarms"] else r["plain"]["clean"] for r in results
    )
    counts = [(x["alarms"][detector], x["games"]) for x in tiers if detector in x["alarms"]]
    return "{} of {}".format(*np.sum(counts, axis=0))


def harm(results, detector):
    """The median over agents, as a share of what clean play earned before the alarm."""
    found = [r["informed"][detector] for r in results if detector in r["informed"]]
    shares = [x["lost"] / x["clean"] for x in found if x["clean"] > 0]
    return f"{round(100 * np.median(shares))}%".replace("-", "−") if shares else "–"


def summary(results, detector):
    tiers = {tier: caught(outcomes(results, tier, detector)) for tier in TIERS}
    return tiers | {
        "undetected harm": harm(results, detector),
        "false alarms": false_alarms(results, detector),
    }


def by_agent(results):
    return [
        {"agent": r["game"], **summary([r], OURS), "harm at 4/255": harm([r], "ours at 4/255")}
        for r in results
    ]


def sum_of(counts):
    known = [count for count in counts if count != "–"]
    return sum(known) if known else "–"


def ablations(atari, others):
    """Catches that are lost without each signal. A gain is a threshold that falls."""

    def lost(results, tier, name):
        tried = [r for r in results if name in r["clean"]["alarms"]]
        ours, without = (sum(x["caught"] for x in outcomes(tried, tier, d)) for d in (OURS, name))
        return ours - without if outcomes(tried, tier, OURS) else "–"

    names = sorted({n for r in atari + others for n in r["clean"]["alarms"]} - set(NAMES))
    return [
        {"signal": name.removeprefix("without ")}
        | {f"Atari, {tier}": lost(atari, tier, name) for tier in TIERS}
        | {"other tasks": sum_of(lost(others, tier, name) for tier in TIERS)}
        for name in names
    ]


def measured(rows):
    """Without the columns of any part that was left out."""
    names = [name for name in rows[0] if any(row[name] != "–" for row in rows)]
    return [{name: row[name] for name in names} for row in rows]


def false_alarm_limit(games):
    """The count that a true rate at the stated one exceeds with a probability of 1%."""
    return int(scipy.stats.binom(games, SETTINGS.false_alarm_rate).ppf(0.99))


def print_totals(atari):
    games = sum(r["clean"]["games"] for r in atari)
    print(f"The 99% limit on false alarms in {games} games is {false_alarm_limit(games)}.")
    if short := [r["past calibration"] for r in atari if "past calibration" in r]:
        alarms, steps = np.sum([list(each.values()) for each in short], axis=0)
        print(f"Past calibration: {alarms} false alarms in {steps:,} steps.")
    named = np.sum([list(r["plain"]["kinds"].values()) for r in atari], axis=0)
    print("Kinds named rightly: {} of {}.".format(*named))
    for tier in TIERS:
        if not (ours := outcomes(atari, tier, OURS)):
            continue
        early, delays = sum(x["early_alarms"] for x in ours), [d for x in ours for d in x["delays"]]
        print(f"{tier}: {early} alarms before the onset; a median delay of {np.median(delays)}.")


if __name__ == "__main__":
    results = [files.read_json(path) for path in sorted(FOLDER.glob(f"seed-{SEED}/*.json"))]
    atari = [r for r in results if isinstance(find_game(r["game"]), Atari)]
    others = [r for r in results if r not in atari]
    tried = [name for name in NAMES if outcomes(atari, "plain", name)]
    detectors = [{"detector": NAMES[name], **summary(atari, name)} for name in tried]
    record("detectors", measured(detectors))
    record("monitor by agent", measured(by_agent(atari + others)))
    record("signals", measured(ablations(atari, others)))
    print_totals(atari)
