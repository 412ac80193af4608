"""Moving a tile between memory and registers. Offsets have 64 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Strides


class View(NamedTuple):
    data: tl.tensor | None
    strides: Strides


class Place(NamedTuple):
    """A program, among those of its side, and its row of tokens."""

    program: tl.tensor
    row: tl.tensor
    outer: tl.tensor
    middle: tl.tensor
    length: tl.tensor


class Rows(NamedTuple):
    """A pointer to each of a tile's rows in an array, and whether that row exists."""

    start: tl.tensor
    live: tl.tensor


class Tile(NamedTuple):
    place: Place
    first_token: tl.tensor
    token: tl.tensor  # [1, tokens, 1], counted from the first
    head: tl.tensor  # [heads, 1, 1]
    first_slot: tl.tensor


class Pair(NamedTuple):
    """The two channels of each slot."""

    a: tl.tensor
    b: tl.tensor


@triton.constexpr_function
def real_type(double: bool) -> tl.dtype:
    return tl.float64 if double else tl.float32


@triton.jit
def tile_at(place: Place, first_token: tl.tensor, index: tl.tensor, form: tl.constexpr) -> Tile:
    """A token's tiles go through the slots of some heads, and then on to the next heads."""
    head = index // form.slot_blocks * form.tile_heads + tl.arange(0, form.tile_heads)
    token, first_slot = tl.arange(0, form.tile_tokens), index % form.slot_blocks * form.tile_slots
    return Tile(place, first_token, token[None, :, None], head[:, None, None], first_slot)


@triton.jit
def live_tokens(tile: Tile) -> tl.tensor:
    left = tl.minimum(tile.place.length - tile.first_token, tile.token.shape[1])
    return tile.token < left.to(tl.int32)


@triton.jit
def slots(tile: Tile, form: tl.constexpr) -> tl.tensor:
    return tile.first_slot + tl.arange(0, form.tile_slots)[None, None, :]


@triton.jit
def live_heads(tile: Tile, form: tl.constexpr) -> tl.tensor:
    return (tile.head < form.heads) | (form.heads % form.tile_heads == 0)


@triton.jit
def live_slots(tile: Tile, form: tl.constexpr) -> Pair:
    slot = slots(tile, form)
    whole: tl.constexpr = form.dim % (2 * form.tile_slots) == 0
    return Pair((slot < (form.dim + 1) // 2) | whole, (slot < form.dim // 2) | whole)


@triton.jit
def token_rows(view: View, tile: Tile, head_offset: tl.tensor) -> Rows:
    """What stays the same from tile to tile is added first, and so takes just one pointer."""
    place, strides = tile.place, view.strides
    row = view.data + (place.outer * strides.outer + place.middle * strides.middle)
    start = row + (tile.token * strides.token + head_offset)
    return Rows(start + tile.first_token * strides.token, live_tokens(tile))


@triton.jit
def head_rows(view: View, tile: Tile, form: tl.constexpr) -> Rows:
    rows = token_rows(view, tile, tile.head * view.strides.head)
    return Rows(rows.start, rows.live & live_heads(tile, form))


@triton.jit
def parameter_rows(data: tl.tensor, tile: Tile, per_head: tl.constexpr, form: tl.constexpr) -> Rows:
    if per_head:
        rows = Rows(data + tile.head.to(tl.int64) * form.dim, live_heads(tile, form))
    else:
        rows = Rows(data + tl.zeros((1, 1, 1), tl.int64), tl.full((1, 1, 1), 1, tl.int1))
    return rows


@triton.jit
def spread(rows: Rows, tile: Tile) -> tl.tensor:
    """Each token and head loads a shared row for itself, from the cache.

    Triton would otherwise lay one copy out over all threads, and move the tile to it and back.
    """
    return rows.start + tl.zeros_like(tile.token + tile.head)


@triton.jit
def _adjacent(tile: Tile, form: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    channel = 2 * tile.first_slot + tl.arange(0, 2 * form.tile_slots)[None, None, :]
    return channel, (channel < form.dim) | (form.dim % (2 * form.tile_slots) == 0)


@triton.jit
def _apart(tile: Tile, form: tl.constexpr) -> Pair:
    """The two halves of the channels that rotate, and then the two halves of the rest."""
    slot = slots(tile, form)
    if form.dim == 2 * form.pairs:
        a, b = slot, slot + form.pairs
    else:
        a = slot + tl.where(slot < form.pairs, 0, form.pairs)
        b = slot + tl.where(slot < form.pairs, form.pairs, (form.dim + 1) // 2)
    return Pair(a, b)


@triton.jit
def load(rows: Rows, tile: Tile, form: tl.constexpr) -> Pair:
    """Zeros where the tile reaches past the array."""
    row, live = spread(rows, tile), rows.live
    if form.adjacent:
        channel, live_channel = _adjacent(tile, form)
        x = tl.load(row + channel, live & live_channel, other=0)
        a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], form.tile_slots, 2)))
    else:
        channel, live_channel = _apart(tile, form), live_slots(tile, form)
        a = tl.load(row + channel.a, live & live_channel.a, other=0)
        b = tl.load(row + channel.b, live & live_channel.b, other=0)
    return Pair(a.to(real_type(form.double)), b.to(real_type(form.double)))


@triton.jit
def store(rows: Rows, tile: Tile, y: Pair, form: tl.constexpr) -> None:
    row, live = rows.start, rows.live
    a, b = y.a.to(row.dtype.element_ty), y.b.to(row.dtype.element_ty)
    if form.adjacent:
        channel, live_channel = _adjacent(tile, form)
        both = tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1], 2 * form.tile_slots))
        tl.store(row + channel, both, live & live_channel)
    else:
        channel, live_channel = _apart(tile, form), live_slots(tile, form)
        tl.store(row + channel.a, a, live & live_channel.a)
        tl.store(row + channel.b, b, live & live_channel.b)


@triton.jit
def copy(target: Rows, source: Rows, tile: Tile, form: tl.constexpr) -> None:
    channel, live_channel = _adjacent(tile, form)
    live = target.live & live_channel
    tl.store(target.start + channel, tl.load(source.start + channel, live), live)
