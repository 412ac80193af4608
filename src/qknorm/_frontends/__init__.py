"""One module for each framework. A framework is looked at only once the user has imported it."""

import importlib
import sys
from typing import Any, Protocol

from numpy import ndarray

from .._spec.call import Arrays, Call, Operands, Options
from .._spec.outputs import WritingFramework
from .._util.values import type_name
from . import numpy as numpy

_package = sys.modules[__name__]


class Frontend(WritingFramework, Protocol):
    def lookup_and_run(
        self, operands: Arrays, out: Arrays | None, options: Options, cache: Arrays | None, /
    ) -> Any:
        """The results, if a call just like this one has been stored. Otherwise None."""

    def operands_of(self, arrays: Arrays, /) -> Operands:
        """With any that the framework's own functions would convert made its arrays."""

    def run(self, call: Call, options: Options | None, /) -> Arrays:
        """Run a valid call. With `options`, it may be stored in the cache."""


def frontend_of(name: str, array: object) -> Frontend:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        is_dtensor = type(array) is not torch.Tensor and type(array).__name__ == "DTensor"
        return _package.dtensor if is_dtensor else _package.torch
    if isinstance(array, ndarray):
        return numpy
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(array, jax.Array):
        return _package.jax
    raise TypeError(f"{name} must be a NumPy, PyTorch or JAX array, but got {type_name(array)}")


# Loading on attribute access is quick once done, and torch.compile can follow it.
def __getattr__(name: str) -> Any:
    if name in ("torch", "dtensor", "jax"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
