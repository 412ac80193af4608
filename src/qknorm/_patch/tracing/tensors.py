"""Fake tensors for real ones, their layouts, and which functions are operations on tensors."""

import re
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ..hooks import origin
from .private import is_builtin_operator, number_of
from .proxy import ARITHMETIC, Call
from .script import Script

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
STATEFUL = re.compile(
    "rand|dropout|attention|bernoulli|nomial|normal$|poisson|rrelu|gumbel|(batch|instance)_norm"
)
"""The operations that draw random numbers, or keep running statistics."""

_OPERATOR_MODULES = ("torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._linalg")
_WRITES = ("setitem", "delitem", *[f"i{name}" for name in ARITHMETIC])


def is_operator(function: Any) -> bool:
    if type(function) not in (FunctionType, BuiltinFunctionType) or function.__name__[0] == "_":
        return False
    is_einops = origin(function) == "einops.einops"
    return is_einops or origin(function) in _OPERATOR_MODULES or is_builtin_operator(function)


def writes(call: Call) -> bool:
    return call.name.endswith("_") or call.name in _WRITES or call.kwargs.get("out") is not None


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(map(number_of, x.shape))


def layout_of(x: Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory, without those that are broadcast or of length 1."""
    strides = [number_of(stride) for stride in x.stride()]
    axes = [axis for axis, size in enumerate(shape_of(x)) if size > 1 and strides[axis]]
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def order_of(x: Tensor) -> tuple[int, ...]:
    """All of its axes in that order. The others keep their places."""
    layout = layout_of(x)
    ordered = iter(layout)
    return tuple(next(ordered) if axis in layout else axis for axis in range(x.ndim))


def stand_in(x: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """An empty tensor of that shape, with the dtype and layout of `x`."""
    layout = layout_of(x)
    sizes = [size if axis in layout or not size else 1 for axis, size in enumerate(shape)]
    dense = torch.empty_permuted(sizes, order_of(x), dtype=x.dtype, device=device)
    return dense if sizes == list(shape) else dense.expand(*shape)


def guard_layout(script: Script, name: str, x: Tensor) -> None:
    """Its sizes have guards already. With one axis above 1, no result's layout depends on it."""
    if sum(size > 1 for size in x.shape) < 2:
        return
    layout, strides = layout_of(x), script.assign(f"{name}.stride()")
    if layout:
        script.guard(" >= ".join([*[f"{strides}[{axis}]" for axis in layout], "1"]))
    for axis, size in enumerate(x.shape):
        if size > 1 and axis not in layout:
            script.guard(f"{strides}[{axis}] == 0")


def covers(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether it holds each value of the other, so that a cast to it rounds nothing."""
    return dtype == other or torch.promote_types(dtype, other) == dtype
