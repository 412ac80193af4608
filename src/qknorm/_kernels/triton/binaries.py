"""Compiling a kind of call, once.

Triton's just-in-time launcher would compile again for each value that is 1, a multiple of 16 or of
another width. So each argument's type is declared here, with just what `layout` guarantees.
"""

from math import prod
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.language.target_info import cuda_capability_geq
from triton.runtime import driver

from . import kernels, sums
from .arguments import Grid, Numbers, Pointers, Strides
from .frequencies import frequencies_of
from .kinds import Kind
from .layout import UNSTRIDED
from .tiling import Tiling, tiling_of

_FLOAT_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Binaries(NamedTuple):
    kind: Kind
    tiling: Tiling
    scratch_dtype: torch.dtype
    # Triton's compiled kernels, or None for one that is not needed.
    measure: Any
    stage: Any
    weight_gradients: Any


class Declared:
    """An argument that is known only at the launch. Any other is compiled in."""

    def __init__(self, type: str, multiple_of: int = 1) -> None:
        self.type, self.multiple_of = type, multiple_of


def binaries_of(kind: Kind) -> Binaries:
    """Compile for the current device, and load there."""
    tiling, real = tiling_of(kind), torch.promote_types(kind.entries.q.dtype, torch.float32)
    scratch = _pointer(real, 16 // real.itemsize)
    arguments = *_arguments(kind, scratch, real), *map(tiling.sides.get, "qkv")
    measure = stage = gradients = None
    if not all(side.fits for side in tiling.sides.values()):
        measure = _compile(kernels.stage, (*arguments, "measure"), tiling.threads)
    if tiling.sides:
        job = "backward" if kind.wanted else "into_cache" if kind.cache else "forward"
        stage = _compile(kernels.stage, (*arguments, job), tiling.threads)
    if summed := [getattr(kind.entries, name) for name in kind.summed_parameters()]:
        pointers = tuple(_pointer(entry.dtype, 1) for entry in summed)
        parts = ((Declared("i64", 16), Declared("i64")),) * len(summed)
        widths = tuple(prod(entry.shape) for entry in summed)
        arguments = scratch, pointers, parts, widths, tuple(map(sums.columns_of, widths))
        gradients = _compile(sums.qknorm_weight_gradients, arguments, sums.THREADS)
    return Binaries(kind, tiling, real, measure, stage, gradients)


def _type_of(dtype: torch.dtype) -> str:
    """The kernels take float8 as bytes."""
    sign = "i" if dtype.is_signed and not dtype.is_floating_point else "u"
    return _FLOAT_TYPES.get(str(dtype).removeprefix("torch."), f"{sign}{8 * dtype.itemsize}")


def _pointer(dtype: torch.dtype, alignment: int) -> Declared:
    return Declared(f"*{_type_of(dtype)}", alignment * dtype.itemsize)


def _arguments(kind: Kind, scratch: Declared, real: torch.dtype) -> tuple[Any, ...]:
    count, size, offset = Declared("u32"), Declared("i64"), Declared("i64", 16)
    number, small = Declared(_type_of(real)), Declared("i32")
    pointers, strides = [], []
    for name in Pointers._fields:
        entry, alignment = kind.entry(name), kind.alignment(name)
        pointers.append(entry and _pointer(entry.dtype, alignment))
        stride = Declared("i64", alignment)
        strides.append(Strides(*[stride] * 4) if entry and name not in UNSTRIDED else None)
    grid = Grid(count, size, count, small, count, small, size, size, size)
    numbers = Numbers(number, number, number, size, offset, offset, offset)
    frequencies = None
    if kind.computes_angles():
        frequencies = _unsigned(frequencies_of(kind.settings))._replace(magnitude=number)
    sides = tuple(numbers if side in kind.sides() else None for side in "qkv")
    return Pointers(*pointers), scratch, Pointers(*strides), grid, sides, frequencies


def _unsigned(like: Any) -> Any:
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(map(_unsigned, like))
    return Declared("u64")


def _is_declared(argument: Any) -> bool:
    nested = isinstance(argument, tuple) and any(map(_is_declared, argument))
    return nested or isinstance(argument, Declared)


def _compile(kernel: Any, arguments: tuple[Any, ...], threads: int) -> Any:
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
        "launch_pdl": cuda_capability_geq(9),
    }
    binary = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)
    binary[1, 1, 1]  # which loads it
    return binary
