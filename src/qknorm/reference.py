"""The executable specification: the op in plain NumPy and float64.

Arguments are those of the functions of the same names in `qknorm`, without `out`. Anything that
`numpy.asarray` takes is accepted, and results are float64.
"""

from math import prod
from typing import Any

import numpy as np

from ._spec import ndarrays
from ._spec.axes import swapped
from ._spec.call import Cache, Operands, arrays_and_numbers, cache_settings, rms_norm_settings
from ._spec.settings import GEMMA_NORM, Array, FullTable, Norm, Rope, RopeTable
from ._spec.validate import (
    FLOAT8_MAX,
    check_cache,
    check_operands,
    check_positions,
    check_qk_norm,
    check_slots,
)
from ._util.values import flag

__all__ = ["qk_norm", "qk_norm_into_cache", "rms_norm"]


def qk_norm(
    q: Array,
    k: Array | None,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    *,
    rope: Rope | RopeTable | None = None,
    positions: Array | None = None,
    query_scale: float = 1.0,
    norm: Norm | None = GEMMA_NORM,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    heads_first: bool = False,
) -> tuple[Array, Array]:
    """Normalise each head of `q` and `k`, rotate it, and scale the queries."""
    arrays = [_float64(x) for x in (q, k, q_weight, k_weight, q_bias, k_bias)]
    q, k, q_weight, k_weight, q_bias, k_bias = arrays
    positions = None if positions is None else np.asarray(positions)
    cos, sin = map(_float64, (rope.cos, rope.sin) if isinstance(rope, RopeTable) else (None, None))
    if flag("heads_first", heads_first):
        q, k, cos, sin = [swapped(x) if np.ndim(x) == q.ndim else x for x in (q, k, cos, sin)]
    operands = Operands(q, k, q_weight, k_weight, q_bias, k_bias, positions, cos, sin)
    settings = check_qk_norm(ndarrays, operands, rope, query_scale, norm)

    pairs = np.arange(settings.rotary_dim // 2)
    if isinstance(rope, Rope) and positions is not None:
        frequencies = rope.frequencies or 1 / rope.base ** (pairs / len(pairs))
        p = (
            np.moveaxis(positions[[*settings.axes]], 0, -1)
            if settings.axes
            else positions[..., None]
        )
        theta = p / rope.factor * np.asarray(frequencies)
        cos, sin = rope.magnitude * np.cos(theta), rope.magnitude * np.sin(theta)
    elif positions is not None:
        check_positions(positions, len(cos))
        cos, sin = cos[positions], sin[positions]
    if rope is not None and cos.ndim < q.ndim:
        cos, sin = cos[..., None, :], sin[..., None, :]  # the same for every head
    first, second = (
        (2 * pairs, 2 * pairs + 1) if settings.interleaved else (pairs, pairs + len(pairs))
    )

    def rotate(y: Array) -> Array:
        z = y.copy()
        if rope is not None:
            # A full-width table has an entry for each channel, and any other one for each pair.
            i, j = (first, second) if isinstance(rope, FullTable) else (pairs, pairs)
            z[..., first] = y[..., first] * cos[..., i] - y[..., second] * sin[..., i]
            z[..., second] = y[..., second] * cos[..., j] + y[..., first] * sin[..., j]
        return z

    def stage(x: Array, weight: Array | None, bias: Array | None) -> Array:
        if norm is None:
            return rotate(x)
        if norm.after_rope:
            return _normalise(rotate(x), weight, bias, norm)
        return rotate(_normalise(x, weight, bias, norm))

    q = stage(q, q_weight, q_bias) * query_scale
    k = None if k is None else stage(k, k_weight, k_bias)
    return (swapped(q), swapped(k)) if heads_first else (q, k)


def qk_norm_into_cache(
    q: Array,
    k: Array,
    v: Array,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    *,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    v_norm: Norm | None = None,
    heads_first: bool = False,
    **settings: Any,
) -> Array:
    """Return the queries, and round each key and value into its slot of a NumPy cache."""
    queries, keys = qk_norm(q, k, q_weight, k_weight, heads_first=heads_first, **settings)
    arrays = [np.asarray(x) for x in (q, k, v, keys)]
    q, k, v, keys = map(swapped, arrays) if heads_first else arrays
    scales, numbers = arrays_and_numbers(k_scale, v_scale)
    cache_settings(numbers[0], numbers[1], v_norm)
    check_cache(ndarrays, Operands(q, k), Cache(v, slots, k_cache, v_cache, *scales), numbers)
    check_slots(slots, prod(k_cache.shape[:-2]))

    values, slots = qk_norm(v, None, norm=v_norm)[0], slots.reshape(q.shape[:-2])
    for cache, x, scale in ((k_cache, keys, k_scale), (v_cache, values, v_scale)):
        if largest := FLOAT8_MAX.get(cache.dtype.name):
            divisor = np.float32(1 if scale is None else scale).reshape(-1, 1)
            x = np.clip(x.astype(np.float32) / divisor, -largest, largest)
        cache[np.unravel_index(slots[slots >= 0], cache.shape[:-2])] = x[slots >= 0]
    return queries


def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = 1e-6, weight_offset: float = 1.0
) -> Array:
    """RMS-normalise the last axis of `x`."""
    operands = Operands(_float64(x), q_weight=_float64(weight))
    check_operands(ndarrays, rms_norm_settings(eps, weight_offset), operands)
    return _normalise(*operands.of_side("q"), Norm(eps=eps, weight_offset=weight_offset))


def _normalise(x: Array, weight: Array | None, bias: Array | None, norm: Norm) -> Array:
    if x.size == 0:
        return x.copy()
    axes = (-1,) if norm.extent == "head" else (-2, -1)
    # Working in units of a power of two changes no digit, and keeps the squares in range.
    unit = np.ldexp(0.5, np.frexp(np.abs(x).max(axes, keepdims=True))[1])
    x = x / unit
    if norm.kind == "layer":
        x = x - x.mean(axes, keepdims=True)
    # y = x / sqrt(mean(x²) + eps)
    y = x / np.hypot(np.sqrt(np.mean(x**2, axes, keepdims=True)), np.sqrt(norm.eps) / unit)
    per_channel = (-1, x.shape[-1]) if x.ndim > 1 else (-1,)
    if weight is not None:
        y = y * (norm.weight_offset + weight.reshape(per_channel))
    return y if bias is None else y + bias.reshape(per_channel)


def _float64(x: Array | None) -> Array:
    return None if x is None else np.asarray(x).astype(np.float64, casting="same_kind")
