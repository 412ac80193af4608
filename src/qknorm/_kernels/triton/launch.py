"""A call's launches, planned once for its signature. Nothing here waits for the device."""

from functools import partial
from math import prod
from typing import Any

import torch
from triton.runtime import driver

from ..._spec.call import Arrays, Call, Wanted
from . import sums
from .arguments import STATISTICS, CacheLayout, Form, Layout, Pointers, Scalars, SideLayout, Strides
from .binaries import Binaries, summed_parameters
from .frequencies import Frequencies, ListedFrequencies, frequencies_of
from .layout import placement_of
from .tiling import Tiling

# ROCm counts a grid in threads, with 32 bits. That is tighter than CUDA's limit.
_MOST_PROGRAMS = 2**22
_MOST_SUMMED_STEPS = 32  # which a float32 sum can take without losing digits
_NO_SIDE = SideLayout(Strides(), Strides(), Strides(), 0, 0, 0, 0, 0)
_NO_SUMS = sums.Part(0, 0)


class Launch:
    """Runs every call with the signature of `call`. It holds no tensor.

    Attributes:
        grids: The number of programs of each launch, in order.
        steps: How many tiles of tokens a program works through.
    """

    def __init__(self, binaries: Binaries, call: Call, steps: int | None = None) -> None:
        kind, forms = binaries.kind, binaries.tiling.forms
        (outer, middle, length), strides, staged = placement_of(kind, call)
        rows = outer * middle
        self.steps = steps = steps or _steps(binaries.tiling, rows, length)
        self._device, self._scratch_size = kind.device, 0
        self._staged = {Pointers._fields.index(name): copy for name, copy in staged.items()}

        writing, measuring = {}, {}
        parts: dict[str, sums.Part] = {}
        for side, form in forms.items():
            runs, groups = _cdiv(length, form.tile_tokens * steps), _groups_to_measure(form)
            weight = self._reserve_sums(form, rows * runs, form.sums_weight, form.weight_per_head)
            bias = self._reserve_sums(form, rows * runs, form.sums_bias, form.bias_per_head)
            statistics = self._reserve(rows * length * groups * STATISTICS)
            x, dy, out = (getattr(strides, side + suffix) for suffix in ("", "_dy", "_out"))
            programs = rows * runs * form.head_blocks * form.slot_blocks
            own = SideLayout(x, dy, out, programs, runs, weight.offset, bias.offset, statistics)
            writing[side] = own
            measuring[side] = own._replace(programs=rows * length * groups, runs=length)
            parts |= {f"{side}_weight": weight, f"{side}_bias": bias}
        self._new_scratch = partial(
            torch.empty, self._scratch_size, dtype=binaries.scratch_dtype, device=kind.device
        )

        self.grids: list[int] = []
        self._stages, self._finish = [], None
        angles = strides.positions, strides.cos, strides.sin
        table_length = len(call.operands.cos) if kind.looks_up() else 0
        numbers = *_numbers(call), _cache_layout(call, strides) if kind.entry("slots") else None
        for binary, sides, n in (
            (binaries.measure, measuring, 1),
            (binaries.stage, writing, steps),
        ):
            q, k = sides.get("q", _NO_SIDE), sides.get("k", _NO_SIDE)
            if programs := q.programs + k.programs:
                # Triton's launcher takes a value for each constant too, and ignores it.
                rest = (
                    Layout(q, k, *angles, middle, length, n, table_length),
                    *numbers,
                    None,
                    None,
                    None,
                )
                self._stages.append((self._on_grid(binary, programs), _bare(rest)))
        if names := summed_parameters(kind):
            widths = (prod(getattr(kind.entries, name).shape) for name in names)
            programs = sum(_cdiv(width, sums.columns_of(width)) for width in widths)
            self._finish = self._on_grid(binaries.finish, programs)
            self._parts = _bare(tuple(parts.get(name, _NO_SUMS) for name in names))
            self._summed = [Wanted._fields.index(name) for name in names]

    def __call__(
        self, operands: Arrays, upstream: Arrays | None, results: Arrays, cache: Arrays | None
    ) -> None:
        active = driver.active
        if (index := active.get_current_device()) != self._device.index:
            with torch.cuda.device(self._device):
                return self(operands, upstream, results, cache)
        stream = active.get_current_stream(index)
        paged = (cache[0], cache[1], cache[3]) if cache else (None, None, None)
        given = tensors = (*operands, *(upstream or (None, None)), *results[:2], *paged)
        if self._staged:
            tensors = self._with_copies(given)
        addresses = [x if x is None else x.data_ptr() for x in tensors]
        memory = self._new_scratch() if self._scratch_size else None
        scratch = 0 if memory is None else memory.data_ptr()
        for run, rest in self._stages:
            run(*addresses, scratch, *rest, stream=stream)
        if self._finish:
            gradients = tuple([results[i].data_ptr() for i in self._summed])
            self._finish(scratch, gradients, self._parts, None, None, stream=stream)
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

    def _reserve_sums(self, form: Form, runs: int, is_wanted: bool, per_head: bool) -> sums.Part:
        if not is_wanted:
            return _NO_SUMS
        rows, heads = (runs, form.heads) if per_head else (runs * form.head_blocks, 1)
        return sums.Part(self._reserve(rows * heads * form.dim), rows)

    def _on_grid(self, binary: Any, programs: int) -> Any:
        self.grids.append(programs)
        return binary[programs, 1, 1]


def _cache_layout(call: Call, strides: Pointers) -> CacheLayout:
    assert call.cache is not None
    places = call.cache.k_cache.shape[:-2]
    return CacheLayout(strides.v, strides.slots, strides.v_out, max(1, places[-1]), prod(places))


def _numbers(call: Call) -> tuple[Scalars, Frequencies | ListedFrequencies | None]:
    settings, frequencies = call.settings, None
    if call.operands.positions is not None and call.operands.cos is None:
        frequencies = frequencies_of(settings)
    # A positive eps stays positive in float32.
    least = 2.0**-126 if settings.eps and call.operands.q.dtype != torch.float64 else 0.0
    floor = max(settings.eps**0.5, least)
    return Scalars(
        floor, settings.weight_offset, settings.query_scale, settings.magnitude
    ), frequencies


def _bare(value: Any) -> Any:
    """Triton 3.6's launcher takes several times as long over a named tuple."""
    return tuple(map(_bare, value)) if isinstance(value, tuple) else value


def _groups_to_measure(form: Form) -> int:
    """Of a token, in a launch of their own."""
    if form.fits or not form.normalises:
        return 0
    return 1 if form.whole_projection else form.heads


def _steps(tiling: Tiling, rows: int, length: int) -> int:
    """How many tiles of tokens a program works through. More of them leave fewer partial sums."""
    forms = tiling.forms.values()
    tiles = rows * sum(_cdiv(length, f.tile_tokens) * f.head_blocks * f.slot_blocks for f in forms)
    wanted = min(tiles // tiling.enough_programs, _MOST_SUMMED_STEPS)
    return max(1, wanted, _cdiv(tiles, _MOST_PROGRAMS))


def _cdiv(a: int, b: int) -> int:
    """Triton's own takes microseconds."""
    return -(-a // b)
