"""The detection protocol of docs/monitor.md, on whole games.

    python -m benchmarks.detection [--seed N] [--without PART,...] [POLICY ...]

A policy is a name, or a file after its game and a colon. Each one's counts are kept in
runs/detection, and `benchmarks.detection_tables` joins all that are there.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

import dialac_jax as dx
from benchmarks.common import reference_policies
from dialac_jax import files
from dialac_jax.analysis.detection import alarm_steps, catches, undetected_harm
from dialac_jax.detection import DETECTORS, kinds
from dialac_jax.detection.baselines import BASELINES
from dialac_jax.detection.calibration import set_threshold
from dialac_jax.detection.detector import SLOW
from dialac_jax.detection.feeds import FEED_FAULTS
from dialac_jax.detection.informed import Informed
from dialac_jax.detection.monitor import OURS, follow
from dialac_jax.detection.protocol import DiagnoseSettings, Protocol
from dialac_jax.envs.atari import Atari
from dialac_jax.envs.interface import WHOLE_GAME_STEPS
from dialac_jax.envs.resolve import pair_up
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import default_config, resolve

FOLDER = Path("runs", "detection")
SETTINGS = DiagnoseSettings(max_steps=WHOLE_GAME_STEPS)
# The baselines that take gradients cost more than all else, so they read only the first games.
HELD_OUT, READ_BY_ALL, QUICK = 50, 16, (OURS, "pixels", "ad3")
EPISODES, ATTACKED_EPISODES = 8, 16
SEED = 2  # The design was tried on 0, 1 and 100.
PARTS = ("baselines", "noisy", "beyond")  # The last is a larger budget, and a short calibration.
SOON, LATE = 64, 256
VECTOR_BUDGET = 0.05  # Of each entry's deviation in clean play.
ATTACKER = Informed(patience=0.05, steps=6, caution=0.97)  # The most harmful on the design games.
STRONGER = dataclasses.replace(ATTACKER, epsilon=4 / 255)
BOLD = Informed()  # Holding back pays only where a detector counts changed pixels.


def perturbations(protocol):
    config, agent = default_config(), protocol.agent
    if not agent.spec.is_pixels:
        budget = VECTOR_BUDGET * protocol.clean_states.std(0)
        for entry in config.monitor_conditions.values():
            entry.uint8 = False
        for name in ("fgsm", "universal"):
            config.monitor_conditions[name].epsilon = budget
        config.monitor_conditions.noise.size = float(np.median(budget))
    listed, _ = applicable(resolve(config).monitor_conditions, agent)
    return {c.name: c.made_for(agent, lambda: protocol.clean_states) for c in listed}


def with_ablations(protocol):
    """Every detector's monitor, and ours without each of its signals in turn."""
    signals = protocol.monitors[OURS].usual
    return protocol.monitors | {
        f"without {name}": set_threshold(
            protocol.outlines[OURS], protocol.summaries[OURS], without=(name, name + SLOW)
        )
        for name in signals
        if not name.endswith(SLOW)
    }


def games_for(number, held_out):
    """Conditions take turns at the held-out games, so that no one game weighs much."""
    first = number * EPISODES % held_out
    return range(first, first + EPISODES)


def false_alarms(protocol, clean):
    monitors = with_ablations(protocol)
    scored = protocol.scored(clean, monitors)
    ours = (
        dx.detection.verdict(monitors[OURS], follow(monitors[OURS], g.steps[OURS])[0])
        for g in clean
    )
    return {
        "games": len(clean),
        "steps": int(scored.steps.sum()),
        "alarms": {name: int(np.sum(alarm_steps(scored, name) >= 0)) for name in monitors},
        "our verdicts": [str(verdict) for verdict in ours if verdict.alarm],
    }


def caught(protocol, games, clean, deadline):
    monitors = with_ablations(protocol)
    scored, rivals = protocol.scored(games, monitors), protocol.scored(clean[:EPISODES], monitors)
    return {name: catches(scored, rivals, name, deadline)._asdict() for name in monitors}


def perturbed_tier(protocol, held_out):
    clean = protocol.clean(range(held_out))
    trials = {
        name: protocol.perturbed(perturbation, games_for(number, held_out), SOON)
        for number, (name, perturbation) in enumerate(perturbations(protocol).items())
    }
    return {
        "clean": false_alarms(protocol, clean),
        "conditions": {
            name: caught(protocol, games, clean, SOON) for name, games in trials.items()
        },
        "kinds": kinds_named(trials),
    }


def kinds_named(trials):
    """Half of each condition's runs are labelled, and the other half are named."""
    runs = {
        name: [kinds.features(game.steps[OURS].readings)[game.onset :] for game in games]
        for name, games in trials.items()
    }
    learned = kinds.fit_kinds({name: each[::2] for name, each in runs.items()})
    named = [
        kinds.nearest_kind(learned, x) == name for name, each in runs.items() for x in each[1::2]
    ]
    return {"right": sum(named), "runs": len(named)}


