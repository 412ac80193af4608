"""The op, forward or backward, for q and k in one launch.

A program has a few heads of a few tokens. The heads share their angles. Where a group is too long
for a tile, a launch that only measures it comes first.
"""

import triton
import triton.language as tl

from .arguments import STATISTICS, CacheLayout, Layout, Scalars, SideLayout
from .frequencies import Frequencies, ListedFrequencies
from .inputs import Paging, Rotation, Side, read, rope
from .paging import store_in_cache
from .statistics import Frame, GradientMeans, Group, centred, frame_of, gradient_means_of
from .sums import store_sums
from .tiles import Pair, Place, Tile, View, head_rows, load, parameter_rows, store, tile_at

_STATISTICS = tl.constexpr(STATISTICS)


@triton.jit
def _measure(side: Side, tile: Tile, statistics: tl.tensor, form: tl.constexpr) -> None:
    row = statistics + tl.full((1, 1, 1), tile.place.program, tl.int64) * _STATISTICS
    frame = frame_of(Group(None, side, tile), form)
    for i in tl.static_range(5):
        tl.store(row + i, frame[i])
    if side.dy.data is not None:
        means = gradient_means_of(Group(None, side, tile), frame, form)
        tl.store(row + 5, means.h)
        tl.store(row + 6, means.hn)


@triton.jit
def _measured(statistics: tl.tensor, tile: Tile, form: tl.constexpr) -> tl.tensor:
    """Where `_measure` wrote of the group that this tile is part of."""
    token = tile.place.row * tile.place.length + tile.first_token + tile.token
    index = token if form.whole_projection else token * form.heads + tile.head
    return statistics + index * _STATISTICS


@triton.jit
def _frame(group: Group, statistics: tl.tensor, form: tl.constexpr) -> Frame:
    if form.fits:
        frame = frame_of(group, form)
    else:
        row = _measured(statistics, group.tile, form)
        frame = Frame(
            tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
        )
    return frame


@triton.jit
def _forward(side: Side, tile: Tile, statistics: tl.tensor, form: tl.constexpr) -> None:
    inputs = read(side, tile, form)
    n = inputs.x
    if form.normalises:
        frame = _frame(Group(inputs, side, tile), statistics, form)
        v = centred(inputs, frame, form)
        n = Pair(v.a * frame.r, v.b * frame.r)
    y = Pair(n.a * inputs.w.a, n.b * inputs.w.b)
    if side.bias is not None:
        bias = load(parameter_rows(side.bias, tile, form.bias_per_head, form), tile, form)
        y = Pair(y.a + bias.a * side.scale, y.b + bias.b * side.scale)
    if not form.after_rope:
        y = rope(y, inputs.angles, False, form)
    # `out` may be `x`, and Triton may have several threads load one element. All must have it
    # before any overwrites it. No other program touches this tile.
    tl.debug_barrier()
    if side.paging is None:
        store(head_rows(side.out, tile, form), tile, y, form)
    else:
        store_in_cache(side.out, side.paging, tile, y, form)


@triton.jit
def _backward(
    side: Side, tile: Tile, statistics: tl.tensor, dweight: Pair, dbias: Pair, form: tl.constexpr
) -> tuple[Pair, Pair]:
    """du = gain * (h - mean(h) - n * mean(h * n))"""
    inputs = read(side, tile, form)
    g = inputs.g
    du = Pair(g.a * inputs.w.a, g.b * inputs.w.b)
    if form.normalises:
        group = Group(inputs, side, tile)
        frame = _frame(group, statistics, form)
        v = centred(inputs, frame, form)
        n = Pair(v.a * frame.r, v.b * frame.r)
        # These come before the next sum across threads, so that g can leave its registers.
        if form.sums_weight:
            dweight = Pair(tl.fma(g.a, n.a, dweight.a), tl.fma(g.b, n.b, dweight.b))
        if form.sums_bias:
            dbias = Pair(dbias.a + g.a, dbias.b + g.b)
        if form.fits:
            means = gradient_means_of(group, frame, form)
        else:
            row = _measured(statistics, tile, form)
            means = GradientMeans(tl.load(row + 5), tl.load(row + 6))
        if form.centres:
            du = Pair(du.a - means.h, du.b - means.h)
        du = Pair(tl.fma(n.a, -means.hn, du.a), tl.fma(n.b, -means.hn, du.b))
        du = Pair(du.a * frame.gain, du.b * frame.gain)
    if form.after_rope:
        du = rope(du, inputs.angles, True, form)
    store(head_rows(side.out, tile, form), tile, du, form)
    return dweight, dbias


