"""The C++ kernel on tensors that it can read, with nothing in between."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, get_num_threads
from torch._C import _increment_version

from ..._kernels.cpu import Maker, Recipe, kernel
from ..._spec.call import Operands, Options, Results, Settings


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# torch.compile's own allocator skips the dispatcher, and takes half the time. It is not public.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty_strided)


def _maker(x: Tensor) -> Maker:
    """What allocates a contiguous tensor like `x`."""
    strides = [1]
    for size in x.shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return partial(_allocate, tuple(x.shape), tuple(strides[::-1]), x.dtype)


def mark_written(out: Results, *operands: Tensor) -> Results:
    _increment_version(out[:1] if out[1] is None else out)
    return out


def forward(
    settings: Settings,
    operands: Operands,
    out: Results | None = None,
    options: Options | None = None,
    attach: Callable[..., Results] | None = None,
) -> Results:
    """`attach(results, *operands)` joins the results to the graph, if gradients are needed."""
    if out is None:
        makers = tuple(None if x is None else _maker(x) for x in operands[:2])
        recipe = Recipe(settings, makers, attach)
    else:
        recipe = Recipe(settings, (), mark_written)
    return kernel.forward(operands, out, options, get_num_threads(), attach is not None, recipe)


def backward(
    settings: Settings,
    operands: Operands,
    upstream: Results,
    wanted: Sequence[bool],
    options: Options | None = None,
) -> Operands:
    """The gradients of the first six operands. A side whose own is not wanted is skipped."""
    makers = tuple(_maker(x) if w else None for x, w in zip(operands, wanted, strict=False))
    return kernel.backward(operands, upstream, options, get_num_threads(), Recipe(settings, makers))
