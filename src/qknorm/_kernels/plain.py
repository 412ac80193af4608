"""The op in ordinary array operations, for any device and any derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._spec.call import LAYER_NORM, NO_NORM, Operands, Results, Settings
from .._spec.settings import Array


class Library(NamedTuple):
    """An array library: its NumPy-like namespace, and what that lacks."""

    xp: Any
    cast: Callable[[Array, Any], Array]
    detach: Callable[[Array], Array]
    cos_sin: Callable[[Settings, Array, Any], tuple[Array, Array]]  # of positions, in a dtype


def forward(library: Library, settings: Settings, operands: Operands) -> Results:
    q, k, *_, positions, cos, sin = operands
    xp, cast = library.xp, library.cast
    real = xp.float64 if q.dtype == xp.float64 else xp.float32
    if positions is not None and cos is not None:
        cos, sin = _look_up(library, cos, positions), _look_up(library, sin, positions)
    elif positions is not None:
        cos, sin = library.cos_sin(settings, positions, real)
        if settings.magnitude != 1:
            cos, sin = cos * settings.magnitude, sin * settings.magnitude
    if cos is not None:
        cos, sin = cast(cos, real), cast(sin, real)
        if cos.ndim < q.ndim:
            cos, sin = cos[..., None, :], sin[..., None, :]

    def stage(x: Array, weight: Array, bias: Array, scale: float) -> Array:
        y = cast(x, real)
        if settings.after_rope:
            y = _rotate(xp, settings, y, cos, sin)
        if settings.kind != NO_NORM and 0 not in tuple(y.shape[-2:]):
            y = _normalise(library, settings, y)
        if weight is not None:
            y = y * (settings.weight_offset + _per_channel(cast(weight, real), x))
        if bias is not None:
            y = y + _per_channel(cast(bias, real), x)
        if not settings.after_rope:
            y = _rotate(xp, settings, y, cos, sin)
        return cast(y * scale, x.dtype)

    q_out = stage(*operands.of_side("q"), settings.query_scale)
    return Results(q_out, None if k is None else stage(*operands.of_side("k"), 1.0))


def _look_up(library: Library, table: Array, positions: Array) -> Array:
    """Positions on a device or in a trace cannot be refused, so one outside the table gives NaN."""
    xp, rows = library.xp, library.cast(positions, int)
    inside = (rows >= 0) & (rows < table.shape[0])
    return xp.where(inside[..., None], table[xp.where(inside, rows, 0)], xp.nan)


def _per_channel(parameter: Array, x: Array) -> Array:
    flattened = parameter.ndim == 1 and parameter.shape[0] != x.shape[-1]
    return parameter.reshape(x.shape[-2:]) if flattened else parameter


def _normalise(library: Library, settings: Settings, x: Array) -> Array:
    xp = library.xp
    axes = (-2, -1) if settings.whole_projection else (-1,)
    limit = 2.0**1000 if x.dtype == xp.float64 else 2.0**100
    floor = settings.eps**0.5
    if settings.kind == LAYER_NORM:
        # Measured from its first value, a constant head is exact zeros, and a large mean costs no
        # digits. Halves keep the difference in range.
        first = x[..., :1, :1] if settings.whole_projection else x[..., :1]
        x, floor = x * 0.5 - library.detach(first) * 0.5, floor * 0.5
    # Dividing by the peak keeps the squares in range. The result does not depend on it.
    peak = xp.amax(xp.abs(library.detach(x)), axis=axes, keepdims=True)
    unit = xp.clip(peak + floor, 1 / limit, limit)
    x, floor = x / unit, floor / unit
    if settings.kind == LAYER_NORM:
        x = x - xp.mean(x, axis=axes, keepdims=True)
    return x * (xp.mean(x * x, axis=axes, keepdims=True) + floor * floor) ** -0.5


def _rotate(xp: Any, settings: Settings, x: Array, cos: Array, sin: Array) -> Array:
    n = settings.rotary_dim
    if n == 0:
        return x
    first, second = slice(n // 2), slice(n // 2, n)
    if settings.interleaved:
        first, second = slice(0, n, 2), slice(1, n, 2)
    # A full-width table has an entry for each channel, and any other one for each pair.
    i, j = (first, second) if cos.shape[-1] == n else (slice(None), slice(None))
    a, b = x[..., first], x[..., second]
    parts = [a * cos[..., i] - b * sin[..., i], b * cos[..., j] + a * sin[..., j]]
    if settings.interleaved:
        parts = [xp.stack(parts, axis=-1).reshape((*x.shape[:-1], n))]
    return xp.concatenate([*parts, x[..., n:]] if n < x.shape[-1] else parts, axis=-1)
