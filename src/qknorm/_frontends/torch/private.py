"""Each name of PyTorch's that qknorm uses and that is not public. Any release may drop one.

Importing a name from here looks it up. If it is gone, its public stand-in is used, or else an
`ImportError` says what is missing.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS = {
    "core_library": "torch._C:__file__",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "increment_version": "torch._C:_increment_version",
    "is_tracing": "torch._C:_is_tracing",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "forward_ad_level": "torch.autograd.forward_ad:_current_level",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    "all_reduce": "torch.distributed._functional_collectives:all_reduce",
    "wait_tensor": "torch.distributed._functional_collectives:wait_tensor",
}


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


STAND_INS: dict[str, Any] = {  # each is slower
    "empty_strided_cpu": _empty_strided,
    "increment_version": torch.autograd.graph.increment_version,
    "is_tracing": torch.jit.is_tracing,
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        if name in STAND_INS:
            return STAND_INS[name]
        raise ImportError(
            f"qknorm needs {PATHS[name].replace(':', '.')}, which PyTorch {torch.__version__} "
            "does not have: install PyTorch 2.10 to 2.14, or a newer qknorm"
        ) from error


__getattr__("forward_ad_level")  # it changes, so it cannot be imported


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def run_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
