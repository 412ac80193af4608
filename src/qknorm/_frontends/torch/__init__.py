"""PyTorch tensors: the cheapest route to a kernel that the situation allows.

Eager calls go straight to the C++ kernel, or on a GPU to the Triton kernels. If a gradient is
needed, an `autograd.Function` then joins the results to the graph.
Tracers and dispatch modes see a registered operator, which costs several microseconds more.
Whatever neither can do runs as plain tensor code.
"""

from functools import partial

from torch import _C, Tensor, get_num_threads, is_grad_enabled, no_grad

from ..._kernels.cpu import kernel
from ..._spec.call import Operands, Options, Results, Settings
from . import autograd, direct, gpu, ops, plain
from .tensors import (
    array_kind,
    device_of,
    is_array,
    is_intercepted,
    is_readable_on_gpu,
    layout_of,
    needs_plain_code,
)

__all__ = ["array_kind", "device_of", "is_array", "layout_of", "repeat", "run"]

kernel.share_openmp(_C.__file__)


def repeat(operands: Operands, out: Results | None, options: Options) -> Results | None:
    if is_intercepted():
        return None
    return kernel.forward(operands, out, options, get_num_threads(), is_grad_enabled(), None)


def run(
    settings: Settings, operands: Operands, out: Results | None, options: Options | None, /
) -> Results:
    arrays = operands + (out or ())
    learns = is_grad_enabled() and _any_requires_grad(arrays)
    if learns and out is not None:
        raise ValueError(
            "out= does not work with autograd, but an argument requires grad: "
            "leave out= away, or call under torch.no_grad()"
        )
    learns_table = learns and _any_requires_grad(operands[7:])
    if not (learns_table or is_intercepted()) and kernel.can_read(arrays):
        attach = partial(autograd.attach, settings) if learns else None
        return direct.forward(settings, operands, out, options, attach)

    if learns_table or needs_plain_code(operands):
        results = plain.forward(settings, operands)
    elif is_intercepted() or not is_readable_on_gpu(arrays):
        results = ops.forward(settings, operands)
    elif learns:
        with no_grad():
            results = gpu.forward(settings, operands)
        return autograd.attach(settings, results, *operands)
    else:
        return gpu.forward(settings, operands, out)
    return results if out is None else plain.write(out, results)


def _any_requires_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
