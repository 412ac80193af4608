"""The Triton kernels as back ends: in Triton's interpreter, and on a GPU if there is one."""

import contextlib
import functools
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from backends import BF16
from torch_backends import Torch, to_torch, without_the_cpu_kernel

from qknorm._frontends.torch import gpu, tensors

HAS_TRITON = find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@contextlib.contextmanager
def cpu_as_gpu(target="sm_90"):
    """CPU tensors take the route of a GPU's, on a device that has not been used yet."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from qknorm._kernels.triton import launch

    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    launch._lanes.cache_clear()
    with (
        mock.patch.object(driver, "_active", stand_in),
        without_the_cpu_kernel(),
        mock.patch.multiple(tensors, GPU_TYPE="cpu", WHY_NO_TRITON=None),
        mock.patch.multiple(gpu, _failures={}, _passed={}),
    ):
        yield


@contextlib.contextmanager
def kernels_alone():
    """With no trial first, and with no plain code to hide a failure."""

    def fail(device, error):
        raise error

    with (
        mock.patch.object(gpu.trial, "run", lambda *arguments: None),
        mock.patch.multiple(gpu, _give_up=fail, _failures={}, _passed={}),
        mock.patch.object(tensors, "WHY_NO_TRITON", None),
    ):
        yield


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@contextlib.contextmanager
def interpreter():
    """Run kernels in Triton's interpreter. TRITON_INTERPRET would hold for the whole process."""
    import triton.language as tl
    from triton.runtime import JITFunction
    from triton.runtime import interpreter as module

    def run(self, *args, **kwargs):
        # Triton's own helpers, such as `tl.sum`, reach the language under a second name.
        patches = module._patch_lang(tl.sum.fn)
        try:
            with np.errstate(all="ignore"):
                return _interpreted(self.fn).run(*args, **kwargs)
        finally:
            patches.restore()

    def call(self, *args, **kwargs):
        return _interpreted(self.fn).rewrite()(*args, **kwargs)

    def convert(data, source, target, rounding):
        """The interpreter truncates to bfloat16, where a GPU rounds to nearest even."""
        assert {source, target} == {tl.bfloat16, tl.float32}
        return data.astype(BF16) if target == tl.bfloat16 else data.view(BF16).astype(np.float32)

    with (
        mock.patch.multiple(JITFunction, run=run, __call__=call),
        mock.patch.object(module, "_convert_float", convert),
        # Checks that Triton drops from compiled code, and that take half of the time.
        mock.patch.object(
            module.interpreter_builder,
            "options",
            module.InterpreterOptions(sanitize_overflow=False),
        ),
    ):
        yield


class Triton(Torch):
    """Each array goes to `device` with its strides, its gaps and its alignment, and comes back."""

    examples = 25

    def __init__(self, name, device):
        super().__init__(name)
        self.device, self.copies = device, {}

    def wrap(self, x):
        host = to_torch(x)
        key = host.data_ptr(), host.shape, host.stride(), host.dtype
        if key not in self.copies:
            memory = torch.empty(0, dtype=torch.uint8).set_(host.untyped_storage())
            lead = torch.zeros(host.data_ptr() % 16, dtype=torch.uint8)
            copy = torch.cat([lead, memory]).to(self.device)[len(lead) :]
            view = copy.view(host.dtype).as_strided(host.shape, host.stride())
            self.copies[key] = memory, memory.clone(), copy, view
        return self.copies[key][-1].detach()

    @contextlib.contextmanager
    def context(self):
        try:
            with kernels_alone():
                yield
            for memory, before, copy, _ in self.copies.values():
                after = copy.cpu()  # arrays may lie in each other's gaps, so only changes go back
                memory.copy_(torch.where(after != before, after, memory))
        finally:
            self.copies.clear()


class TritonInterpreter(Triton):
    @contextlib.contextmanager
    def context(self):
        from qknorm._kernels.triton import launch, tiling

        def tiling_of(*arguments):
            """The interpreter takes milliseconds a tile, so millions of elements get large ones."""
            if max((view.numel() for *_, view in self.copies.values()), default=0) < 2**22:
                return tiling.tiling_of(*arguments)
            with mock.patch.multiple(tiling, _FEWEST_THREADS=2**15, _MOST_THREADS=2**15):
                return tiling.tiling_of.__wrapped__(*arguments)

        with (
            cpu_as_gpu(),
            interpreter(),
            mock.patch.object(launch, "tiling_of", tiling_of),
            super().context(),
        ):
            yield


TRITON_BACKENDS = [TritonInterpreter("triton-interpreter", "cpu")] if HAS_TRITON else []
if HAS_TRITON and torch.cuda.is_available():
    TRITON_BACKENDS.append(Triton("triton-cuda", "cuda"))
