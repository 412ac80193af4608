"""One side of a program's work: the loop over its tiles.

A thread keeps its tokens and channels, and walks the heads. Where a group spans heads, or a head
has a weight gradient of its own, it keeps its heads and walks the tokens. How far it walks is an
argument, so one binary serves one token and a million, with the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import maths, tiles
from .arguments import STATISTICS, Grid, Numbers
from .cache import Slots, cache_rows, divided, slots_of, to_float8
from .maths import Group
from .rope import Rope, angles_of, rotate, weighted
from .sums import store_sums
from .tiles import Rows, Run, Tile, View, head_rows, tile_at

_STATISTICS = tl.constexpr(len(STATISTICS))


class Side(NamedTuple):
    """The queries, the keys or the values."""

    x: View
    dy: View  # without data in the forward pass
    out: View
    weight: tl.tensor | None
    bias: tl.tensor | None
    divisors: tl.tensor | None  # of a float8 cache
    numbers: Numbers


class Program(NamedTuple):
    run: Run
    first_block: tl.tensor
    grid: Grid
    rope: Rope
    slots: View
    scratch: tl.tensor


@triton.jit
def walk(side: Side, program: Program, shared: tl.tuple, c: tl.constexpr) -> None:
    """`shared` has the angles and slots, if it walks heads."""
    steps, numbers, run = _steps(program, c), side.numbers, program.run
    if steps > 0:
        block = tl.maximum(program.first_block - c.first_block, 0)
        tile = tile_at(run, block, 0, c)
        x = _heads(side.x, tile, True, c)
        dy = x if side.dy.data is None else _heads(side.dy, tile, True, c)
        w, b = _weights(side, tile, c)
        angles, slots = shared
        if c.weights_in_angles and side.weight is not None:
            angles, w = weighted(angles, w, c), 1.0
        dw = tl.zeros(x.shape, numbers.scale.dtype)
        db, x_at, out_at = dw, side.x.data, side.out.data
        dy_at = side.dy.data if side.dy.data is not None else x_at
        for step in range(steps):
            here, ahead = tile_at(run, block, step, c), tile_at(run, block, step + 1, c)
            x_at += tiles.stride_of(side.x, c)
            next_x = _heads(View(x_at, side.x.strides), ahead, step + 1 < steps, c)
            if side.dy.data is not None:
                dy_at += tiles.stride_of(side.dy, c)
                next_dy = _heads(View(dy_at, side.dy.strides), ahead, step + 1 < steps, c)
            if c.walks_heads:
                own = angles, slots
                if c.weight_per_head or c.bias_per_head:
                    w, b = _weights(side, here, c)
            else:
                own = angles_of(program.rope, here, c), slots_of(program.slots, program.grid, here)
            # This keeps those loads ahead of the maths. And `out` may be `x`, of which Triton may
            # have several threads load one element: all must have it before any overwrites it.
            tl.debug_barrier()
            group = Group(here, own[0], numbers.root_eps, _statistics(side, program, here, c))
            if side.dy.data is None:
                y = _forward(side, x, w, b, group, own[1], c)
            else:
                y, g, n = maths.backward(x, dy, w, numbers.scale, group, c)
                dw, db, dy = tl.fma(g, n, dw), db + g, next_dy
            out = View(out_at, side.out.strides)
            rows = cache_rows(out, own[1], here) if c.paged else head_rows(out, here)
            tiles.store(rows, y, here, c)
            if c.walks_heads or not c.paged:
                out_at += tiles.stride_of(side.out, c)
            x = next_x
        part = tl.cdiv(block.to(tl.uint32), program.grid.blocks.to(tl.uint32)) // c.channel_blocks
        sums, row = program.scratch, run.number * numbers.sum_rows + part
        if c.weight_gradient:
            store_sums(sums + numbers.weight_sums, row, dw, numbers, tile, c.weight_per_head, c)
        if c.bias_gradient:
            store_sums(sums + numbers.bias_sums, row, db, numbers, tile, c.bias_per_head, c)


@triton.jit
def measure(side: Side, program: Program, c: tl.constexpr) -> None:
    """The statistics of a group that is longer than a tile, by the program of its first tile."""
    blocks: tl.constexpr = c.channel_blocks * (c.head_blocks if c.whole_projection else 1)
    real: tl.constexpr = side.numbers.scale.dtype
    first = program.first_block - c.first_block
    if (_steps(program, c) > 0) & (first % blocks == 0):
        zero = tl.zeros((1, 1, 1, 1), tl.float64)  # so that error does not grow with the length
        peak, centre, v, vv, h, hv = zero.to(real), zero, zero, zero, zero, zero
        for sweep in tl.static_range(3):
            scale = maths.scale_for(peak, side.numbers.root_eps)
            for block in range(blocks if sweep != 1 or c.layer_norm else 0):
                tile = tile_at(program.run, first + tl.cast(block, tl.int32), 0, c)
                x, angles = _heads(side.x, tile, True, c), angles_of(program.rope, tile, c)
                u, factor = maths.to_be_scaled(x, scale, angles, c)
                if sweep == 0:
                    peak = tl.maximum(peak, maths.peak(x, c))
                elif sweep == 1:
                    centre += maths.share_of_mean(maths.products(u, factor, c), c)
                else:
                    u = maths.centred(u, factor, centre.to(real), tile, c)
                    v += maths.share_of_mean(maths.pair_sums(u), c)
                    vv += maths.share_of_mean(maths.products(u, u, c), c)
                    if side.dy.data is not None:
                        dy, w = _heads(side.dy, tile, True, c), _weights(side, tile, c)[0]
                        g = dy if c.after_rope else rotate(dy, angles, True, c)
                        h += maths.share_of_mean(maths.pair_sums(g * w), c)
                        hv += maths.share_of_mean(maths.products(g * w, u, c), c)
        found = (scale, vv, hv, centre, v, h) if c.layer_norm else (scale, vv, hv)
        statistics = _statistics(side, program, tile_at(program.run, first, 0, c), c)
        for i in tl.static_range(len(found)):
            tl.store(statistics + i, found[i].to(real))


@triton.jit
def _steps(program: Program, c: tl.constexpr) -> tl.tensor:
    """How many tiles of this side the program has. It may be negative."""
    first, blocks = program.first_block - c.first_block, c.head_blocks * c.channel_blocks
    steps = tl.minimum(first + program.grid.blocks, blocks) - tl.maximum(first, 0)
    return steps if c.walks_heads else steps * tl.cdiv(program.run.count, c.tile_tokens)


@triton.jit
def _statistics(side: Side, program: Program, tile: Tile, c: tl.constexpr) -> tl.tensor:
    run, grid = tile.run, program.grid
    token = (run.outer * grid.middle + run.middle) * grid.length + run.first + tile.tokens_on
    group = token + 0 * tile.token if c.whole_projection else token * c.heads + tile.head
    return (program.scratch + side.numbers.statistics + group * _STATISTICS)[:, :, :, None]


@triton.jit
def _heads(view: View, tile: Tile, wanted: tl.tensor, c: tl.constexpr) -> tl.tensor:
    start, offsets, live = head_rows(view, tile)
    x = tiles.load(Rows(start, offsets, live & wanted), c.dim, tile, c)
    return x if c.copied else tiles.widened(x, c)


@triton.jit
def _weights(side: Side, tile: Tile, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    numbers = side.numbers
    w, b = tl.full((), 1, numbers.scale.dtype), tl.full((), -0.0, numbers.scale.dtype)
    if side.weight is not None:
        w = numbers.weight_offset + _parameter(side.weight, c.weight_per_head, tile, c)
    if side.bias is not None and side.dy.data is None:
        b = _parameter(side.bias, c.bias_per_head, tile, c) * (1.0 if c.paged else numbers.scale)
    return w, b


@triton.jit
def _parameter(data: tl.tensor, per_head: tl.constexpr, tile: Tile, c: tl.constexpr) -> tl.tensor:
    """Each token loads it for itself, from the cache, or Triton would move it between threads."""
    head = tile.head + tile.heads_on if per_head else tl.zeros((1, 1, 1), tl.int32)
    rows = Rows(data, head.to(tl.int64) * c.dim + 0 * tile.token, (head < c.heads) | (not per_head))
    return tiles.widened(tiles.load(rows, c.dim, tile, c), c)


@triton.jit
def _forward(
    side: Side, x: tl.tensor, w: tl.tensor, b: tl.tensor, group: Group, at: Slots, c: tl.constexpr
) -> tl.tensor:
    scale = side.numbers.scale
    if c.paged:
        y = x if c.copied else maths.forward(x, w, b, 1.0, group, c)
    else:  # the host cannot refuse a slot without waiting, so the query shows it
        scale = tl.where(at.is_past_the_end[:, :, :, None], float("nan"), scale)
        y = maths.forward(x, w, b, scale, group, c)
    if c.float8:
        if side.divisors is not None:
            last: tl.constexpr = c.heads - 1 if c.scale_per_head else 0
            head = tl.minimum(group.tile.head + group.tile.heads_on, last)
            scale = tl.load(side.divisors + head)[:, :, :, None]
        y = y.to(tl.float32)
        y = to_float8(divided(y, scale.to(tl.float32)) if c.paged else y, c)
    return y
