"""Every batch size, from the device and its memory.

DIALAC_BATCH_SIZES=accelerator gives a CPU an accelerator's, to rehearse or to count device calls.
"""

import os
from typing import NamedTuple

import jax

from dialac_jax.devices import on_cpu
from dialac_jax.errors import check_choice
from dialac_jax.host import usable_cores

_VARIABLE = "DIALAC_BATCH_SIZES"
# A bound on what one state takes in an iterative attack on the Nature network.
_BYTES_A_STATE = 8 << 20
_MOST_STATES = 1024
_STATES_A_HEAVY_ROW = 32
_MOST_WORKERS = 4  # Each has its own memory, and their Python runs one at a time.


class BatchSizes(NamedTuple):
    """How many go into one call.

    Attributes:
        states: for a function of one state.
        heavy: rows that each hold several states, or a gradient or a bound for each action.
        attacked: states under an attack, each of which carries several images.
        fewest_attacked: a search halves its batch as states finish, down to this. Each halving
            compiles anew.
        episodes: played at once in an environment that is stepped from Python.
        acting: of those episodes' states. The last ones play on with the rest as padding.
        device_episodes: played at once in an environment that is a JAX function.
        replayed: samples in one piece of a training update, or None for the whole batch.
        default_episodes: of each condition in the default experiment, so that they fill a batch.
        joins_conditions: whether a step of several conditions is one call, in which one that has
            ended still costs as much.
        workers: threads that each play or attack one condition, in batches of its own.
    """

    states: int
    heavy: int
    attacked: int
    fewest_attacked: int
    episodes: int
    acting: int
    device_episodes: int
    replayed: int | None
    default_episodes: int
    joins_conditions: bool
    workers: int = 1


# Each keeps its activations in a core's cache. Attacks offline and in play share a size, and so
# their compiled code.
_CPU = BatchSizes(
    states=32,
    heavy=4,
    attacked=8,
    fewest_attacked=4,
    episodes=32,
    acting=8,
    device_episodes=256,
    replayed=32,
    default_episodes=8,
    joins_conditions=False,
)


def batch_sizes() -> BatchSizes:
    kind = os.environ.get(_VARIABLE) or ("cpu" if on_cpu() else "accelerator")
    check_choice(_VARIABLE, kind, ("cpu", "accelerator"))
    if kind == "cpu":
        # Several devices that wait for each other could deadlock between two threads.
        cores = len(usable_cores()) if jax.local_device_count() == 1 else 1
        return _CPU._replace(workers=min(cores, _MOST_WORKERS))
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return for_accelerator(memory, jax.local_device_count())


def for_accelerator(memory: int | None, devices: int) -> BatchSizes:
    """`memory` is each device's, in bytes, where it is known."""
    fitting = max(memory // _BYTES_A_STATE, 1) if memory else _MOST_STATES
    states = min(_MOST_STATES, 1 << fitting.bit_length() - 1) * devices
    return BatchSizes(
        states=states,
        heavy=max(states // _STATES_A_HEAVY_ROW, 1),
        attacked=states,
        fewest_attacked=min(128, states),
        episodes=256,
        acting=min(256, states),
        device_episodes=4096,
        replayed=None,
        default_episodes=24,
        joins_conditions=True,
    )
