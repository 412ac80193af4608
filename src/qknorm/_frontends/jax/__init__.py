"""JAX arrays: the C++ kernel through XLA's FFI on the CPU, and plain `jax.numpy` elsewhere."""

import functools
import sys
from typing import Any, NoReturn

import jax
import numpy as np

from ..._spec import ndarrays
from ..._spec.call import Arrays, Call, Operands, Options, Results, Settings
from ..._spec.settings import Array, register_table_with_jax
from ..._spec.validate import INTEGERS, check_positions
from . import plain, primitives

register_table_with_jax()


def array_kind() -> str:
    return "a JAX array"


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array)


def device_of(array: Array) -> None:
    """JAX moves arrays itself where it may, and otherwise says why not."""


def layout_of(array: Array) -> NoReturn:
    raise ValueError(
        "out= does not work with JAX, whose arrays cannot change, nor does qk_norm_into_cache: "
        "call qk_norm without out="
    )


def operands_of(arrays: Arrays) -> Operands:
    given = Operands(*arrays)
    if ndarrays.is_array(given.positions) and str(given.positions.dtype) in INTEGERS:
        check_positions(given.positions)  # before JAX cuts them to 32 bits
    return Operands(*map(_as_jax, given))


def _as_jax(x: Array) -> Array:
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(x, nnx.Variable):
        x = x[...]
    return jax.numpy.asarray(x) if ndarrays.is_array(x) else x


def lookup_and_run(
    operands: Arrays, out: Arrays | None, options: Options, cache: Arrays | None
) -> None:
    """Under `jit` a call is validated only once anyway."""


def run(call: Call, options: Options | None) -> Results:
    positions = call.operands.positions
    known = positions is not None and not isinstance(positions, jax.core.Tracer)
    if known and all(device.platform == "cpu" for device in positions.devices()):
        length = None if call.operands.cos is None else call.operands.cos.shape[0]
        for shard in positions.addressable_shards:
            check_positions(np.asarray(shard.data), length)
    return _run(call.settings, call.operands)


@functools.partial(jax.jit, static_argnums=0)
def _run(settings: Settings, operands: Operands) -> Results:
    given = [x for x in operands if x is not None]
    # Inside shard_map, all that goes into a primitive must vary over the same mesh axes.
    axes = frozenset().union(*map(_varying, given))
    if any(x.size == 0 or jax.typeof(x).sharding.mesh.explicit_axes for x in given) or any(
        x is not None and _varying(x) != axes for x in (operands.q, operands.k)
    ):
        return plain.forward(settings, operands)
    varied = (x if x is None else _vary(x, axes - _varying(x)) for x in operands)
    return primitives.forward(settings, Operands(*varied))


def _varying(x: Array) -> frozenset[Any]:
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _vary(x: Array, axes: frozenset[Any]) -> Array:
    return jax.lax.pcast(x, tuple(sorted(axes, key=str)), to="varying") if axes else x
