"""The tables of docs/monitor.md: the detection protocol on each policy, and the harder tests.

    python -m benchmarks.detection [--hard] [policy ...]

Each policy's results are kept in runs/detection, and the tables join all that are there.
"""

import argparse
import collections
import dataclasses
import math
from pathlib import Path

import numpy as np
import scipy.stats

import dialac_jax as dx
from benchmarks.common import reference_policies
from dialac_jax import files
from dialac_jax.analysis import detection
from dialac_jax.analysis.detection import alarm_steps, catches
from dialac_jax.analysis.scores import points
from dialac_jax.detection import kinds
from dialac_jax.detection.dialac import PRESENT
from dialac_jax.detection.protocol import OURS, Protocol
from dialac_jax.envs.resolve import pair_up
from dialac_jax.stages.config import DiagnoseSettings, default_config, resolve

FOLDER = Path("runs", "detection")
SETTINGS = DiagnoseSettings(clean_episodes=50, perturbed_episodes=16)
FEWER = dataclasses.replace(SETTINGS, clean_episodes=24, perturbed_episodes=8)
WINDOWED = "windowed_algorithm1"


def perturbations(protocol, uint8):
    config = default_config()
    for entry in config.monitor_conditions.values():
        entry.uint8 = uint8
    return {
        c.name: c.made_for(protocol.agent, lambda: protocol.clean_states)
        for c in resolve(config).monitor_conditions
    }


def false_alarms(protocol, clean):
    return {name: detection.false_alarms(clean, name) for name in protocol.monitors}


def caught(protocol, trials, clean):
    scored = {label: protocol.scored(trial) for label, trial in trials.items()}
    return {
        name: {
            label: catches(trial, clean, name, SETTINGS.deadline_steps)._asdict()
            for label, trial in scored.items()
        }
        for name in protocol.monitors
    }


def rho(readings, start=0):
    return float(scipy.stats.spearmanr(*readings["pair"][start:].T)[0])


def confusion(protocol, made, trials):
    """Labelled runs use calibration seeds. Ours names from its alarm on, ρ from the onset."""
    labelled = {
        label: protocol.trial(protocol.perturbed_episodes(p, 6, purpose="calibration"))
        for label, p in made.items()
    }

    def after_onset(trial, detector):
        runs = zip(trial.readings[detector], trial.onsets, trial.trace.steps, strict=True)
        return [(readings, onset) for readings, onset, steps in runs if steps > onset + 2]

    learned = kinds.fit_kinds(
        {
            label: [kinds.features(r)[onset:] for r, onset in after_onset(t, OURS)]
            for label, t in labelled.items()
        }
    )
    centres = {
        label: np.nanmean([rho(*run) for run in after_onset(t, WINDOWED)])
        for label, t in labelled.items()
    }
    named = {OURS: [], "ρ alone": []}
    for label, trial in trials.items():
        for readings, onset, alarm in zip(
            trial.readings[OURS],
            trial.onsets,
            alarm_steps(protocol.scored(trial), OURS),
            strict=True,
        ):
            if alarm >= onset:
                named[OURS].append(
                    (label, kinds.nearest_kind(learned, kinds.features(readings)[alarm:]))
                )
        for value in (rho(*run) for run in after_onset(trial, WINDOWED)):
            nearest = min(
                centres, key=lambda name: np.nan_to_num(abs(centres[name] - value), nan=np.inf)
            )
            named["ρ alone"].append((label, kinds.UNKNOWN if np.isnan(value) else nearest))
    return named


def standard(policy):
    protocol = Protocol(*pair_up(policy, None), SETTINGS)
    clean_trial, made = (
        protocol.trial(protocol.clean_episodes()),
        perturbations(protocol, uint8=True),
    )
    clean, trials = (
        protocol.scored(clean_trial),
        {label: protocol.trial(protocol.perturbed_episodes(p)) for label, p in made.items()},
    )
    unrounded = {
        label: protocol.trial(protocol.perturbed_episodes(p, 8))
        for label, p in perturbations(protocol, uint8=False).items()
    }
    return {
        "false alarms": false_alarms(protocol, clean),
        "rounded": caught(protocol, trials, clean),
        "unrounded": caught(protocol, unrounded, clean),
        "kinds": confusion(protocol, made, trials),
    }


def whole_episodes(policy, made):
    """Algorithm 1 as printed answers only at the end, so any answer counts as in time."""

    def play(episodes, **options):
        trace = dx.rollout(policy, episodes=episodes, max_steps=SETTINGS.max_steps, **options)
        return dx.detection.Series(trace.measured.advantage, trace.measured.grad_norm, trace.mask)

    clean, onsets, flagged = (
        play(20, purpose="calibration"),
        np.random.default_rng(0).integers(100, 601, 8),
        {},
    )
    for label, perturbation in ({"clean": None} | made).items():
        episodes = zip(*play(8, perturbation=perturbation, start_step=onsets), onsets, strict=True)
        flagged[label] = [
            dx.algorithm1(omega[on], g[on], clean).verdict == PRESENT
            for omega, g, on, onset in episodes
            if on.sum() > onset
        ]
    return flagged


