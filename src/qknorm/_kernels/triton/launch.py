"""A call's launches, planned once for its signature. Nothing here waits for the device."""

from functools import partial
from math import prod
from typing import Any

import torch
from triton.runtime import driver

from ..._spec.call import Arrays, Call, Wanted
from . import sums
from .arguments import STATISTICS, Grid, Numbers, Pointers
from .binaries import Binaries
from .frequencies import frequencies_of
from .layout import placement_of
from .tiling import Tiling

# ROCm counts a grid in threads, with 32 bits. That is tighter than CUDA's limit.
_MOST_PROGRAMS = 2**22
_NO_CACHE = (None,) * 5


class Launch:
    """Runs every call with the signature of `call`. It holds no tensor.

    Attributes:
        programs: The number of each launch, in order.
        grid: That of the launch that writes the results.
    """

    def __init__(self, binaries: Binaries, call: Call, steps: int | None = None) -> None:
        kind, tiling = binaries.kind, binaries.tiling
        (outer, middle, length), strides, staged = placement_of(kind, call)
        self._device, self._scratch_size = kind.device, 0
        self._staged = {Pointers._fields.index(name): copy for name, copy in staged.items()}
        slots = call.cache.k_cache.shape[:-2] if call.cache else (1,)
        table_length = len(call.operands.cos) if kind.looks_up() else 0

        def grid_of(span: int, blocks: int) -> Grid:
            cuts = _cdiv(length, span), span, _cdiv(_blocks(tiling), blocks), blocks
            return Grid(middle, length, *cuts, table_length, max(1, slots[-1]), prod(slots))

        self.grid = grid = grid_of(*_cut(tiling, outer * middle, length, steps))
        summed, all_tokens = kind.summed_parameters(), outer * middle * length
        runs, numbers, parts = outer * middle * grid.runs, {}, {}
        for side, c in tiling.sides.items():
            end = c.first_block + c.head_blocks * c.channel_blocks
            shared = (_cdiv(end, grid.blocks) - c.first_block // grid.blocks) // c.channel_blocks
            for name in (f"{side}_weight", f"{side}_bias"):
                rows, heads = (runs, c.heads) if kind.is_per_head(name) else (runs * shared, 1)
                parts[name] = self._reserve(rows * heads * c.dim if name in summed else 0), rows
            offsets = parts[f"{side}_weight"][0], parts[f"{side}_bias"][0]
            groups = 0 if c.fits else all_tokens * (1 if c.whole_projection else c.heads)
            statistics = self._reserve(groups * len(STATISTICS))
            numbers[side] = Numbers(*_scalars(call, side), shared, *offsets, statistics)
        self._new_scratch = partial(
            torch.empty, self._scratch_size, dtype=binaries.scratch_dtype, device=kind.device
        )

        self.programs: list[int] = []
        self._stages, self._weight_gradients = [], None
        frequencies = frequencies_of(call.settings) if kind.computes_angles() else None
        for binary, own in ((binaries.measure, grid_of(1, 1)), (binaries.stage, grid)):
            if binary and (programs := outer * middle * own.runs * own.parts):
                # Triton's launcher takes a value for each constant too, and ignores it.
                rest = strides, own, tuple(map(numbers.get, "qkv")), frequencies, *[None] * 4
                self._stages.append((self._on_grid(binary, programs), _bare(rest)))
        if summed:
            widths = (prod(getattr(kind.entries, name).shape) for name in summed)
            programs = sum(_cdiv(width, sums.columns_of(width)) for width in widths)
            self._weight_gradients = self._on_grid(binaries.weight_gradients, programs)
            self._parts = tuple(parts.get(name, (0, 0)) for name in summed)
            self._summed = [Wanted._fields.index(name) for name in summed]

    def __call__(
        self, operands: Arrays, upstream: Arrays | None, results: Arrays, cache: Arrays | None
    ) -> None:
        active = driver.active
        if (index := active.get_current_device()) != self._device.index:
            with torch.cuda.device(self._device):
                return self(operands, upstream, results, cache)
        stream = active.get_current_stream(index)
        paged = (cache[0], cache[1], *cache[3:]) if cache else _NO_CACHE
        given = tensors = (*operands, *(upstream or (None, None)), *results[:2], *paged)
        if self._staged:
            tensors = self._with_copies(given)
        addresses = tuple([x if x is None else x.data_ptr() for x in tensors])
        memory = self._new_scratch() if self._scratch_size else None
        scratch = 0 if memory is None else memory.data_ptr()
        for run, rest in self._stages:
            run(addresses, scratch, *rest, stream=stream)
        if self._weight_gradients:
            gradients = tuple([results[i].data_ptr() for i in self._summed])
            self._weight_gradients(scratch, gradients, self._parts, None, None, stream=stream)
        for i in self._staged:
            if Pointers._fields[i].endswith("_out"):
                given[i].detach().copy_(tensors[i])

    def _with_copies(self, given: Arrays) -> Arrays:
        tensors = list(given)
        for i, (shape, strides) in self._staged.items():
            tensors[i] = given[i].new_empty_strided(shape, strides)
            if not Pointers._fields[i].endswith("_out"):
                tensors[i].copy_(given[i].detach())
        return tuple(tensors)

    def _reserve(self, elements: int) -> int:
        """The offset of so many in the scratch memory."""
        offset = self._scratch_size
        self._scratch_size += _cdiv(elements, 16) * 16
        return offset

    def _on_grid(self, binary: Any, programs: int) -> Any:
        self.programs.append(programs)
        return binary[programs, 1, 1]


def _scalars(call: Call, side: str) -> tuple[float, float, float]:
    settings = call.cache_settings.of_values() if side == "v" else call.settings
    # A positive eps stays positive in float32.
    least = 2.0**-126 if settings.eps and call.operands.q.dtype != torch.float64 else 0.0
    scale = settings.query_scale if side == "q" else getattr(call.cache_settings, f"{side}_scale")
    return max(settings.eps**0.5, least), settings.weight_offset, scale


def _bare(value: Any) -> Any:
    """Triton 3.6's launcher takes several times as long over a named tuple."""
    return tuple(map(_bare, value)) if isinstance(value, tuple) else value


def _blocks(tiling: Tiling) -> int:
    return sum(c.head_blocks * c.channel_blocks for c in tiling.sides.values())


def _cut(tiling: Tiling, rows: int, length: int, steps: int | None) -> tuple[int, int]:
    """A program's tokens and blocks. With few tokens it takes one step, to keep the GPU busy."""
    sides, blocks = tiling.sides.values(), max(1, _blocks(tiling))
    tokens = min((c.tile_tokens for c in sides), default=1)
    tiles = rows * _cdiv(length, tokens) * blocks
    wanted = min(tiles // tiling.tuning.enough_programs, tiling.tuning.most_steps)
    steps = steps or max(1, wanted, _cdiv(tiles, _MOST_PROGRAMS))
    if any(c.walks_heads for c in sides):
        return tokens, _cdiv(blocks, _cdiv(blocks, steps))  # in equal parts
    return tokens * steps, 1


def _cdiv(a: int, b: int) -> int:
    """Triton's own takes microseconds."""
    return -(-a // b)
