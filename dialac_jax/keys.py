"""Random keys of one kind. With JAX's other kinds, a state's draw depends on its whole batch."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_KIND = "threefry2x32"


def key_from_seed(seed: ArrayLike) -> Array:
    return jax.random.key(seed, impl=_KIND)


def key_from_words(words: ArrayLike) -> Array:
    """A key for each pair of uint32 along the last axis."""
    return jax.random.wrap_key_data(jnp.asarray(words), impl=_KIND)


def threefry(key: Array) -> Array:
    """One key of any kind, typed or raw, as one of ours."""
    words = jax.random.key_data(key)
    return key_from_words(words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32))
