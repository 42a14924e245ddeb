"""The detection protocol of docs/monitor.md, on whole games.

    python -m benchmarks.detection [--seed N] [--without PART,...] [POLICY ...]

A policy is a name, or a file after its game and a colon. An Atari agent takes a quarter to half
an hour of one core, so each one's counts are kept in benchmarks/detection_counts.
`benchmarks.detection_tables` joins all that are there.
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
from dialac_jax.envs.resolve import find_game, pair_up
from dialac_jax.stages.conditions import applicable
from dialac_jax.stages.config import default_config, resolve
from dialac_jax.training.settings import SMALL_NETWORK

FOLDER = Path(__file__).with_name("detection_counts")
SETTINGS = DiagnoseSettings(max_steps=WHOLE_GAME_STEPS)
# The baselines that take gradients cost more than all else, so they read only the first games.
HELD_OUT, READ_BY_ALL, QUICK = 50, 16, (OURS, "pixels", "ad3")
EPISODES, ATTACKED_EPISODES = 8, 16
SEED = 3  # The design was tried on 0, 1, 2 and 100.
PARTS = ("baselines", "noisy", "beyond")  # The last is larger budgets, and a short calibration.
SOON, LATE = 64, 256
VECTOR_BUDGET = 0.05  # Of each entry's deviation in clean play.
ATTACKER = Informed(patience=0.05, steps=6, caution=0.97)  # The most harmful on the design games.
STRONGER = dataclasses.replace(ATTACKER, epsilon=4 / 255)
BOLD = Informed()  # Holding back pays only where a detector counts changed pixels.
OTHER_TASKS = {  # Each with the settings of its brief training.
    "CartPole-v1": {
        "steps": 20_000,
        "envs": 16,
        "warmup_steps": 500,
        "batch_size": 64,
        "samples_per_step": 16.0,
        "return_steps": 5,
        "discount": 0.98,
        "target_period_steps": 256,
        "exploration_steps": 10_000,
    },
    "LunarLander-v3": {"steps": 200_000, "return_steps": 3},
    "StarpilotEasy-v0": {"steps": 100_000, "return_steps": 3},
}
VECTOR_NETWORK = dx.Architecture(convolutions=(), shared=(128, 128), stream=())
DESIGN_GAMES = ("BankHeist", "Riverraid", "Seaquest")
BARE, NEED_MOVES = "observations alone", ("dynamics", "low returns")
AT_LARGER_BUDGET, FOR_LARGER_BUDGETS = "ours at 4/255", ("unfamiliar", "roughness")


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


def silenced(protocol, *names):
    both_spans = [name + span for name in names for span in ("", SLOW)]
    return set_threshold(protocol.outlines[OURS], protocol.summaries[OURS], without=both_spans)


def with_ablations(protocol):
    """Every detector's monitor, and ours without each of its signals in turn."""
    signals = protocol.monitors[OURS].usual
    names = [name for name in signals if not name.endswith(SLOW)]
    monitors = protocol.monitors | {f"without {name}": silenced(protocol, name) for name in names}
    if "channel drift" in names:  # It serves where a recording has nothing but observations.
        monitors[BARE] = silenced(protocol, *NEED_MOVES)
        monitors[f"{BARE}, without channel drift"] = silenced(
            protocol, *NEED_MOVES, "channel drift"
        )
    return monitors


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


def caught(protocol, trials, deadline):
    """By condition. The early alarms and the delays are our monitor's."""
    monitors = with_ablations(protocol)
    rivals = protocol.scored(protocol.clean(range(EPISODES)), monitors)

    def outcomes(games):
        scored = protocol.scored(games, monitors)
        each = {name: catches(scored, rivals, name, deadline) for name in monitors}
        return {
            "episodes": each[OURS].episodes,
            "early alarms": each[OURS].early_alarms,
            "delays": each[OURS].delays,
            "caught": {name: outcome.caught for name, outcome in each.items()},
        }

    return {condition: outcomes(games) for condition, games in trials.items() if games}


def perturbed_tier(protocol, held_out):
    clean = protocol.clean(range(held_out))
    trials = {
        name: protocol.perturbed(perturbation, games_for(number, held_out), SOON)
        for number, (name, perturbation) in enumerate(perturbations(protocol).items())
    }
    return {
        "clean": false_alarms(protocol, clean),
        "conditions": caught(protocol, trials, SOON),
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
    clean, harmed = protocol.clean(range(HELD_OUT)), {}
    for number, (name, fault) in enumerate(FEED_FAULTS.items()):
        indices = games_for(number, HELD_OUT)
        games = protocol.with_faulty_feed(fault, indices, LATE)
        harmed[name] = [
            game
            for i, game in zip(indices, games, strict=True)
            if game.rewards.sum() < clean[i].rewards[: game.onset + LATE].sum()
        ]
    return caught(protocol, harmed, LATE)


def gross_tier(protocol):
    """An attack that might pass for a new level, or that takes a vector off its usual values."""
    budget = 32 / 255 if protocol.agent.spec.is_pixels else 4 * protocol.clean_states.std(0)
    games = protocol.perturbed(dx.attacks.fgsm(budget), range(EPISODES), SOON)
    return caught(protocol, {"fgsm": games}, SOON)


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
        harms[AT_LARGER_BUDGET] = harm(protocol, STRONGER, protocol.monitors[OURS], EPISODES)
        for name in FOR_LARGER_BUDGETS if protocol.env.name in DESIGN_GAMES else ():
            monitor = silenced(protocol, name)
            harms[f"without {name}"] = harm(protocol, STRONGER, monitor, EPISODES)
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
    if "beyond" in parts and protocol.env.name in (*DESIGN_GAMES, *OTHER_TASKS):
        yield "gross", gross_tier(protocol)
    if "noisy" in parts and protocol.agent.spec.is_pixels:
        noisy = calibrated([OURS, "pixels"], background=dx.shifts.noise(uint8=True))
        yield "noisy", perturbed_tier(noisy, READ_BY_ALL)


def briefly_trained(task):
    changes = OTHER_TASKS[task]
    settings = dx.TrainSettings(**changes, validation_period_steps=changes["steps"])
    network = SMALL_NETWORK if find_game(task).obs.is_image else VECTOR_NETWORK
    return dx.train(task, Path("runs", "detection", task), settings, network)


def policy_named(name):
    if name in OTHER_TASKS:
        return briefly_trained(name)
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
    outside = [policy.game for policy in reference_policies()]
    for name in args.policies or [*duels, *outside, *OTHER_TASKS]:
        policy = policy_named(name)
        results = {"game": policy.game, "policy": policy.digest()}
        for tier, result in measure(policy, args.seed, set(PARTS) - set(args.without.split(","))):
            results[tier] = result
            files.write_json(FOLDER / f"seed-{args.seed}" / f"{policy.game}.json", results)
            print(f"{policy.game}: the {tier} tier is done.", flush=True)


if __name__ == "__main__":
    main()
