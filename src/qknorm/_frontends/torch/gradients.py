"""The backward pass's choices, shared by the eager function and the registered operator."""

from collections.abc import Callable, Sequence

from torch import get_num_threads, is_grad_enabled

from ..._kernels.cpu import kernel
from ..._spec.call import Operands, Results, Settings
from ..._spec.validate import check_settled, check_twin
from . import direct, gpu, plain, tensors
from .tensors import is_intercepted, is_readable_on_gpu, needs_plain_code

Backward = Callable[[Settings, Operands, Results, Sequence[bool]], Operands]


def check_backward(settings: Settings, operands: Operands, upstream: Results) -> None:
    check_settled(tensors, settings, operands)
    for name, dy, x in zip(settings.operand_names(), upstream, operands, strict=False):
        if dy is not None:
            check_twin(tensors, f"the gradient of {name}", dy, name, x)


def gradients(
    settings: Settings,
    operands: Operands,
    upstream: Results,
    needs: tuple[bool, ...],
    traceable: Backward,
) -> Operands:
    """The gradients of the first six operands, or None where nothing depends on one."""
    differentiates_again = is_grad_enabled()
    is_direct, options = not (differentiates_again or is_intercepted()), (settings, needs)
    found = is_direct and kernel.backward(operands, upstream, options, get_num_threads(), None)
    if found:
        return found
    q = upstream[0] is not None and (needs[0] or needs[2] or needs[4])
    k = upstream[1] is not None and (needs[1] or needs[3] or needs[5])
    if not (q or k):
        return (None,) * 6
    wanted = (q, k, q and needs[2], k and needs[3], q and needs[4], k and needs[5])
    arrays, used = operands + upstream, (upstream[0] if q else None, upstream[1] if k else None)

    if is_direct and ((on_cpu := kernel.can_read(arrays)) or is_readable_on_gpu(arrays)):
        check_backward(settings, operands, upstream)  # `.data` or a hook may have swapped a tensor
        if on_cpu:
            return direct.backward(settings, operands, upstream, wanted, options)
        return gpu.backward(settings, operands, used, wanted)
    is_plain = is_direct or differentiates_again or needs_plain_code(arrays)
    return (plain.backward if is_plain else traceable)(settings, operands, used, wanted)
