"""The one choice between the C++ kernel, the Triton kernels, the operator and plain code."""

from collections.abc import Callable

from ..._kernels.cpu import kernel
from ..._spec.call import Arrays, Call, Options
from . import devices, direct, fallback, gpu, operator, plain
from .private import is_intercepted
from .tensors import any_negated, check_storage, why_no_operator


def run(
    call: Call,
    options: Options | None,
    *,
    attach: Callable[..., Arrays] | None = None,
    why_plain: str | None = None,
    in_operator: bool = False,
) -> Arrays:
    """Run a valid call, forward or backward, by the cheapest route that is open.

    Args:
        options: With these, a call that reaches a kernel is stored in the cache.
        attach: Joins a kernel's results to the graph. The other routes see to that themselves.
        why_plain: A reason that the caller knows of.
        in_operator: Whatever watches the operations has seen this one already.
    """
    check_storage(call)
    device_type, arrays = call.operands.q.device.type, call.arrays()
    reason = devices.why_no_kernel(device_type) or why_plain
    # On the way to the operator, PyTorch also works out a view that is negated by a flag alone.
    if reason is None and not in_operator and (is_intercepted() or any_negated(arrays)):
        reason = why_no_operator(arrays)
        if reason is None:
            return operator.run(call)
    if reason is None and not kernel.can_read(arrays):
        reason = why_no_operator(arrays) or "a tensor's memory does not hold its values"
    if reason is None:
        try:
            launch = gpu.plan(call) if device_type == devices.GPU_TYPE else None
        except gpu.Unusable as error:
            reason = str(error)
        else:
            return direct.run(call, options, attach, launch)
    fallback.announce(device_type, reason)
    return plain.run(call)
