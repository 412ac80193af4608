"""The sums over a group, from a tile in registers or by walking a longer group's tiles.

Every group is first scaled by a power of two, which changes no digit and keeps its squares in
range. To skip that, all threads of a program would have to vote, which takes a reduction too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .inputs import Inputs, Side, read, rope
from .tiles import Pair, Tile, live_tokens, tile_at


class Frame(NamedTuple):
    """v = u * unit - mean - remainder, and n = v * r. The remainder is what rounding left."""

    unit: tl.tensor
    mean: tl.tensor
    remainder: tl.tensor
    r: tl.tensor
    gain: tl.tensor  # r in the units of x


class GradientMeans(NamedTuple):
    h: tl.tensor
    hn: tl.tensor


@triton.jit
def centred(inputs: Inputs, frame: Frame, form: tl.constexpr) -> Pair:
    v = Pair(inputs.x.a * frame.unit, inputs.x.b * frame.unit)
    if form.after_rope:
        v = rope(v, inputs.angles, False, form)
    if form.centres:
        a, b = v.a - frame.mean - frame.remainder, v.b - frame.mean - frame.remainder
        v = Pair(tl.where(inputs.live.a, a, 0), tl.where(inputs.live.b, b, 0))
    return v


_PEAK, _V, _VV, _H, _HN = map(tl.constexpr, range(5))


@triton.jit
def _of_tile(what: tl.constexpr, inputs: Inputs, frame: Frame, form: tl.constexpr) -> tl.tensor:
    if what == _PEAK:
        found = tl.max(tl.maximum(tl.abs(inputs.x.a), tl.abs(inputs.x.b)), 2, keep_dims=True)
        if form.whole_projection:
            found = tl.max(found, 0, keep_dims=True)
    else:
        v, h = centred(inputs, frame, form), Pair(inputs.g.a * inputs.w.a, inputs.g.b * inputs.w.b)
        if what == _V:
            terms = v.a + v.b
        elif what == _VV:
            terms = tl.fma(v.a, v.a, v.b * v.b)
        elif what == _H:
            terms = h.a + h.b
        else:
            terms = tl.fma(h.a, v.a * frame.r, h.b * (v.b * frame.r))
        found = tl.sum(terms, 2, keep_dims=True)
        if form.whole_projection:
            found = tl.sum(found, 0, keep_dims=True)
    return found


class Group(NamedTuple):
    inputs: Inputs | None  # all of it, or None if it must be read tile by tile
    side: Side
    tile: Tile  # its first


@triton.jit
def _total(what: tl.constexpr, group: Group, frame: Frame, form: tl.constexpr) -> tl.tensor:
    if group.inputs is not None:
        total = _of_tile(what, group.inputs, frame, form)
    else:
        total = tl.full((1, 1, 1), 0, tl.float64)  # so that error does not grow with the length
        for block in range(form.slot_blocks * (form.head_blocks if form.whole_projection else 1)):
            step = tile_at(group.tile.place, group.tile.first_token, tl.cast(block, tl.int32), form)
            head = step.head if form.whole_projection else group.tile.head
            tile = Tile(step.place, step.first_token, step.token, head, step.first_slot)
            found = _of_tile(what, read(group.side, tile, form), frame, form).to(tl.float64)
            total = tl.maximum(total, found) if what == _PEAK else total + found
    return total


@triton.jit
def _mean(what: tl.constexpr, group: Group, frame: Frame, form: tl.constexpr) -> tl.tensor:
    total = _total(what, group, frame, form)
    count: tl.constexpr = form.dim * (form.heads if form.whole_projection else 1)
    if what != _V:
        mean = total * (1 / count)
    elif total.dtype == tl.float64:
        mean = total / count
    else:  # `/` is approximate in float32, and a constant head must come to exact zeros
        mean = tl.div_rn(total, tl.full((), count, tl.float32))
    return mean.to(group.side.scale.dtype)


@triton.jit
def _unit(peak: tl.tensor) -> tl.tensor:
    """2**-floor(log2(peak)), or the nearest normal number, by negating the exponent's bits."""
    if peak.dtype == tl.float64:
        exponent = tl.minimum(peak.to(tl.int64, bitcast=True) >> 52, 2045)
        unit = (2046 - exponent) << 52
    else:
        exponent = tl.minimum(peak.to(tl.int32, bitcast=True) >> 23, 253)
        unit = (254 - exponent) << 23
    return unit.to(peak.dtype, bitcast=True)


@triton.jit
def frame_of(group: Group, form: tl.constexpr) -> Frame:
    floor = group.side.floor
    zero = tl.full((), 0, floor.dtype)
    unit = _unit(tl.maximum(_total(_PEAK, group, None, form).to(floor.dtype), floor))
    mean, remainder = zero, zero
    if form.centres:
        mean = _mean(_V, group, Frame(unit, zero, zero, zero, zero), form)
        remainder = _mean(_V, group, Frame(unit, mean, zero, zero, zero), form)
    variance = _mean(_VV, group, Frame(unit, mean, remainder, zero, zero), form)
    square = variance + (floor * unit) * (floor * unit)
    r = 1 / tl.sqrt(square) if form.double else tl.rsqrt(square)
    # Only a v of zeros leaves so little. Then eps alone counts, and may have vanished in `square`.
    flat = square < 2.0**-120
    r, gain = tl.where(flat, 1 / floor, r), tl.where(flat, 1 / floor, r * unit)
    # With an eps of 0 the r of padding is infinite, and would spoil the weights' gradients.
    return Frame(unit, mean, remainder, tl.where(live_tokens(group.tile), r, 0), gain)


@triton.jit
def gradient_means_of(group: Group, frame: Frame, form: tl.constexpr) -> GradientMeans:
    hn = _mean(_HN, group, frame, form)
    return GradientMeans(_mean(_H, group, frame, form) if form.centres else tl.zeros_like(hn), hn)
