"""Which devices have a kernel, with the versions that are installed."""

import os
import re
from functools import cache

import torch

from ..._kernels.cpu import kernel
from .fallback import REQUESTED
from .private import run_while_compiling
from .tensors import ORDINARY

GPU_TYPE = "cuda"  # PyTorch's name for ROCm devices too
OLDEST = {"PyTorch": (2, 10), "Triton": (3, 6)}


def _why_too_old(package: str, version: str) -> str | None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST[package]:
        return None
    return "{} {} is older than {}.{}".format(package, version, *OLDEST[package])


def _is_plain_requested() -> bool:
    backend = os.environ.get("QKNORM_BACKEND", "").strip().lower()
    if backend not in ("", "plain"):
        raise ValueError(f"QKNORM_BACKEND is {backend!r}, but must be plain or not be set")
    return bool(backend)


def _admit_tensors() -> str | None:
    """Let the extension read tensors, or say why it cannot."""
    if reason := _why_too_old("PyTorch", torch.__version__):
        return reason
    if not all(kernel.register_tensor_type(kind) for kind in ORDINARY):
        return f"PyTorch {torch.__version__} lacks version 1 of DLPack's C exchange API"
    return None


_PLAIN_IS_REQUESTED = _is_plain_requested()
_WHY_UNREADABLE = _admit_tensors()


@cache
def _why_no_triton() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return _why_too_old("Triton", triton.__version__)


@run_while_compiling
def why_no_kernel(device_type: str) -> str | None:
    if device_type == GPU_TYPE:
        return REQUESTED if _PLAIN_IS_REQUESTED else _WHY_UNREADABLE or _why_no_triton()
    return _WHY_UNREADABLE if device_type == "cpu" else "there is no kernel for this device"