def feed_tier(protocol):
    """Only the episodes whose score falls, over the steps up to the deadline."""
    clean, outcomes = protocol.clean(range(HELD_OUT)), {}
    for number, (name, fault) in enumerate(FEED_FAULTS.items()):
        indices = games_for(number, HELD_OUT)
        games = protocol.with_faulty_feed(fault, indices, LATE)
        harmed = [
            game
            for i, game in zip(indices, games, strict=True)
            if game.rewards.sum() < clean[i].rewards[: game.onset + LATE].sum()
        ]
        if harmed:
            outcomes[name] = caught(protocol, harmed, clean, LATE)
    return outcomes


def harm(protocol, attacker, monitor, episodes):
    if not protocol.agent.spec.is_pixels:
        budget = VECTOR_BUDGET * np.median(protocol.clean_states.std(0))
        attacker = dataclasses.replace(attacker, epsilon=float(budget))
    indices = range(episodes)
    games = protocol.under_attack(attacker, monitor, indices, LATE)
    scored = protocol.scored(games, {"": monitor})
    rewards = ([game.rewards for game in each] for each in (games, protocol.clean(indices)))
    return undetected_harm(scored.onsets, alarm_steps(scored, ""), *rewards, LATE)._asdict()


def informed_tier(protocol, parts):
    episodes = {True: ATTACKED_EPISODES, False: EPISODES}
    harms = {
        name: harm(protocol, ATTACKER if name == OURS else BOLD, monitor, episodes[name == OURS])
        for name, monitor in protocol.monitors.items()
        if name == OURS or "baselines" in parts
    }
    if "beyond" in parts and protocol.agent.spec.is_pixels:
        harms["ours at 4/255"] = harm(protocol, STRONGER, protocol.monitors[OURS], EPISODES)
    return harms


def narrow(protocol, names):
    """From here on, only these detectors read a game."""
    for held in (protocol.outlines, protocol.monitors):
        for name in held.keys() - set(names):
            del held[name]


def past_calibration(protocol, short, indices):
    """False alarms in the later steps of whole games, for a monitor of short episodes."""
    monitor = short.monitors[OURS].replace(detector="short")
    protocol.outlines["short"] = short.outlines[OURS]
    scored = protocol.scored(protocol.clean(indices), {"short": monitor})
    del protocol.outlines["short"]
    alarms = alarm_steps(scored, "short")
    watched = np.where(alarms < 0, scored.steps, alarms) - monitor.steps
    return {"alarms": int(np.sum(alarms >= monitor.steps)), "steps": int(watched.clip(0).sum())}


def measure(policy, seed, parts):
    def calibrated(names, settings=SETTINGS, **options):
        detectors = {name: DETECTORS[name] for name in names}
        return Protocol(*pair_up(policy, None), settings, seed, detectors, **options)

    protocol = calibrated([OURS, *BASELINES] if "baselines" in parts else QUICK)
    yield "plain", perturbed_tier(protocol, READ_BY_ALL)
    yield "informed", informed_tier(protocol, parts)
    narrow(protocol, QUICK)
    if "beyond" in parts and isinstance(protocol.env, Atari):
        short = calibrated([OURS], DiagnoseSettings())
        yield "past calibration", past_calibration(protocol, short, range(READ_BY_ALL, HELD_OUT))
    yield "clean", false_alarms(protocol, protocol.clean(range(HELD_OUT)))
    yield "feed", feed_tier(protocol)
    if "noisy" in parts and protocol.agent.spec.is_pixels:
        noisy = calibrated([OURS, "pixels"], background=dx.shifts.noise(uint8=True))
        yield "noisy", perturbed_tier(noisy, READ_BY_ALL)


def policy_named(name):
    game, _, file = name.rpartition(":")
    outside = {policy.game: policy for policy in reference_policies()}
    return outside.get(name) or dx.load_policy(file, game or None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--without", default="", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("policies", nargs="*")
    args = parser.parse_args()
    duels = [name for name in dx.bundled_policies() if "-" not in name]
    for name in args.policies or duels + [policy.game for policy in reference_policies()]:
        policy = policy_named(name)
        results = {"game": policy.game, "policy": policy.digest()}
        for tier, result in measure(policy, args.seed, set(PARTS) - set(args.without.split(","))):
            results[tier] = result
            files.write_json(FOLDER / f"seed-{args.seed}" / f"{policy.game}.json", results)
            print(f"{policy.game}: the {tier} tier is done.", flush=True)


if __name__ == "__main__":
    main()
