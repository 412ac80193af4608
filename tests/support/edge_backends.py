"""NumPy back ends whose arrays lie where a stray or an aligned access would crash."""

import ctypes
import mmap

import numpy as np
from backends import ISAS, NumPy, map_arrays

_PROT_NONE = 0


class Moved(NumPy):
    """Each input and output is copied, with its strides, to the place that `room` gives."""

    examples, writes_out = 40, False

    def wrap(self, x):
        if x.size == 0:
            return x
        first, end = np.lib.array_utils.byte_bounds(x)
        moved = np.ndarray(
            x.shape, x.dtype, self.room(end - first), x.ctypes.data - first, x.strides
        )
        moved[...] = x
        return moved

    def forward(self, **arguments):
        inputs = arguments["x"] if "x" in arguments else (arguments["q"], arguments["k"])
        return super().forward(**arguments, out=map_arrays(np.zeros_like, inputs))


class BeforeGuard(Moved):
    def room(self, size):
        guard = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, guard + mmap.PAGESIZE), np.uint8)
        address, length = (
            ctypes.c_void_p(memory.ctypes.data + guard),
            ctypes.c_size_t(mmap.PAGESIZE),
        )
        assert ctypes.CDLL(None).mprotect(address, length, _PROT_NONE) == 0
        return memory[guard - size : guard]


class AtOddAddress(Moved):
    def room(self, size):
        return np.empty(size + 1, np.uint8)[1:]


EDGE_BACKENDS = [
    kind(name, isa)
    for kind, name in ((BeforeGuard, "numpy-guarded"), (AtOddAddress, "numpy-odd"))
    for isa in ISAS
]
