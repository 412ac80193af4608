"""Planning a call's launches on a GPU.

Each kind of call is compiled once, and those binaries are first tried against plain tensor code. A
kind that fails either step runs plain code from then on. No other error changes anything.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..._kernels.cpu import kernel
from ..._kernels.triton.kinds import Kind, kind_of
from ..._kernels.triton.layout import CACHES, placement_of
from ..._spec.call import Call
from . import self_test

if TYPE_CHECKING:
    from ..._kernels.triton.binaries import Binaries

# Never emptied in use: a CUDA graph may hold any binary that has run.
_outcomes: dict[Kind, "Binaries | str"] = {}


class Unusable(Exception):
    """The kernels cannot run a call. The message says why."""


def plan(call: Call) -> Callable[..., None]:
    """The `launch` of a `PreparedCall`."""
    from ..._kernels.triton.launch import Launch

    kind = kind_of(call)
    has_room = call.cache is not None and call.cache.k_cache.numel() > 0
    if has_room and any(name in CACHES for name in placement_of(kind, call).staged):
        raise Unusable("a cache's channels are not adjacent, or its rows are not aligned")
    with torch.cuda.device_of(call.operands.q):  # Triton compiles for the current device
        if kind not in _outcomes:
            if _is_capturing(call.operands.q):  # which forbids waiting for a self-test
                raise Unusable("a CUDA graph is capturing a kind of call that was not warmed up")
            _outcomes.setdefault(kind, _compile_and_test(kind))
        if isinstance(outcome := _outcomes[kind], str):
            raise Unusable(outcome)
        return Launch(outcome, call)


def forget() -> None:
    """Compile, test and plan afresh."""
    _outcomes.clear()
    kernel.clear_cache()


def _is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _compile_and_test(kind: Kind) -> "Binaries | str":
    from ..._kernels.triton.binaries import binaries_of

    failure = "did not compile"
    try:
        binaries = binaries_of(kind)
        failure = "failed its self-test"
        self_test.run(binaries)
    except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
        raise  # these say nothing of the kernel
    except Exception as error:  # Triton's compilers, driver and launcher share no base class
        if "out of memory" in str(error).lower():  # as the driver says, when it loads a binary
            raise torch.OutOfMemoryError(f"while loading a Triton kernel: {error}") from error
        return f"the Triton kernel {failure} ({_summary(error)})"
    return binaries


def _summary(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
