"""The backward pass, for the eager function and the registered operator alike."""

from torch import get_num_threads, is_grad_enabled

from ..._spec.call import Arrays, Call, Operands, Results, Settings, Wanted
from ..._spec.validate import check_operands, check_twin
from . import direct, router, tensors
from .private import is_intercepted


def check_backward(settings: Settings, operands: Operands, upstream: Results) -> None:
    check_operands(tensors, settings, operands)
    for name, dy, x in zip(settings.operand_names(), upstream, operands, strict=False):
        if dy is not None:
            check_twin(tensors, f"the gradient of {name}", dy, name, x)


def gradients(settings: Settings, saved: Arrays, dy: Arrays, needed: Wanted) -> Arrays:
    """In the order of `Wanted`, with None where nothing depends on one."""
    again, options = is_grad_enabled(), (settings, needed)
    if not (again or is_intercepted()) and (
        found := direct.lookup_and_run(saved, None, dy, options, False, get_num_threads())
    ):
        return found
    operands, upstream = Operands(*saved), Results(*dy)
    wanted = Wanted.given(needed, upstream)
    if not any(wanted):
        return (None,) * len(wanted)
    if not is_intercepted():  # the operator checks for itself
        check_backward(settings, operands, upstream)  # `.data` or a hook may have swapped a tensor
    reason = "the kernels have no second derivative" if again else None
    return router.run(Call(settings, operands, None, upstream, wanted), options, why_plain=reason)
