"""All that the maths needs of one tile, and the rotation. Names are those of csrc/kernel/head.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from .angles import cos_sin
from .frequencies import Frequencies
from .tiles import (
    Pair,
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


# Triton 3.6 lets no function return a tuple that holds None, so none returns one of these two.
class Rotation(NamedTuple):
    positions: View
    frequencies: Frequencies | None
    cos: View
    sin: View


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
def _look_up(table: View, tile: Tile, form: tl.constexpr) -> tl.tensor:
    rows, slot = token_rows(table, tile, 0), slots(tile, form)
    live = rows.live & ((slot < form.pairs) | (form.pairs == form.tile_slots * form.slot_blocks))
    return tl.load(spread(rows, tile) + slot * form.table_step, live, 0).to(real_type(form.double))


@triton.jit
def _angles(rotation: Rotation, tile: Tile, form: tl.constexpr) -> Angles:
    slot = slots(tile, form)
    if form.pairs == 0:
        cos, sin = slot, slot
    elif rotation.positions.data is not None:
        rows = token_rows(rotation.positions, tile, 0)
        cos, sin = cos_sin(rotation.frequencies, tl.load(rows.start, rows.live, 0), slot, form)
    else:
        cos, sin = _look_up(rotation.cos, tile, form), _look_up(rotation.sin, tile, form)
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
