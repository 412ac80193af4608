"""Compiling a kind of call, once.

Triton's just-in-time launcher would compile again for each value that is 1, a multiple of 16 or of
another width. So each argument's type is declared here, with just what `layout` guarantees.
"""

from math import prod
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime import driver

from ..._spec.call import Wanted
from . import kernels, sums
from .arguments import CacheLayout, Layout, Pointers, Scalars, SideLayout, Strides
from .frequencies import frequencies_of
from .kinds import Kind
from .tiling import Tiling, Tuning, tiling_of

_FLOAT_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Binaries(NamedTuple):
    kind: Kind
    tiling: Tiling
    scratch_dtype: torch.dtype
    # Triton's compiled kernels, or None for one that is not needed.
    measure: Any
    stage: Any
    finish: Any


class Declared:
    """An argument that is known only at the launch. Any other is compiled in."""

    def __init__(self, type: str, multiple_of: int = 1) -> None:
        self.type, self.multiple_of = type, multiple_of


def binaries_of(kind: Kind, tuning: Tuning | None = None) -> Binaries:
    """Compile for the current device, and load there."""
    tiling, real = tiling_of(kind, tuning), torch.promote_types(kind.entries.q.dtype, torch.float32)
    forms, scratch = tiling.forms, _pointer(real, 16 // real.itemsize)
    entries = {name: kind.entry(name) for name in Pointers._fields}
    pointers = [x and _pointer(x.dtype, kind.alignment(name)) for name, x in entries.items()]
    arguments = *pointers, scratch, *_numbers(kind, real), forms.get("q"), forms.get("k")
    measure = stage = finish = None
    if any(form.normalises and not form.fits for form in forms.values()):
        measure = _compile(kernels.stage, (*arguments, True), tiling.threads)
    if forms:
        stage = _compile(kernels.stage, (*arguments, False), tiling.threads, tiling.registers)
    if summed := [getattr(kind.entries, name) for name in summed_parameters(kind)]:
        gradients = tuple(_pointer(entry.dtype, 1) for entry in summed)
        parts = (sums.Part(Declared("i64", 16), Declared("i64")),) * len(summed)
        widths = tuple(prod(entry.shape) for entry in summed)
        columns = tuple(map(sums.columns_of, widths))
        finish = _compile(sums.finish, (scratch, gradients, parts, widths, columns), sums.THREADS)
    return Binaries(kind, tiling, real, measure, stage, finish)


def summed_parameters(kind: Kind) -> list[str]:
    """The weights and biases whose gradients `finish` writes."""
    wanted = zip(Wanted._fields, kind.wanted or (), strict=False)
    names = [name for name, is_wanted in wanted if is_wanted and name not in ("q", "k")]
    return [name for name in names if 0 not in getattr(kind.entries, name).shape]


def _type_of(dtype: torch.dtype) -> str:
    integer = f"{'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"
    return _FLOAT_TYPES.get(str(dtype).removeprefix("torch."), integer)


def _pointer(dtype: torch.dtype, alignment: int) -> Declared:
    return Declared(f"*{_type_of(dtype)}", alignment * dtype.itemsize)


def _numbers(kind: Kind, real: torch.dtype) -> tuple[Layout, Scalars, Any, CacheLayout | None]:
    count, size, offset = Declared("i32"), Declared("i64"), Declared("i64", 16)

    def strides(pointer: str) -> Strides:
        return Strides(*[Declared("i64", kind.alignment(pointer))] * len(Strides._fields))

    def side(name: str) -> SideLayout:
        x = strides(name)
        return SideLayout(x, x, x, count, count, offset, offset, offset)

    positions, cos, sin = map(strides, ("positions", "cos", "sin"))
    layout = Layout(side("q"), side("k"), positions, cos, sin, count, size, count, size)
    frequencies = cache = None
    if kind.entries.positions is not None and not kind.looks_up():
        frequencies = _unsigned(frequencies_of(kind.settings))
    if kind.entry("slots") is not None:
        cache = CacheLayout(strides("v"), strides("slots"), strides("v_out"), size, size)
    return layout, Scalars(*[Declared(_type_of(real))] * len(Scalars._fields)), frequencies, cache


def _unsigned(like: Any) -> Any:
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(map(_unsigned, like))
    return Declared("u64")


def _is_declared(argument: Any) -> bool:
    nested = isinstance(argument, tuple) and any(map(_is_declared, argument))
    return nested or isinstance(argument, Declared)


def _compile(
    kernel: Any, arguments: tuple[Any, ...], threads: int, registers: int | None = None
) -> Any:
    constants, attributes = {}, {}

    def type_at(path: tuple[int, ...], argument: Any) -> Any:
        if not _is_declared(argument):
            constants[path] = argument
            return "constexpr"
        if isinstance(argument, tuple):
            types = (type_at((*path, i), item) for i, item in enumerate(argument))
            return getattr(argument, "_make", tuple)(types)
        attributes[path] = [["tt.divisibility", argument.multiple_of]]
        return argument.type

    signature = dict(zip(kernel.arg_names, type_at((), arguments), strict=True))
    target = driver.active.get_current_target()
    # Only the source's own `fma`s are fused. The compiler's choice could differ from one place of a
    # tile to the next, and a token's bits with it.
    options = {
        "num_warps": threads // target.warp_size,
        "num_stages": 1,
        "enable_fp_fusion": False,
        "maxnreg": registers,
    }
    binary = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)
    binary[1, 1, 1]  # which loads it
    return binary
