"""PyTorch tensors: the cheapest route to a kernel that the situation allows.

Eager calls go straight to the C++ kernel, or on a GPU to the Triton kernels. If a gradient is
needed, an `autograd.Function` then joins the results to the graph.
Tracers and dispatch modes see a registered operator, which costs several microseconds more.
Whatever neither can do runs as plain tensor code, with a warning. `router` makes that choice.
"""

from torch import Tensor, get_num_threads, is_grad_enabled, is_inference_mode_enabled

from ..._kernels.cpu import kernel
from ..._spec.call import Arrays, Call, Options
from . import autograd, direct, router
from . import cache_operator as cache_operator
from .private import core_library, is_intercepted, is_profiling
from .tensors import array_kind as array_kind
from .tensors import device_of as device_of
from .tensors import is_array as is_array
from .tensors import layout_of as layout_of
from .tensors import operands_of as operands_of

kernel.share_openmp(core_library)


def lookup_and_run(
    operands: Arrays, out: Arrays | None, options: Options, cache: Arrays | None
) -> Arrays | None:
    if is_intercepted():
        return None
    if (out or cache) and not is_inference_mode_enabled():  # which no signature holds
        for y in (out or ()) + (cache[2:4] if cache else ()):
            if isinstance(y, Tensor) and y.is_inference():
                return None
    threads = get_num_threads()
    # A decode step would notice a call of `direct.lookup_and_run`.
    look_up = direct.lookup_and_run if is_profiling() else kernel.lookup_and_run
    return look_up(operands, out, None, options, is_grad_enabled(), threads, cache)


def run(call: Call, options: Options | None, /) -> Arrays:
    operands, attach, reason = call.operands, None, None
    if is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        if operands.cos is not None and (operands.cos.requires_grad or operands.sin.requires_grad):
            reason = "the kernels have no gradient for a RopeTable"
        elif not is_intercepted():
            attach = autograd.attacher(call.settings, operands)
    return router.run(call, options, attach=attach, why_plain=reason)
