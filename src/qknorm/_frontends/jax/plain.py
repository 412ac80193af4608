"""The op as plain `jax.numpy`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._kernels import plain
from ..._spec.call import Operands, Results, Settings
from ..._spec.settings import Array


def _cos_sin(settings: Settings, positions: Array, dtype: Any) -> tuple[Array, Array]:
    channels = np.arange(0, settings.rotary_dim, 2)
    unscaled = settings.frequencies or 1 / settings.base ** (channels / settings.rotary_dim)
    frequencies = np.asarray(unscaled) / settings.factor
    axes = np.array(settings.axes or ())
    p = jnp.moveaxis(positions[axes], 0, -1) if settings.axes else positions[..., None]
    # Traced positions cannot be refused, so one out of range gives NaN.
    narrow = p.astype(jnp.int32)
    valid = (narrow.astype(p.dtype) == p) & ((narrow < 0) == (p < 0)) & (narrow != -(2**31))
    if dtype == jnp.float64:
        theta, sign = p * frequencies, jnp.ones(())
    else:
        theta, sign = _reduced_angle(frequencies, narrow)
    sign = jnp.where(valid, sign, jnp.nan).astype(dtype)
    return sign * jnp.cos(theta), sign * jnp.sin(theta)


def _reduced_angle(frequencies: Array, p: Array) -> tuple[Array, Array]:
    """`p * frequencies` less whole half circles, and the sign that those give, without float64.

    As in the C++ kernel, angles are counted in 2^-32 of a circle, so whole ones overflow away.
    """
    units = frequencies / (2 * np.pi) % 1 * 2.0**32
    whole = np.rint(units)
    coarse, rest = whole.astype(np.int64).astype(np.int32), (units - whole).astype(np.float32)
    phase = coarse * p + (rest * p.astype(jnp.float32)).astype(jnp.int32)
    theta = (phase << 1).astype(jnp.float32) * (np.pi / 2**32)
    return theta, jnp.where(phase + 2**30 < 0, -1, 1)


_LIBRARY = plain.Library(jnp, jnp.astype, jax.lax.stop_gradient, _cos_sin)


def forward(settings: Settings, operands: Operands) -> Results:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return plain.forward(_LIBRARY, settings, operands)
