"""Lowering to the C++ kernel, as a custom call of XLA."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._kernels.cpu import kernel
from ..._spec.call import Settings

TARGET = "qknorm"


@functools.cache
def is_registered() -> bool:
    handler, problem = kernel.xla_handler(), "it was built without jaxlib's headers"
    if handler is not None:
        try:
            jax.ffi.register_ffi_target(TARGET, handler, platform="cpu")
            return True
        except (RuntimeError, ValueError) as error:
            problem = f"this jaxlib refused it ({error})"
    warnings.warn(
        f"qknorm cannot use its CPU kernel in JAX: {problem}. Results are the same, but slower.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def can_call(ctx: Any) -> bool:
    """XLA would gather a custom call's sharded inputs, and an export must run without us."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        whole = all(n == 1 or name in axes.manual_axes for name, n in axes.mesh.shape.items())
    else:
        whole = getattr(axes, "num_devices", 1) == 1
    return whole and not ctx.module_context.lowering_parameters.for_export and is_registered()


def call(
    ctx: Any,
    values: Sequence[Any],
    settings: Settings,
    given: Sequence[bool],
    wanted: Sequence[bool],
) -> Any:
    """`given` and `wanted` mark which arrays of csrc/bindings/xla.cpp come in and go out."""
    *numbers, frequencies, axes = settings
    return jax.ffi.ffi_lowering(TARGET)(
        ctx,
        *values,
        settings=np.array(numbers, float),
        frequencies=np.array(frequencies or (), float),
        axes=np.array(axes or (), np.int64),
        given=_bits(given),
        wanted=_bits(wanted),
    )


def _bits(flags: Sequence[bool]) -> np.int64:
    return np.int64(sum(flag << i for i, flag in enumerate(flags)))