@triton.jit
def _run(
    side: Side,
    place: Place,
    first: tl.tensor,
    steps: tl.tensor,
    block: tl.tensor,
    scratch: tl.tensor,
    own: SideLayout,
    form: tl.constexpr,
) -> None:
    """One block of heads and slots, for `steps` tiles of tokens from the `first`."""
    zeros = tl.full((form.tile_heads, form.tile_tokens, form.tile_slots), 0, side.scale.dtype)
    dweight, dbias = Pair(zeros, zeros), Pair(zeros, zeros)
    statistics = scratch + own.statistics
    for step in range(steps):
        tile = tile_at(place, first + tl.cast(step, tl.int64) * form.tile_tokens, block, form)
        if side.dy.data is None:
            _forward(side, tile, statistics, form)
        else:
            dweight, dbias = _backward(side, tile, statistics, dweight, dbias, form)
    whole = tile_at(place, first, block, form)
    if form.sums_weight:
        store_sums(
            scratch + own.weight_sums, dweight, side.scale, whole, form.weight_per_head, form
        )
    if form.sums_bias:
        store_sums(scratch + own.bias_sums, dbias, side.scale, whole, form.bias_per_head, form)


@triton.jit
def _program(
    side: Side,
    program: tl.tensor,
    scratch: tl.tensor,
    layout: Layout,
    own: SideLayout,
    form: tl.constexpr,
    measuring: tl.constexpr,
) -> None:
    groups: tl.constexpr = 1 if form.whole_projection else form.heads
    blocks: tl.constexpr = groups if measuring else form.head_blocks * form.slot_blocks
    run, block = program // blocks, program % blocks
    row = run // own.runs
    outer, middle = (row // layout.middle).to(tl.int64), (row % layout.middle).to(tl.int64)
    place = Place(program, row.to(tl.int64), outer, middle, layout.length)
    first = (run % own.runs).to(tl.int64) * layout.steps * form.tile_tokens
    if not measuring:
        steps = tl.minimum(layout.steps, (layout.length - first - 1) // form.tile_tokens + 1)
        _run(side, place, first, steps.to(tl.int32), block, scratch, own, form)
    elif not form.fits:
        tile = tile_at(place, first, block * form.slot_blocks, form)
        _measure(side, tile, scratch + own.statistics, form)


@triton.jit
def stage(
    q: tl.tensor,
    k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_dy: tl.tensor,
    k_dy: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    v_out: tl.tensor,
    scratch: tl.tensor,
    layout: Layout,
    scalars: Scalars,
    frequencies: Frequencies | ListedFrequencies | None,
    cache: CacheLayout | None,
    q_form: tl.constexpr,
    k_form: tl.constexpr,
    measuring: tl.constexpr,
) -> None:
    rotation = Rotation(
        View(positions, layout.positions), frequencies, scalars.magnitude,
        View(cos, layout.cos), View(sin, layout.sin), layout.table_length,
    )  # fmt: skip
    program, floor, offset = tl.program_id(0), scalars.floor, scalars.weight_offset
    if program < layout.q.programs:
        if q is not None:
            queries = Side(
                View(q, layout.q.x), View(q_dy, layout.q.dy), View(q_out, layout.q.out),
                q_weight, q_bias, rotation, floor, offset, scalars.query_scale, None,
            )  # fmt: skip
            _program(queries, program, scratch, layout, layout.q, q_form, measuring)
    elif k is not None:
        paging = None
        if cache is not None:
            paging = Paging(
                View(v, cache.v), View(slots, cache.slots), View(v_out, cache.v_out),
                cache.block_size, cache.size,
            )  # fmt: skip
        keys = Side(
            View(k, layout.k.x), View(k_dy, layout.k.dy), View(k_out, layout.k.out),
            k_weight, k_bias, rotation, floor, offset, tl.full((), 1, floor.dtype), paging,
        )  # fmt: skip
        _program(keys, program - layout.q.programs, scratch, layout, layout.k, k_form, measuring)
