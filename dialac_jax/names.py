"""Names of games as people type them."""

import re


def game_key(name: str) -> str:
    """One key for `TimePilot`, `time_pilot`, `ALE/TimePilot-v5` and `TimePilotNoFrameskip-v4`."""
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$", "", name.strip().lower())
    return re.sub(r"[^a-z0-9]", "", bare)
