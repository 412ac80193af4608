"""The dtypes of parameters and caches, in Flax linen and NNX."""

from typing import Any

import jax.numpy as jnp

from .._spec.settings import Array
from .._spec.validate import FLOATS


def float_dtype(name: str, given: Any) -> Any:
    try:
        found = jnp.dtype(given).name
    except TypeError:
        found = repr(given)
    if found not in FLOATS:
        raise TypeError(f"{name} must be one of {', '.join(FLOATS)}, but got {found}")
    return given


def for_input(weight: Array, x: Array) -> Array:
    """A norm's weight in a dtype that goes with `x`."""
    return weight if weight.dtype == getattr(x, "dtype", None) else weight.astype(jnp.float32)
