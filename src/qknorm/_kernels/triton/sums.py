"""The weights' and biases' gradients: each program's partial sums, and the kernel that adds them.

Each partial sum is written once, and they are added in a fixed order, so runs repeat to the bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Pair, Tile, parameter_rows, store

# A program of `finish` reads one 32-byte sector from each row, and eight vectors in each thread.
THREADS, COLUMNS = 256, 8
_ROWS, _COLUMNS = tl.constexpr(1024), tl.constexpr(COLUMNS)


class Part(NamedTuple):
    """One parameter's partial sums in the scratch memory, as `[rows, the parameter's size]`."""

    offset: Any
    rows: Any


@triton.jit
def store_sums(
    sums: tl.tensor,
    total: Pair,
    scale: tl.tensor,
    tile: Tile,
    per_head: tl.constexpr,
    form: tl.constexpr,
) -> None:
    program = tile.place.program.to(tl.int64)
    a, b = tl.sum(total.a, 1, keep_dims=True), tl.sum(total.b, 1, keep_dims=True)
    if per_head:  # the programs of a run share a row
        sums += program // (form.head_blocks * form.slot_blocks) * (form.heads * form.dim)
    else:
        sums += program // form.slot_blocks * form.dim
        a, b = tl.sum(a, 0, keep_dims=True), tl.sum(b, 0, keep_dims=True)
    store(parameter_rows(sums, tile, per_head, form), tile, Pair(a * scale, b * scale), form)


@triton.jit
def _add_up(
    sums: tl.tensor, rows: tl.tensor, gradient: tl.tensor, block: tl.tensor, width: tl.constexpr
) -> None:
    column = block * _COLUMNS + tl.arange(0, _COLUMNS)
    live = column < width
    total = tl.zeros((_COLUMNS,), tl.float64)  # so that error does not grow with the rows
    for first in range(0, rows, _ROWS):
        row = tl.cast(first, tl.int64) + tl.arange(0, _ROWS)[:, None]
        part = tl.load(sums + row * width + column[None, :], (row < rows) & live[None, :], other=0)
        total += tl.sum(part, 0).to(tl.float64)
    tl.store(gradient + column, total.to(sums.dtype.element_ty), live)


@triton.jit
def finish(scratch: tl.tensor, gradients: tl.tuple, parts: tl.tuple, widths: tl.constexpr) -> None:
    """Each program writes a few columns of one gradient, in that gradient's dtype."""
    block = tl.program_id(0)
    for i in tl.static_range(len(gradients)):
        blocks = (widths[i] + _COLUMNS - 1) // _COLUMNS
        if (block >= 0) & (block < blocks):
            _add_up(scratch + parts[i].offset, parts[i].rows, gradients[i], block, widths[i])
        block -= blocks
