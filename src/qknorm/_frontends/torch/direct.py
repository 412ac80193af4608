"""A kernel on tensors that it can read, with nothing in between."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._kernels.calls import Allocator, PreparedCall
from ..._kernels.cpu import kernel
from ..._spec.call import Arrays, Call, Options
from .private import RecordFunction, empty_strided_cpu, increment_version, is_profiling


def run(
    call: Call,
    options: Options | None = None,
    attach: Callable[..., Arrays] | None = None,
    launch: Callable[..., None] | None = None,
) -> Arrays:
    """The results, or the gradients in the order of `Wanted`. Without `launch`, on the CPU."""
    settings, operands, out, upstream, wanted, cache, cache_settings = call
    allocators: tuple[Allocator | None, ...] = ()
    if out is None:
        made = zip(operands, wanted or (True, operands.k is not None and not cache), strict=False)
        allocator = _on_cpu if launch is None else _on_gpu
        allocators = tuple(allocator(x) if is_made else None for x, is_made in made)
    after = _mark_written if out or cache else attach
    prepared = PreparedCall(settings, allocators, after, launch, cache_settings)
    if options is not None:
        kernel.store(operands, out, upstream, options, attach is not None, prepared, cache)
    with _event(upstream, cache):
        return kernel.run(operands, out, upstream, prepared, get_num_threads(), cache)


def lookup_and_run(
    operands: Arrays,
    out: Arrays | None,
    upstream: Arrays | None,
    options: Options,
    grad_enabled: bool,
    threads: int,
    cache: Arrays | None = None,
) -> Arrays | None:
    """The extension's own, with an event for a profiler."""
    key = operands, out, upstream, options, grad_enabled
    if is_profiling() and kernel.is_stored(*key, cache):
        with _event(upstream, cache):
            return kernel.lookup_and_run(*key, threads, cache)
    return kernel.lookup_and_run(*key, threads, cache)


def _event(upstream: Arrays | None, cache: Arrays | None) -> Any:
    """It has the name of the GPU's kernel."""
    name = "backward" if upstream else "into_cache" if cache else "forward"
    return RecordFunction(f"qknorm_{name}")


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
