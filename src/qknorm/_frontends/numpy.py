"""NumPy arrays."""

from functools import partial

import numpy as np

from .._kernels.calls import Allocator, PreparedCall
from .._kernels.cpu import kernel
from .._spec.call import Arrays, Call, Operands, Options
from .._spec.ndarrays import array_kind as array_kind
from .._spec.ndarrays import device_of as device_of
from .._spec.ndarrays import is_array as is_array
from .._spec.outputs import Layout
from .._spec.settings import Array

_ALIGNMENT = 64  # a cache line, which streaming stores need
_ALIGN_FROM_BYTES = 1 << 16


def layout_of(array: Array) -> Layout:
    address, read_only = array.__array_interface__["data"]
    return Layout(address, array.strides, array.itemsize, "read-only" if read_only else None)


def lookup_and_run(
    operands: Arrays, out: Arrays | None, options: Options, cache: Arrays | None
) -> Arrays | None:
    return kernel.lookup_and_run(operands, out, None, options, False, 0, cache)


def operands_of(arrays: Arrays) -> Operands:
    return Operands(*arrays)


def run(call: Call, options: Options | None) -> Arrays:
    operands, out, cache = call.operands, call.out, call.cache
    makes_k = operands.k is not None and cache is None
    allocators = _allocator(operands.q), _allocator(operands.k) if makes_k else None
    prepared = PreparedCall(call.settings, allocators, cache_settings=call.cache_settings)
    if options is not None:
        kernel.store(operands, out, None, options, False, prepared, cache)
    out_arrays, cache_arrays = out and _as_ndarrays(out), cache and _as_ndarrays(cache)
    results = kernel.run(_as_ndarrays(operands), out_arrays, None, prepared, 0, cache_arrays)
    return out or results


def _as_ndarrays(arrays: Arrays) -> Arrays:
    """The kernel reads no subclass, such as memmap."""
    return tuple(x if x is None else np.asarray(x) for x in arrays)


def _allocator(x: Array) -> Allocator:
    if x.nbytes < _ALIGN_FROM_BYTES:
        return partial(np.empty, x.shape, x.dtype)
    return partial(_aligned, x.shape, x.dtype, x.nbytes)


def _aligned(shape: tuple[int, ...], dtype: np.dtype, size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
