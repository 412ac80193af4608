"""The backward pass's choices, shared by the eager function and the registered operator."""

from collections.abc import Callable, Sequence

from torch import get_num_threads, is_grad_enabled

from ..._kernels.cpu import kernel
from ..._spec.call import Operands, Results, Settings
from . import direct, gpu, plain
from .tensors import is_intercepted, is_readable_on_gpu, needs_plain_code

Backward = Callable[[Settings, Operands, Results, Sequence[bool]], Operands]


def gradients(
    settings: Settings,
    operands: Operands,
    upstream: Results,
    needs: tuple[bool, ...],
    traceable: Backward,
) -> Operands:
    """The gradients of the first six operands, or None where nothing depends on one."""
    # With gradients enabled, a second derivative is coming.
    is_direct, options = not (is_grad_enabled() or is_intercepted()), (settings, needs)
    if is_direct and (
        found := kernel.backward(operands, upstream, options, get_num_threads(), None)
    ):
        return found
    q = upstream[0] is not None and (needs[0] or needs[2] or needs[4])
    k = upstream[1] is not None and (needs[1] or needs[3] or needs[5])
    if not (q or k):
        return (None,) * 6
    wanted = (q, k, q and needs[2], k and needs[3], q and needs[4], k and needs[5])
    if is_direct and kernel.can_read(operands + upstream):
        return direct.backward(settings, operands, upstream, wanted, options)

    upstream = upstream[0] if q else None, upstream[1] if k else None
    backward: Backward = plain.backward
    if is_direct:
        if is_readable_on_gpu(operands + upstream):
            backward = gpu.backward
    elif not (is_grad_enabled() or needs_plain_code(operands + upstream)):
        backward = traceable
    return backward(settings, operands, upstream, wanted)
