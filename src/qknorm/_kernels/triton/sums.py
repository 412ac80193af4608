"""The weights' and biases' gradients: each program's partial sums, and the kernel that adds them.

Each partial sum is written once, and they are added in a fixed order, so runs repeat to the bit.
"""

import triton
import triton.language as tl

from .arguments import Numbers
from .tiles import Rows, Tile, store, wait_for_earlier_kernels

THREADS, _TILE = 256, tl.constexpr(8192)  # of the kernel: eight vectors in each thread
_FEWEST_COLUMNS = 8  # one 32-byte sector of each row


def columns_of(width: int) -> int:
    """Of a program, so that a wide parameter has about one for each multiprocessor."""
    return min(max(_FEWEST_COLUMNS, triton.next_power_of_2(width) // 128), _TILE.value)


@triton.jit
def store_sums(
    sums: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    numbers: Numbers,
    tile: Tile,
    per_head: tl.constexpr,
    c: tl.constexpr,
) -> None:
    """`row` is for a parameter that heads share. The programs of a run share one of any other."""
    total = tl.sum(total, 1 - c.head_axis, keep_dims=True)
    if per_head:
        rows = Rows(sums, (tile.run.number * c.heads + tile.head) * c.dim, tile.head < c.heads)
    else:
        first, total = tl.zeros((1, 1, 1), tl.int64), tl.sum(total, c.head_axis, keep_dims=True)
        rows = Rows(sums, (row + first) * c.dim, first == 0)
    store(rows, total * numbers.scale, tile, c)


@triton.jit
def qknorm_weight_gradients(
    scratch: tl.tensor, out: tl.tuple, parts: tl.tuple, widths: tl.constexpr, columns: tl.constexpr
) -> None:
    """Each program writes a few columns of one gradient, in that gradient's dtype.

    `parts` has the offset of each one's partial sums in the scratch memory, and their rows.
    """
    wait_for_earlier_kernels()
    block = tl.program_id(0)
    for i in tl.static_range(len(out)):
        blocks = (widths[i] + columns[i] - 1) // columns[i]
        if (block >= 0) & (block < blocks):
            _add_up(scratch + parts[i][0], parts[i][1], out[i], block, widths[i], columns[i])
        block -= blocks


@triton.jit
def _add_up(
    sums: tl.tensor, rows: tl.tensor, out: tl.tensor, block: int, width: int, columns: tl.constexpr
) -> None:
    column = block * columns + tl.arange(0, columns)
    live = column < width
    total = tl.full((columns,), 0, tl.float64)  # so that error does not grow with the rows
    for first in range(0, rows, _TILE // columns):
        row = tl.cast(first, tl.int64) + tl.arange(0, _TILE // columns)[:, None]
        terms = tl.load(sums + row * width + column, (row < rows) & live, other=0)
        total += tl.sum(terms, 0).to(tl.float64)
    tl.store(out + column, total.to(sums.dtype.element_ty), live)
