"""Every way to run the op, behind one interface that takes and gives NumPy arrays.

A new back end adds a class and an entry in `BACKENDS` of conftest.py.
"""

import contextlib
from dataclasses import replace

import ml_dtypes
import numpy as np

import qknorm
from qknorm._kernels.calls import PreparedCall
from qknorm._kernels.cpu import kernel
from qknorm._spec import ndarrays
from qknorm._spec.call import Operands, rms_norm_settings
from qknorm._spec.validate import check_qk_norm

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]
DTYPES = [np.dtype("float32"), BF16, np.dtype("float16"), np.dtype("float64")]
DIFFERENTIABLE = ("q", "k", "q_weight", "k_weight", "q_bias", "k_bias")


def map_arrays(function, value):
    """Apply `function` to each array in a call's arguments or results."""
    if isinstance(value, dict):
        return {name: map_arrays(function, x) for name, x in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(map_arrays(function, x) for x in value)
    if isinstance(value, qknorm.RopeTable):
        return replace(value, **map_arrays(function, {"cos": value.cos, "sin": value.sin}))
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    return function(value) if is_array else value


def call_op(arguments):
    """Whichever of the op's functions these arguments are for. Always gives a pair."""
    if "slots" in arguments:
        return qknorm.qk_norm_into_cache(**arguments), None
    return (qknorm.rms_norm(**arguments), None) if "x" in arguments else qknorm.qk_norm(**arguments)


def differentiable(arguments):
    return [name for name in (*DIFFERENTIABLE, "x", "weight") if arguments.get(name) is not None]


def aligned_nans(like):
    """On a cache line, as a front end's own results are, so that large ones bypass the cache."""
    memory = np.empty(like.nbytes + 64, np.uint8)
    x = np.ndarray(like.shape, like.dtype, memory, -memory.ctypes.data % 64)
    x[...] = np.nan
    return x


class Backend:
    examples = 120  # of each property test
    writes_out = True

    def __init__(self, name, isa=None):
        self.name, self.isa = name if isa is None else f"{name}-{isa}", isa

    def __repr__(self):
        return self.name

    @contextlib.contextmanager
    def active(self):
        before = kernel.selected_isa()
        kernel.select_isa(self.isa or before)
        try:
            with self.context():
                yield
        finally:
            kernel.select_isa(before)

    def context(self):
        return contextlib.nullcontext()

    def forward(self, **arguments):
        with self.active():
            return map_arrays(self.unwrap, call_op(map_arrays(self.wrap, arguments)))

    def gradients(self, upstream, **arguments):
        """The gradient of each differentiable argument, by name."""
        with self.active():
            found = self.differentiate(*map_arrays(self.wrap, (arguments, upstream)))
            return map_arrays(self.unwrap, found)


class NumPy(Backend):
    wrap = unwrap = staticmethod(lambda x: x)

    def differentiate(self, arguments, upstream):
        """NumPy has no autograd, so this calls the kernel's backward pass itself."""
        get = arguments.get
        if "x" in arguments:
            names = ("x", "", "weight", "", "", "")
            operands = Operands(*map(get, names))
            settings = rms_norm_settings(get("eps", 1e-6), get("weight_offset", 1.0))
        else:
            names, rope = DIFFERENTIABLE, get("rope")
            table = getattr(rope, "cos", None), getattr(rope, "sin", None)
            operands = Operands(*map(get, names), get("positions"), *table)
            norm = get("norm", qknorm.Norm())
            settings = check_qk_norm(ndarrays, operands, rope, get("query_scale", 1.0), norm)
        found = map_arrays(lambda x: self.wrap(aligned_nans(x)), operands[:6])
        allocators = tuple(None if x is None else lambda x=x: x for x in found)
        kernel.run(operands, None, upstream, PreparedCall(settings, allocators), 0)
        return {name: x for name, x in zip(names, found, strict=True) if x is not None}


ISAS = kernel.supported_isas()
NUMPY_KERNELS = [NumPy("numpy", isa) for isa in ISAS]