def hard(policy):
    def alarms(settings, preprocessing=None):
        protocol = Protocol(*pair_up(policy, None, preprocessing), settings, detectors=[OURS])
        return false_alarms(protocol, protocol.scored(protocol.trial(protocol.clean_episodes())))[
            OURS
        ]

    noisy = Protocol(
        *pair_up(policy, None),
        FEWER,
        detectors=[OURS, "mahalanobis", "pixels"],
        background=dx.shifts.noise(uint8=True),
    )
    noisy_clean = noisy.scored(noisy.trial(noisy.clean_episodes()))
    noisy_trials = {
        label: noisy.trial(noisy.perturbed_episodes(p))
        for label, p in perturbations(noisy, uint8=True).items()
    }
    plain = Protocol(*pair_up(policy, None), FEWER, detectors=[OURS])
    clean_trial = plain.trial(plain.clean_episodes())
    attackers = {"none": {"score": clean_trial.trace.scores[:8].tolist()}}
    for name, attack in (
        ("PGD", dx.attacks.pgd(uint8=True)),
        ("evasive PGD", dx.detection.evasive_pgd(plain.monitors[OURS])),
    ):
        # To the end, so that the damage shows.
        whole = {"max_steps": FEWER.max_steps, "perturbation": attack, "start_step": 100}
        trial = plain.trial([dx.Episode(index=i, **whole) for i in range(8)])
        effect = trial.trace.effect
        attackers[name] = caught(plain, {name: trial}, plain.scored(clean_trial))[OURS][name]
        attackers[name] |= {
            "score": trial.trace.scores.tolist(),
            "flipped": float(effect.flipped[effect.applied].mean()),
        }
    return {
        "algorithm 1": whole_episodes(policy, perturbations(plain, uint8=True)),
        "sticky": alarms(FEWER, dx.Preprocessing(sticky_probability=0.25)),
        "whole games": alarms(
            dataclasses.replace(FEWER, max_steps=27_000, calibration_episodes=30)
        ),
        "noisy false alarms": false_alarms(noisy, noisy_clean),
        "noisy": caught(noisy, noisy_trials, noisy_clean),
        "attackers": attackers,
    }


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def share(outcomes):
    count, total = (sum(o[name] for o in outcomes) for name in ("caught", "episodes"))
    return f"{count / total:.0%} of {total}" if total else "–"


def print_catches(results, key, alarms_key):
    first = next(iter(results.values()))[key]
    row(key, "caught", "median delay", "AUROC", "false alarms", *first[OURS])
    for name in first:
        outcomes = [o for r in results.values() for o in r[key][name].values()]
        delays = [d for o in outcomes for d in o["delays"]]
        auroc = np.mean([o["auroc"] for o in outcomes if o["auroc"] is not None])
        alarms = "{} of {}".format(*np.sum([r[alarms_key][name] for r in results.values()], axis=0))
        by_condition = [
            share([r[key][name][label] for r in results.values()]).split()[0]
            for label in first[name]
        ]
        row(
            name,
            share(outcomes),
            np.median(delays) if delays else "–",
            f"{auroc:.2f}",
            alarms,
            *by_condition,
        )


def false_alarm_limit(policies):
    """The 99% limit on the total, with each policy's true rate as uncertain as its calibration."""
    held = SETTINGS.calibration_episodes * 2 // 3
    rank = math.ceil((held + 1) * (1 - SETTINGS.false_alarm_rate))
    one = scipy.stats.betabinom(SETTINGS.clean_episodes, held + 1 - rank, rank)
    total = [1.0]
    for _ in range(policies):
        total = np.convolve(total, one.pmf(np.arange(SETTINGS.clean_episodes + 1)))
    return np.searchsorted(np.cumsum(total), 0.99)


def print_standard(results):
    for key in ("rounded", "unrounded"):
        print_catches(results, key, "false alarms")
    for name, r in results.items():
        row(
            name,
            *(share(r[key][OURS].values()) for key in ("rounded", "unrounded")),
            "{} of {}".format(*r["false alarms"][OURS]),
        )
    print(f"The 99% limit on false alarms is {false_alarm_limit(len(results))}.")
    for signal in (OURS, "ρ alone"):
        counts = collections.Counter(
            tuple(pair) for r in results.values() for pair in r["kinds"][signal]
        )
        labels = list(dict.fromkeys(truth for truth, _ in counts))
        row(
            f"{signal}: {sum(counts[label, label] for label in labels)} of {counts.total()}",
            *labels,
            kinds.UNKNOWN,
        )
        for truth in labels:
            row(truth, *(counts[truth, said] for said in (*labels, kinds.UNKNOWN)))


def print_hard(results):
    print_catches(results, "noisy", "noisy false alarms")
    for name, r in results.items():
        row(
            name,
            *(f"{key}: {r[key][0]} of {r[key][1]} alarmed" for key in ("sticky", "whole games")),
        )
        row(
            name,
            "Algorithm 1",
            *(f"{label}: {sum(v)} of {len(v)}" for label, v in r["algorithm 1"].items()),
        )
        for attacker, o in r["attackers"].items():
            row(
                name,
                attacker,
                points(dx.mean_interval(o["score"])),
                *([f"{o['flipped']:.0%} flipped", share([o])] if "caught" in o else []),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hard", action="store_true")
    parser.add_argument("policies", nargs="*")
    args = parser.parse_args()
    study, show = (hard, print_hard) if args.hard else (standard, print_standard)
    policies = {
        p.name: p
        for p in reference_policies()
        + [dx.load_policy(n) for n in dx.bundled_policies() if "-" not in n]
    }
    paths = {
        name: FOLDER / f"{study.__name__}-{name}-{policy.digest()}.json"
        for name, policy in policies.items()
    }
    for name in args.policies or policies:
        if not paths[name].exists():
            files.write_json(paths[name], study(policies[name]))
    show({name: files.read_json(path) for name, path in paths.items() if path.exists()})


if __name__ == "__main__":
    main()
