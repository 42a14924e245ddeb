"""Names of games as people type them, and names of folders."""

import hashlib
import json
import re


def game_key(name: str) -> str:
    """One key for `TimePilot`, `time_pilot`, `ALE/TimePilot-v5` and `TimePilotNoFrameskip-v4`."""
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$", "", name.strip().lower())
    return re.sub(r"[^a-z0-9]", "", bare)


def folder_name(text: str) -> str:
    """Safe on any file system, and still its own."""
    readable = text.replace(", ", "-")
    safe = re.sub(r"[^A-Za-z0-9_.=-]", "_", readable)[:120]
    suffix = hashlib.sha256(json.dumps(text).encode()).hexdigest()[:6]
    return safe if safe == readable else f"{safe}-{suffix}"
