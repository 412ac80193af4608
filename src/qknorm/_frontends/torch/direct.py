"""A kernel on tensors that it can read, with nothing in between."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, get_num_threads

from ..._kernels.calls import Allocator, PreparedCall
from ..._kernels.cpu import kernel
from ..._spec.call import Arrays, Call, Options
from .private import empty_strided_cpu, increment_version


def run(
    call: Call,
    options: Options | None = None,
    attach: Callable[..., Arrays] | None = None,
    launch: Callable[..., None] | None = None,
) -> Arrays:
    """The results, or the gradients in the order of `Wanted`. Without `launch`, on the CPU."""
    settings, operands, out, upstream, wanted, cache = call
    allocators: tuple[Allocator | None, ...] = ()
    if out is None:
        made = zip(operands, wanted or (True, operands.k is not None and not cache), strict=False)
        allocator = _on_cpu if launch is None else _on_gpu
        allocators = tuple(allocator(x) if is_made else None for x, is_made in made)
    prepared = PreparedCall(settings, allocators, _mark_written if out or cache else attach, launch)
    if options is not None:
        kernel.store(operands, out, upstream, options, attach is not None, prepared, cache)
    return kernel.run(operands, out, upstream, prepared, get_num_threads(), cache)


def _on_gpu(x: Tensor) -> Allocator:
    return partial(torch.empty, *x.shape, dtype=x.dtype, device=x.device)  # a tuple is slower


def _on_cpu(x: Tensor) -> Allocator:
    """For a contiguous tensor like `x`."""
    strides = [1]
    for size in x.shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    # torch.compile's own allocator skips the dispatcher, and takes half the time.
    return partial(empty_strided_cpu, tuple(x.shape), tuple(strides[::-1]), x.dtype)


def _mark_written(out: Arrays, *operands: Tensor) -> Arrays:
    increment_version(out[:1] if out[1] is None else out)
    return out
