"""The Triton kernels on tensors that they can read, as `direct` is for the C++ kernel.

Each kind of call is first tried on a small input, against plain tensor code. If the kernel fails
that trial, or fails to compile, its device runs plain code from then on.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..._spec.call import Operands, Results, Settings
from ..._util.memo import Memo
from . import plain, tensors, trial
from .direct import mark_written

_FORWARD = (False,) * 6
_passed: Memo[bool] = Memo()
_failures: dict[torch.device, str] = {}


def forward(settings: Settings, operands: Operands, out: Results | None = None) -> Results:
    results = _attempt(settings, operands, _FORWARD, partial(_forward, settings, operands, out))
    if results is None:
        results = plain.forward(settings, operands)
        return results if out is None else plain.write(out, results)
    return results if out is None else mark_written(out)


def backward(
    settings: Settings, operands: Operands, upstream: Results, wanted: Sequence[bool]
) -> Operands:
    """As `direct.backward`."""
    arguments = settings, operands, upstream, wanted
    found = _attempt(settings, operands, wanted, partial(_backward, *arguments))
    return plain.backward(*arguments) if found is None else found


def why_plain(device: torch.device) -> str | None:
    """Why this GPU runs plain code, or None if nothing so far says that it must."""
    return tensors.WHY_NO_TRITON or _failures.get(device)


def new_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _forward(settings: Settings, operands: Operands, out: Results | None = None) -> Results:
    from ..._kernels.triton import launch

    q, k = operands[:2]
    out = out or (new_like(q), None if k is None else new_like(k))
    launch.forward(settings, operands, out)
    return out


def _backward(
    settings: Settings, operands: Operands, upstream: Results, wanted: Sequence[bool]
) -> Operands:
    from ..._kernels.triton import launch

    dq, dk = (new_like(operands[i]) if wanted[i] else None for i in range(2))
    return dq, dk, *launch.backward(settings, operands, upstream, (dq, dk), wanted)


def _attempt(
    settings: Settings, operands: Operands, wanted: Sequence[bool], run: Callable[[], Any]
) -> Any:
    """What `run` gives, or None if plain code must stand in. Then nothing has been written."""
    q = operands[0]
    if why_plain(q.device):
        return None
    kind = trial.kind_of(settings, operands, wanted)
    with torch.cuda.device_of(q):  # Triton launches on the current device, and on its stream
        try:
            if kind not in _passed:
                if _is_capturing(q):  # a trial waits for the device, which a capture forbids
                    return None
                trial.run(kind, _forward, _backward)
                _passed[kind] = True
            return run()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compilers, driver and launcher share no base class
            _give_up(q.device, error)
            return None


def _is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _give_up(device: torch.device, error: BaseException) -> None:
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    reason = f"the Triton kernel failed ({type(error).__name__}: {last_line})"
    if _failures.setdefault(device, reason) is reason:
        message = f"qknorm runs plain tensor code on {device}, which is slower, since {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
