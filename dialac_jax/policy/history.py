"""Reads a policy's history: an entry for its import, and one for each training."""

from dialac_jax.files import Json


def trained_steps(history: list[Json]) -> int:
    return sum(entry["train"]["steps"] for entry in history if entry["event"] == "training")


def last_training(history: list[Json]) -> Json | None:
    """The settings of the latest training, where it was ours."""
    return next((e["train"] for e in reversed(history) if e["event"] == "training"), None)


def is_robust(history: list[Json]) -> bool:
    """Whether its latest training had SA-DDQN's regulariser."""
    return bool((last_training(history) or {}).get("robust_weight"))


def recorded_discount(history: list[Json]) -> Json:
    """As a training setting, where an imported file held it."""
    discount = history[0].get("discount") if history else None
    return {} if discount is None else {"discount": discount}


def is_imported(history: list[Json]) -> bool:
    return bool(history) and history[-1]["event"] == "import"


def training_curve(history: list[Json]) -> list[Json]:
    """The validations of every training, with steps counted from the start of the first."""
    return [point for entry in history for point in entry.get("curve", [])]


def provenance(history: list[Json]) -> list[str]:
    lines = []
    for entry in history:
        if entry["event"] == "import":
            lines += [f"Imported from {entry['file']} ({entry['library']}).", *entry["notes"]]
            lines += [
                f"Given on import: {name} = {value}." for name, value in entry["options"].items()
            ]
        else:
            train = entry["train"]
            replay = "prioritized" if train["priority_exponent"] else "uniform"
            lines.append(
                f"Trained for {train['steps']:,} steps with {replay} replay, seed {entry['seed']}."
            )
            if train.get("robust_weight"):
                lines[-1] += (
                    f" SA-DDQN's regulariser had κ = {train['robust_weight']:g}, "
                    f"ε = {train['robust_epsilon']:.3g} and the solver {train['robust_solver']}, "
                    f"with a* from the {train['robust_labels']} network."
                )
    return lines
