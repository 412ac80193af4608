"""What kind of tensor this is, and what is watching it."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..._kernels.cpu import kernel
from ..._spec.call import Operands
from ..._spec.outputs import Layout

_ORDINARY = (Tensor, torch.nn.Parameter)
_TRACED = (*_ORDINARY, FakeTensor, FunctionalTensor)

KERNEL_READS_TENSORS = all(kernel.register_tensor_type(kind) for kind in _ORDINARY)
"""False for a PyTorch too old to offer DLPack's C exchange API."""


def _why_no_triton() -> str | None:
    forced = os.environ.get("QKNORM_BACKEND", "").strip().lower()
    if forced not in ("", "plain"):
        raise ValueError(f"QKNORM_BACKEND is {forced!r}, but must be plain or not be set")
    if forced:
        return "QKNORM_BACKEND is plain"
    return None if find_spec("triton") else "Triton is not installed"


WHY_NO_TRITON = _why_no_triton()
GPU_TYPE = "cuda"  # PyTorch's name for ROCm devices too


def array_kind() -> str:
    return "a dense PyTorch tensor"


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def device_of(array: Tensor) -> torch.device:
    return array.device


def layout_of(array: Tensor) -> Layout:
    size = array.element_size()
    real = not (is_intercepted() or array.is_meta) and type(array) in _ORDINARY
    strides = tuple(stride * size for stride in array.stride())
    return Layout(array.data_ptr() if real else None, strides, size, writable=True)


def is_intercepted() -> bool:
    """Whether something must see each operation, so that none may bypass PyTorch."""
    return (
        is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def needs_plain_code(tensors: Operands) -> bool:
    """Whether the registered operator is of no use for these tensors."""
    transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or torch.onnx.is_in_onnx_export():
        return True
    return any(x is not None and (type(x) not in _TRACED or not _has_kernel(x)) for x in tensors)


def _has_kernel(x: Tensor) -> bool:
    if x.device.type == GPU_TYPE:
        return WHY_NO_TRITON is None
    return x.is_cpu and KERNEL_READS_TENSORS


def is_readable_on_gpu(tensors: Operands) -> bool:
    """Whether these tensors, all on one device, are on a GPU and hold their values in memory."""
    if tensors[0].device.type != GPU_TYPE:
        return False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _ORDINARY or not _has_storage(x) or x.is_neg() or x._is_zerotensor():
            return False
    return True


def for_input(operand: Tensor, x: Tensor) -> Tensor:
    """A weight or table in a dtype that goes with `x`. Autocast can leave it in a third one."""
    fits = operand.dtype in (torch.float32, getattr(x, "dtype", None))
    return operand if fits else operand.float()
