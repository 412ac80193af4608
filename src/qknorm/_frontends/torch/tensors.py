"""What kind of tensor this is."""

import torch
from torch import Tensor

from ..._spec.call import Arrays, Call, Operands
from ..._spec.outputs import Layout
from .private import (
    FakeTensor,
    FunctionalTensor,
    has_storage,
    is_intercepted,
    is_transformed,
    is_zero_tensor,
)

ORDINARY = (Tensor, torch.nn.Parameter)
_TRACED = (*ORDINARY, FakeTensor, FunctionalTensor)


def array_kind() -> str:
    return "a dense PyTorch tensor"


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def device_of(array: Tensor) -> torch.device:
    return array.device


def operands_of(arrays: Arrays) -> Operands:
    return Operands(*arrays)


def has_values(x: Tensor) -> bool:
    """In memory of its own. A subclass that handles its own operations may be a mere wrapper."""
    if is_intercepted() or x.is_meta:
        return False
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _missing_bytes(x: Tensor) -> int:
    """How far a tensor reaches past the end of its storage."""
    if x.numel() == 0 or not has_storage(x) or is_zero_tensor(x):
        return 0
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.storage_offset() + last + 1) * x.element_size() - x.untyped_storage().nbytes()


def check_storage(call: Call) -> None:
    for name, x in call.named_arrays():
        if has_values(x) and _missing_bytes(x) > 0:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but its storage was freed, and holds "
                f"{x.untyped_storage().nbytes()} bytes. FSDP frees a weight outside its module's "
                "forward pass"
            )


def layout_of(array: Tensor) -> Layout:
    size = array.element_size()
    strides = tuple(stride * size for stride in array.stride())
    needs_gradient = torch.is_grad_enabled() and array.requires_grad
    if not has_values(array) or _missing_bytes(array) > 0:
        return Layout(None, strides, size, None, needs_gradient)
    frozen = array.is_inference() and not torch.is_inference_mode_enabled()
    why = "an inference tensor, which is read-only outside inference mode" if frozen else None
    return Layout(array.data_ptr(), strides, size, why, needs_gradient)


def any_negated(tensors: Arrays) -> bool:
    return any(x is not None and x.is_neg() for x in tensors)


def why_no_operator(tensors: Arrays) -> str | None:
    """Why the registered operator is of no use for these tensors."""
    if is_transformed():
        return "the kernels have no rule for torch.func or forward mode"
    if torch.onnx.is_in_onnx_export():
        return "an ONNX model cannot hold the kernels"
    if any(x is not None and type(x) not in _TRACED for x in tensors):
        return "a tensor is of a subclass"
    return None


def for_input(operand: Tensor, x: Tensor) -> Tensor:
    """A weight or table in a dtype that goes with `x`. Autocast can leave it in a third one."""
    fits = operand.dtype in (torch.float32, getattr(x, "dtype", None))
    return operand if fits else operand.float()
