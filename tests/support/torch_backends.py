"""The PyTorch back ends of the conformance suite."""

import contextlib
from unittest import mock

import torch
from backends import BF16, FLOAT8, ISAS, Backend, call_op, differentiable
from torch.utils._python_dispatch import TorchDispatchMode

from qknorm._frontends.torch import devices, fallback
from qknorm._kernels.cpu import kernel

_ADDED = {getattr(torch, dtype.name): dtype for dtype in (BF16, *FLOAT8)}  # by ml_dtypes


def to_torch(x):
    """Shares memory and strides, unless PyTorch cannot express them."""
    if any(stride < 0 for stride in x.strides) or not x.flags.writeable:
        x = x.copy()
    if x.dtype in _ADDED.values():
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x)


def from_torch(x):
    x = x.detach().cpu()
    if x.dtype in _ADDED:
        return x.view(torch.int16 if x.itemsize == 2 else torch.int8).numpy().view(_ADDED[x.dtype])
    return x.numpy()


class Torch(Backend):
    wrap, unwrap = staticmethod(to_torch), staticmethod(from_torch)

    def context(self):
        return fallback.forbidden()

    def differentiate(self, arguments, upstream):
        leaves = {name: arguments[name].requires_grad_() for name in differentiable(arguments)}
        results = [y for y in call_op(arguments) if y is not None]
        found = torch.autograd.grad(results, list(leaves.values()), upstream[: len(results)])
        return dict(zip(leaves, found, strict=True))


class Watching(TorchDispatchMode):
    """Records the operators that PyTorch dispatches."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


class TorchOperator(Torch):
    """The registered operator, as tracers see it."""

    @contextlib.contextmanager
    def context(self):
        with super().context(), Watching():
            yield


class TorchPlain(Torch):
    """The route of devices that have no kernel."""

    @contextlib.contextmanager
    def context(self):
        kernel.clear_cache()
        with mock.patch.object(devices, "why_no_kernel", lambda device_type: fallback.REQUESTED):
            yield


TORCH_KERNELS = [Torch("torch", isa) for isa in ISAS]
TORCH_ROUTES = [TorchOperator("torch-operator"), TorchPlain("torch-plain")]
