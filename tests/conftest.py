import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

# Its first import closes all log handlers. Under `capsys`, absl's would close pytest's own stream.
import submitit  # noqa: F401

# Tests and the commands that they start share one compilation cache, apart from the user's own.
os.environ["JAX_COMPILATION_CACHE_DIR"] = cache = str(
    Path(__file__).parent.parent / ".pytest_cache" / "jax"
)
jax.config.update("jax_compilation_cache_dir", cache)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
# Most of the tests' time goes into compiling what then runs for a moment.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=1"
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

MEMORY_MAPS, MOST_MAPS = Path("/proc/self/maps"), 35_000


@pytest.fixture(autouse=True)
def room_to_compile():
    """Each kernel takes memory maps, and XLA aborts when a process has used Linux's 65,530."""
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.collect()
