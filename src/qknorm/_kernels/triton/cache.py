"""Where a tile goes in a paged cache, and its rounding to float8."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .arguments import Grid
from .tiles import Rows, Tile, View, load_each, token_rows


class Slots(NamedTuple):
    page: tl.tensor
    place: tl.tensor
    is_stored: tl.tensor
    is_past_the_end: tl.tensor


@triton.jit
def slots_of(slots: View, grid: Grid, tile: Tile) -> Slots:
    if slots.data is None:
        found = Slots(tile.token, tile.token, tile.live, tile.token < 0)
    else:
        slot = load_each(token_rows(slots, tile), 0)
        is_padding = slot < 0
        slot = tl.where(is_padding, 0, slot).to(tl.uint64)
        page = slot // grid.page_size.to(tl.uint64)
        place = slot - page * grid.page_size.to(tl.uint64)
        is_inside = slot < grid.cache_size.to(tl.uint64)
        is_stored, is_past_the_end = is_inside & ~is_padding, ~is_inside & ~is_padding
        found = Slots(page.to(tl.int64), place.to(tl.int64), is_stored, is_past_the_end)
    return found


@triton.jit
def cache_rows(cache: View, slots: Slots, tile: Tile) -> Rows:
    strides = cache.strides
    offsets = slots.page * strides.middle + slots.place * strides.token + tile.head * strides.head
    return Rows(cache.data, offsets, tile.live & slots.is_stored)


@triton.jit
def divided(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Rounded as a division would be, by correcting a product with its exact remainder."""
    inverse = tl.div_rn(tl.full((), 1, tl.float32), divisor)
    rough = x * inverse
    exact = tl.fma(tl.fma(rough, divisor, x * -1.0), inverse * -1.0, rough)
    return tl.where(tl.abs(rough) < 2.0**16, exact, rough)  # an infinity has no remainder


@triton.jit
def to_float8(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The bytes, rounded to nearest even and held to the largest, as in csrc/kernel/float8.h."""
    e4m3: tl.constexpr = c.float8 == 4
    if cuda_capability_geq(9):
        found = x.to(tl.float8e4nv if e4m3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        dropped: tl.constexpr = 20 if e4m3 else 21
        bias: tl.constexpr = 7 if e4m3 else 15
        size = tl.minimum(tl.abs(x), 448.0 if e4m3 else 57344.0)
        bits = size.to(tl.int32, bitcast=True)
        coarse = tl.full((), 2.0 ** (dropped + 1 - bias), tl.float32)
        subnormal = (size + coarse).to(tl.int32, bitcast=True) - coarse.to(tl.int32, bitcast=True)
        bits += (1 << dropped - 1) - 1 - (127 - bias << 23) + (bits >> dropped & 1)
        bits = tl.where(size < 2.0 ** (1 - bias), subnormal, bits >> dropped)
        found = (tl.where(x != x, 0x7F, bits) | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(
            tl.uint8
        )
    return found
