"""Handing the probe to a port as its framework's arrays, and taking the outputs back."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from ..._spec.settings import Array
from ..._util.dtypes import numpy_dtype
from ..._util.extras import require
from ..._util.values import choice, type_name
from .probe import Probe

Port: TypeAlias = Callable[[Array, Array, Array, Array, Array], Any]
FRAMEWORKS = ("numpy", "torch", "jax")


def call_port(fn: Port, probe: Probe, framework: str) -> tuple[Array, Array]:
    """The port gets copies, so it may work in place."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, but got {type_name(fn)}")
    choice("framework", framework, FRAMEWORKS)
    given = {name: _convert(x, framework, probe.dtype) for name, x in probe.arrays.items()}
    try:
        with require("torch", "torch").no_grad() if framework == "torch" else nullcontext():
            outputs = fn(*map(given.get, ("q", "k", "q_weight", "k_weight", "positions")))
    except Exception as error:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in probe.arrays.items())
        error.add_note(
            f"The port was called with {framework} arrays in {probe.dtype}: {shapes}, "
            f"with positions up to {probe.arrays['positions'].max()}."
        )
        raise
    if not isinstance(outputs, (tuple, list)) or len(outputs) != 2:
        got = f"{len(outputs)} values" if isinstance(outputs, (tuple, list)) else type_name(outputs)
        raise TypeError(f"the port must return the pair (q, k), but returned {got}")
    return _to_numpy("q", outputs[0], probe), _to_numpy("k", outputs[1], probe)


def _convert(x: Array, framework: str, dtype: str) -> Array:
    if x.dtype.kind == "i":
        dtype = "int32" if framework == "jax" else "int64"
    if framework == "torch":
        torch = require("torch", "torch")
        return torch.tensor(x, dtype=getattr(torch, dtype))
    if framework == "jax":
        jax = require("jax", "jax")
        if dtype == "float64" and not jax.config.jax_enable_x64:
            raise ValueError("dtype is float64, which JAX has only with JAX_ENABLE_X64=1")
        return jax.numpy.array(x, dtype)
    return x.astype(numpy_dtype(dtype))


def _to_numpy(name: str, x: Array, probe: Probe) -> Array:
    dtype = getattr(x, "dtype", None)
    if "float" not in str(dtype):
        got = type_name(x) if dtype is None else f"dtype {dtype}"
        raise TypeError(f"the port must return {name} as an array of floats, but returned {got}")
    if tuple(x.shape) != (shape := probe.arrays[name].shape):
        raise ValueError(
            f"the port's {name} has shape {tuple(x.shape)}, but must keep its input's shape "
            f"[B, T, heads, head_dim] = {shape}"
        )
    return np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x).astype(np.float64)
