"""The op, forward or backward, for q, k and v in one launch."""

from typing import Any

import triton
import triton.language as tl

from .arguments import Grid, Pointers
from .cache import slots_of
from .rope import Rope, angles_of
from .tiles import Run, View, tile_at, wait_for_earlier_kernels
from .walk import Program, Side, measure, walk


def _name(specialisation: Any) -> str:
    return f"qknorm_{specialisation.constants['job']}"


@triton.jit(repr=_name)
def stage(
    p: Pointers,
    scratch: tl.tensor,
    s: Pointers,
    grid: Grid,
    numbers: tl.tuple,
    frequencies: tl.tuple,
    cq: tl.constexpr,
    ck: tl.constexpr,
    cv: tl.constexpr,
    job: tl.constexpr,
) -> None:
    """`p` has the addresses and `s` the strides. `cq`, `ck` and `cv` are `Constants` or None."""
    index = tl.program_id(0).to(tl.uint32)
    run, part = index // grid.parts, (index % grid.parts).to(tl.int32)
    row, token = run // grid.runs, (run % grid.runs).to(tl.int64) * grid.span
    outer, middle = (row // grid.middle).to(tl.int64), (row % grid.middle).to(tl.int64)
    count = tl.minimum(grid.length - token, grid.span).to(tl.int32)
    tokens = Run(run.to(tl.int64), outer, middle, token, count)
    tables = View(p.cos, s.cos), View(p.sin, s.sin)
    rope = Rope(View(p.positions, s.positions), *tables, frequencies, grid.table_length)
    program = Program(tokens, part * grid.blocks, grid, rope, View(p.slots, s.slots), scratch)
    views = View(p.q, s.q), View(p.q_dy, s.q_dy), View(p.q_out, s.q_out)
    q = Side(*views, p.q_weight, p.q_bias, None, numbers[0])
    views = View(p.k, s.k), View(p.k_dy, s.k_dy), View(p.k_out, s.k_out)
    k = Side(*views, p.k_weight, p.k_bias, p.k_scale, numbers[1])
    views = View(p.v, s.v), View(None, s.v), View(p.v_out, s.v_out)
    v = Side(*views, None, None, p.v_scale, numbers[2])
    wait_for_earlier_kernels()
    # Sides that walk heads share their tokens, and so their angles and slots.
    c: tl.constexpr = cq if cq is not None else ck
    tile = tile_at(tokens, 0, 0, c)
    shared = angles_of(rope, tile, c), slots_of(program.slots, grid, tile)
    _side(q, program, shared, job, cq)
    _side(k, program, shared, job, ck)
    _side(v, program, shared, job, cv)


@triton.jit
def _side(
    side: Side, program: Program, shared: tl.tuple, job: tl.constexpr, c: tl.constexpr
) -> None:
    if c is not None and job != "measure":
        walk(side, program, shared, c)
    elif c is not None and not c.fits:
        measure(side, program, c)
