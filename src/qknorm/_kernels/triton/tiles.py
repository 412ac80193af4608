"""Moving a tile between memory and registers. Offsets have 64 bits.

A thread holds a vector from each half of a head. So RoPE finds a channel's partner in the same
thread, whether it pairs the halves or neighbours.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from .arguments import Strides


class View(NamedTuple):
    data: tl.tensor | None
    strides: Strides  # if there is data


class Run(NamedTuple):
    """A program's tokens."""

    number: tl.tensor
    outer: tl.tensor
    middle: tl.tensor
    first: tl.tensor
    count: tl.tensor


class Tile(NamedTuple):
    """A program's first tile, and how far this one is from it."""

    run: Run
    token: tl.tensor  # within a row
    head: tl.tensor
    first_pair: tl.tensor
    tokens_on: tl.tensor
    heads_on: tl.tensor
    live_tokens: tl.tensor  # false for those that pad it
    live: tl.tensor  # and for the heads that do


class Rows(NamedTuple):
    """Only the start moves from step to step, so a thread finds its offsets once."""

    start: tl.tensor
    offsets: tl.tensor
    live: tl.tensor


@triton.jit
def wait_for_earlier_kernels() -> None:
    """From Hopper on, a kernel starts while the last one ends, and may touch memory after this."""
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def tile_at(run: Run, block: tl.tensor, step: tl.tensor, c: tl.constexpr) -> Tile:
    """Blocks go through the channels of some heads, and then on to the next heads."""
    if c.head_blocks * c.channel_blocks == 1:
        block = 0
    head = block // c.channel_blocks * c.tile_heads + tl.arange(0, c.tile_heads)
    head = tl.expand_dims(head, (1 - c.head_axis, 2))
    token = tl.expand_dims(tl.arange(0, c.tile_tokens), (c.head_axis, 2))
    first_pair = block % c.channel_blocks * c.tile_pairs
    tokens = tl.cast(step, tl.int32) * (0 if c.walks_heads else c.tile_tokens)
    heads = tl.cast(step, tl.int32) * (c.tile_heads if c.walks_heads else 0)
    live_tokens = token < run.count - tokens
    live = live_tokens & is_head(head, c)
    return Tile(run, run.first + token, head, first_pair, tokens, heads, live_tokens, live)


@triton.jit
def is_head(head: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return (head < c.heads) | (c.heads % c.tile_heads == 0)


@triton.jit
def head_rows(view: View, tile: Tile) -> Rows:
    """For a view that has been moved on by `stride_of` at each step."""
    offsets = token_rows(view, tile).offsets + tile.head * view.strides.head
    return Rows(view.data, offsets, tile.live)


@triton.jit
def stride_of(view: View, c: tl.constexpr) -> tl.tensor:
    return c.tile_heads * view.strides.head if c.walks_heads else c.tile_tokens * view.strides.token


@triton.jit
def token_rows(view: View, tile: Tile) -> Rows:
    run, strides = tile.run, view.strides
    offsets = run.outer * strides.outer + run.middle * strides.middle + tile.token * strides.token
    return Rows(view.data + tile.tokens_on * strides.token, offsets, tile.live_tokens)


@triton.jit
def load_each(rows: Rows, offset: tl.tensor) -> tl.tensor:
    """One element of each row."""
    return tl.load(rows.start + (rows.offsets + offset), rows.live, 0)


@triton.jit
def channels(tile: Tile, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the two halves. Those that pad a tile are `dim` or more."""
    pairs: tl.constexpr = c.rotary_dim // 2
    i = tile.first_pair + tl.arange(0, c.tile_pairs)[None, None, :]
    if c.interleaved or pairs == 0:
        a = tile.first_pair + i
        b = a + c.tile_pairs
    else:
        # The rotated channels' halves, and then those of the rest. As `i + tl.where(...)`, Triton
        # 3.8 would not see that they are vectors.
        half: tl.constexpr = (c.dim + 1) // 2
        a = tl.where(i < pairs, i, tl.where(i < half, i + pairs, i + c.dim))
        b = tl.where(i < pairs, i + pairs, i + half)
    return a, b


@triton.jit
def is_below(channel: tl.tensor, end: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    return (channel < end) | (end == 2 * c.tile_pairs * c.channel_blocks)


@triton.jit
def load(rows: Rows, width: tl.constexpr, tile: Tile, c: tl.constexpr) -> tl.tensor:
    """Zeros where the tile reaches past the array."""
    a, b = channels(tile, c)
    first = tl.load(rows.start + (rows.offsets + a), rows.live & is_below(a, width, c), 0)
    second = tl.load(rows.start + (rows.offsets + b), rows.live & is_below(b, width, c), 0)
    return tl.join(first, second)


@triton.jit
def store(rows: Rows, y: tl.tensor, tile: Tile, c: tl.constexpr) -> None:
    a, b = channels(tile, c)
    first, second = tl.split(y.to(rows.start.dtype.element_ty))
    tl.store(rows.start + (rows.offsets + a), first, rows.live & is_below(a, c.dim, c))
    tl.store(rows.start + (rows.offsets + b), second, rows.live & is_below(b, c.dim, c))


@triton.jit
def widened(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16:  # a cast would take half as many instructions again
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float64 if c.float64 else tl.float32)


@triton.jit
def even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
