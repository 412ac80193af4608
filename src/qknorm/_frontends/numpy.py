"""NumPy arrays."""

from functools import partial

import numpy as np

from .._kernels.cpu import Maker, Recipe, kernel
from .._spec.call import Operands, Options, Results, Settings
from .._spec.ndarrays import array_kind, device_of, is_array
from .._spec.outputs import Layout
from .._spec.settings import Array

__all__ = ["array_kind", "device_of", "is_array", "layout_of", "repeat", "run"]

_ALIGNMENT = 64  # a cache line, which streaming stores need
_ALIGN_FROM_BYTES = 1 << 16


def layout_of(array: Array) -> Layout:
    address, read_only = array.__array_interface__["data"]
    return Layout(address, array.strides, array.itemsize, not read_only)


def repeat(operands: Operands, out: Results | None, options: Options) -> Results | None:
    return kernel.forward(operands, out, options, 0, False, None)


def run(
    settings: Settings, operands: Operands, out: Results | None, options: Options | None
) -> Results:
    recipe = Recipe(settings, tuple(None if x is None else _maker(x) for x in operands[:2]))
    if kernel.can_read(operands + (out or ())):
        return kernel.forward(operands, out, options, 0, False, recipe)
    # Subclasses, such as memmap.
    q_out, k_out, *plain = (
        x if x is None else np.asarray(x) for x in (out or (None, None)) + operands
    )
    results = kernel.forward(tuple(plain), out and (q_out, k_out), None, 0, False, recipe)
    return out or results


def _maker(x: Array) -> Maker:
    if x.nbytes < _ALIGN_FROM_BYTES:
        return partial(np.empty, x.shape, x.dtype)
    return partial(_aligned, x.shape, x.dtype, x.nbytes)


def _aligned(shape: tuple[int, ...], dtype: np.dtype, size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
