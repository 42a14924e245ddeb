"""What differs among devices: their precision, and how a batch is spread over several."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "states"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def full_precision[F: Callable[..., Any]](function: F) -> F:
    """Keeps a measurement in true float32. A GPU would use TF32 and a TPU bfloat16."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


def whole_shares(size: int) -> int:
    """The least batch size from `size` up that gives each device as many rows."""
    return size + -size % jax.local_device_count()


def spread[T](batch: T) -> T:
    """Inside `jit`: splits each array's rows, and so the work on them, among the devices."""
    sharding = _sharding(_AXIS)
    return jax.lax.with_sharding_constraint(batch, sharding) if sharding else batch


def replicated[T](tree: T) -> T:
    """A copy on each device. Arrays that have one already are not copied again."""
    sharding = _sharding()
    return jax.device_put(tree, sharding) if sharding else tree


def gathered[T](tree: T) -> T:
    """Inside `jit`: undoes `spread`. Left alone, XLA may pick a layout that JAX cannot name."""
    sharding = _sharding()
    return jax.lax.with_sharding_constraint(tree, sharding) if sharding else tree


@functools.cache
def _sharding(*axes: str) -> NamedSharding | None:
    devices = np.array(jax.local_devices())
    return NamedSharding(Mesh(devices, _AXIS), PartitionSpec(*axes)) if len(devices) > 1 else None
