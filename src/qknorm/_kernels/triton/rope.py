"""A tile's angles, from positions or from a table, and the rotation."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tiles
from .angles import cos_sin
from .frequencies import Listed, Powers
from .tiles import Rows, Tile, View, load_each, token_rows, widened


class Rope(NamedTuple):
    positions: View
    cos: View
    sin: View
    frequencies: Powers | Listed | None
    table_length: tl.tensor


class Angles(NamedTuple):
    """One for each channel."""

    cos: tl.tensor
    sin: tl.tensor  # negated for the first channel of a pair
    rotates: tl.tensor


@triton.jit
def rotate(x: tl.tensor, angles: Angles, transposed: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """x * cos + partners(x) * sin"""
    if c.rotary_dim > 0:
        turned = _partners(x * angles.sin, c) if transposed else _partners(x, c) * angles.sin
        if c.rotary_dim < c.dim:  # a sine of zero would spread an infinity to its partner
            turned = tl.where(angles.rotates, turned, 0)
        x = tl.fma(x, angles.cos, turned)
    return x


@triton.jit
def weighted(angles: Angles, w: tl.tensor, c: tl.constexpr) -> Angles:
    """Those that rotate x as `angles` rotate `x * w`."""
    return Angles(angles.cos * w, angles.sin * _partners(w, c), angles.rotates)


@triton.jit
def _partners(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    a, b = tl.split(x)
    return tl.join(_neighbours(a), _neighbours(b)) if c.interleaved else tl.join(b, a)


@triton.jit
def _neighbours(x: tl.tensor) -> tl.tensor:
    even, odd = tiles.even_and_odd(x)
    return tl.interleave(odd, even)


@triton.jit
def angles_of(rope: Rope, tile: Tile, c: tl.constexpr) -> Angles:
    a, b = tiles.channels(tile, c)
    channel = tl.join(a, b)
    if c.rotary_dim == 0:
        cos, sin = channel, channel
    elif c.full_table:
        cos, sin = _read(rope.cos, rope, None, tile, c), _read(rope.sin, rope, None, tile, c)
    elif c.interleaved:
        pair = tile.first_pair + tl.arange(0, c.tile_pairs // 2)[None, None, :]
        cos_a, sin_a = _of_pairs(rope, pair, tile, c)
        cos_b, sin_b = _of_pairs(rope, pair + c.tile_pairs // 2, tile, c)
        cos = tl.join(tl.interleave(cos_a, cos_a), tl.interleave(cos_b, cos_b))
        sin = tl.join(tl.interleave(sin_a, sin_a), tl.interleave(sin_b, sin_b))
    else:
        pair = tile.first_pair + tl.arange(0, c.tile_pairs)[None, None, :]
        cos, sin = _of_pairs(rope, pair, tile, c)
        cos, sin = tl.join(cos, cos), tl.join(sin, sin)
    if c.rotary_dim > 0 and c.rotary_dim < c.dim:
        cos = tl.where(channel < c.rotary_dim, cos, 1)
    is_first = channel % 2 == 0 if c.interleaved else tl.arange(0, 2) == 0
    return Angles(cos, sin * tl.where(is_first, -1.0, 1.0), channel < c.rotary_dim)


@triton.jit
def _of_pairs(rope: Rope, pair: tl.tensor, tile: Tile, c: tl.constexpr) -> tl.tuple:
    if rope.cos.data is not None:
        cos, sin = _read(rope.cos, rope, pair, tile, c), _read(rope.sin, rope, pair, tile, c)
    else:
        rows = token_rows(rope.positions, tile)
        position = load_each(rows, 0)
        for axis in tl.static_range(1, tl.constexpr(c.positions)):
            word = tl.zeros_like(pair)
            for i in tl.static_range(tl.constexpr((c.rotary_dim + 31) // 32)):
                word = tl.where(pair >> 4 == i, _word(c.axes, c.rotary_dim // 2, axis, i), word)
            own = load_each(rows, axis * rope.positions.strides.head)
            position = tl.where((word >> (pair & 15) & 1) != 0, own, position)
        cos, sin = cos_sin(rope.frequencies, position, pair, c)
    return cos, sin


@triton.constexpr_function
def _word(axes: int, pairs: int, axis: int, i: int) -> int:
    """The `i`-th 16 pairs' bits, which are set for those that take this axis."""
    return axes >> axis * pairs + 16 * i & 0xFFFF


@triton.jit
def _read(table: View, rope: Rope, pair: tl.tensor, tile: Tile, c: tl.constexpr) -> tl.tensor:
    """The entries of these pairs, or of all channels if `pair` is None."""
    if rope.positions.data is not None:
        position = load_each(token_rows(rope.positions, tile), 0).to(tl.int64)
        start, offsets = table.data, position * table.strides.token
        live = (position >= 0) & (position < rope.table_length)
    else:
        start, offsets, live = token_rows(table, tile)
        if c.table_per_head:
            offsets, live = offsets + tile.head * table.strides.head, tile.live
    if pair is None:
        found = widened(tiles.load(Rows(start, offsets, live), c.rotary_dim, tile, c), c)
        live = live[:, :, :, None]
    else:
        rows = Rows(start, offsets, live & tiles.is_below(2 * pair, c.rotary_dim, c))
        found = widened(load_each(rows, pair * c.table_step), c)
    # The host cannot refuse a position without waiting.
    return found if rope.positions.data is None else tl.where(live, found, float("nan"))
