"""All that the maths needs of one tile, and the rotation. Names are those of csrc/kernel/head.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from .angles import cos_sin
from .frequencies import Frequencies, ListedFrequencies
from .tiles import (
    Pair,
    Rows,
    Tile,
    View,
    head_rows,
    live_heads,
    live_slots,
    load,
    parameter_rows,
    real_type,
    slots,
    spread,
    token_rows,
)


# Triton 3.6 lets no function return a tuple that holds None, so none returns one of these three.
class Rotation(NamedTuple):
    positions: View
    frequencies: Frequencies | ListedFrequencies | None
    magnitude: tl.tensor
    cos: View
    sin: View
    table_length: tl.tensor


class Paging(NamedTuple):
    v: View
    slots: View
    v_out: View
    block_size: tl.tensor
    size: tl.tensor


class Side(NamedTuple):
    """The queries or the keys."""

    x: View
    dy: View  # without data in the forward pass
    out: View
    weight: tl.tensor | None
    bias: tl.tensor | None
    rotation: Rotation
    floor: tl.tensor
    weight_offset: tl.tensor
    scale: tl.tensor
    paging: Paging | None  # for keys whose `out` is a cache


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    rotates: tl.tensor


class Inputs(NamedTuple):
    x: Pair
    w: Pair  # the multiplier, times the query scale
    g: Pair  # the gradient of y; unused in the forward pass
    angles: Angles  # unused without RoPE
    live: Pair  # false in the padding, where x and g are zero


@triton.jit
def rope(x: Pair, angles: Angles, transposed: tl.constexpr, form: tl.constexpr) -> Pair:
    if form.pairs > 0:
        sign: tl.constexpr = -1.0 if transposed else 1.0  # a product, since `-x` would be `0 - x`
        a = tl.fma(x.a, angles.cos, x.b * (angles.sin * -sign))
        b = tl.fma(x.b, angles.cos, x.a * (angles.sin * sign))
        if form.dim != 2 * form.pairs:  # an angle of zero would spread an infinity to its partner
            a, b = tl.where(angles.rotates, a, x.a), tl.where(angles.rotates, b, x.b)
        x = Pair(a, b)
    return x


@triton.jit
def _positions(rotation: Rotation, tile: Tile) -> tl.tensor:
    rows = token_rows(rotation.positions, tile, 0)
    return tl.load(rows.start, rows.live, 0)


@triton.jit
def _look_up(table: View, rotation: Rotation, tile: Tile, form: tl.constexpr) -> tl.tensor:
    if rotation.positions.data is not None:
        position = _positions(rotation, tile).to(tl.int64)
        inside = (position >= 0) & (position < rotation.table_length)
        rows = Rows(table.data + position * table.strides.token, inside)
    elif form.table_per_head:
        rows = head_rows(table, tile, form)
    else:
        rows = token_rows(table, tile, 0)
    slot = slots(tile, form)
    live = rows.live & ((slot < form.pairs) | (form.pairs == form.tile_slots * form.slot_blocks))
    found = tl.load(spread(rows, tile) + slot * form.table_step, live, 0).to(real_type(form.double))
    if rotation.positions.data is not None:  # the host cannot refuse a position without waiting
        found = tl.where(rows.live, found, float("nan"))
    return found


@triton.jit
def _angles(rotation: Rotation, tile: Tile, form: tl.constexpr) -> Angles:
    slot = slots(tile, form)
    if form.pairs == 0:
        cos, sin = slot, slot
    elif rotation.cos.data is not None:
        cos = _look_up(rotation.cos, rotation, tile, form)
        sin = _look_up(rotation.sin, rotation, tile, form)
    else:
        cos, sin = cos_sin(rotation.frequencies, _positions(rotation, tile), slot, form)
        if form.magnified:
            cos, sin = cos * rotation.magnitude, sin * rotation.magnitude
    return Angles(cos, sin, slot < form.pairs)


@triton.jit
def read(side: Side, tile: Tile, form: tl.constexpr) -> Inputs:
    x = load(head_rows(side.x, tile, form), tile, form)
    g, w = x, Pair(side.scale, side.scale)
    if side.dy.data is not None:
        g = load(head_rows(side.dy, tile, form), tile, form)
    angles = _angles(side.rotation, tile, form)  # while those loads are under way
    if side.dy.data is not None and not form.after_rope:
        g = rope(g, angles, True, form)
    if side.weight is not None:
        w = load(parameter_rows(side.weight, tile, form.weight_per_head, form), tile, form)
        w = Pair((side.weight_offset + w.a) * side.scale, (side.weight_offset + w.b) * side.scale)
    head, slot = live_heads(tile, form), live_slots(tile, form)
    return Inputs(x, w, g, angles, Pair(head & slot.a, head & slot.b))
