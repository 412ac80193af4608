"""The Triton kernels as back ends: in Triton's interpreter, and on a GPU if there is one."""

import contextlib
import functools
import os
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from backends import BF16, FLOAT8
from ml_dtypes import finfo
from torch_backends import Torch, to_torch

from qknorm._frontends.torch import fallback, gpu, self_test

HAS_TRITON = find_spec("triton") is not None
HAS_GPU = HAS_TRITON and torch.cuda.is_available()
IS_REHEARSAL = bool(os.environ.get("QKNORM_TEST_REHEARSAL"))  # set by scripts/gpu.py
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
if HAS_TRITON:
    from qknorm._tools.bench.stub_driver import stub_driver


@contextlib.contextmanager
def kernels_alone():
    """With no self-test first, and with no plain code to hide a failure."""

    def fail(error):
        raise error

    with (
        mock.patch.object(self_test, "run", lambda binaries: None),
        mock.patch.object(gpu, "_summary", fail),
        fallback.forbidden(),
    ):
        yield


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


class InterpretedBinary:
    """Takes a launch's arguments as a compiled kernel does, and checks their declarations."""

    def __init__(self, source, target, options):
        self.source, self.name = source, source.name

    def __getitem__(self, grid):
        return functools.partial(self.run, grid)

    def typed(self, path, kind, value):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle, _get_np_dtype

        if kind == "constexpr":
            return self.source.constants[path]
        if isinstance(kind, tuple):
            pairs = enumerate(zip(kind, value, strict=True))
            return getattr(kind, "_make", tuple)(self.typed((*path, i), *pair) for i, pair in pairs)
        ((_, multiple_of),) = self.source.attrs[path]
        assert multiple_of == 1 or value % multiple_of == 0, (path, value, multiple_of)
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value], _get_np_dtype(dtype)), dtype), dtype)

    def run(self, grid, *arguments, stream):
        import triton.language as tl
        from triton.runtime.interpreter import _patch_lang

        # Triton's own helpers, such as `tl.sum`, reach the language under a second name.
        patches = _patch_lang(tl.sum.fn)
        try:
            with np.errstate(all="ignore"):
                typed = self.typed((), tuple(self.source.signature.values()), arguments)
                _interpreted(self.source.fn.fn).run(*typed, grid=grid, warmup=False)
        finally:
            patches.restore()


@contextlib.contextmanager
def interpreter(target="sm_90"):
    """CPU tensors take a GPU's route, on a new device whose binaries run in Triton's interpreter.

    TRITON_INTERPRET would hold for the whole process.
    """
    import triton.language as tl
    from triton.runtime import JITFunction
    from triton.runtime import interpreter as module

    from qknorm._kernels.triton import tiles

    def call(self, *args, **kwargs):
        return _interpreted(self.fn).rewrite()(*args, **kwargs)

    def convert(data, source, target, rounding):
        """The interpreter truncates, where a GPU rounds to nearest even, and saturates float8."""
        if target.is_fp8():
            stored = FLOAT8[target == tl.float8e5]
            return np.clip(data, *np.float32([-1, 1]) * float(finfo(stored).max)).astype(stored)
        assert {source, target} == {tl.bfloat16, tl.float32}
        return data.astype(BF16) if target == tl.bfloat16 else data.view(BF16).astype(np.float32)

    def fma(x, y, z):
        """The interpreter rounds the product."""
        wide = np.longdouble if z.data.dtype == np.float64 else np.float64
        exact = x.data.astype(wide) * y.data + z.data
        return module.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    with (
        stub_driver(target),
        mock.patch("triton.compile", InterpretedBinary),
        mock.patch.object(module.interpreter_builder, "create_fma", fma),
        mock.patch.multiple(tiles, gdc_wait=lambda: None, gdc_launch_dependents=lambda: None),
        mock.patch.object(JITFunction, "__call__", call),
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

    def __init__(self, name, device, examples):
        super().__init__(name)
        self.device, self.examples, self.copies = device, examples, {}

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
            with fallback.forbidden():
                yield
            for memory, before, copy, _ in self.copies.values():
                after = copy.cpu()  # arrays may lie in each other's gaps, so only changes go back
                memory.copy_(torch.where(after != before, after, memory))
        finally:
            self.copies.clear()


class TritonInterpreter(Triton):
    target = "sm_90"

    @contextlib.contextmanager
    def context(self):
        from qknorm._kernels.triton import binaries, sums, tiling

        def tiling_of(kind):
            """The interpreter takes milliseconds a tile, so millions of elements get large ones.

            And programs walk among a few tokens as they would among thousands.
            """
            large = max((view.numel() for *_, view in self.copies.values()), default=0) >= 2**22
            changes = {"enough_programs": 4} | ({"threads": 2**14, "depth": 4} if large else {})
            tunings = {name: now._replace(**changes) for name, now in tiling.TUNINGS.items()}
            with mock.patch.dict(tiling.TUNINGS, tunings):
                return tiling.tiling_of(kind)

        with (
            interpreter(self.target),
            kernels_alone(),
            mock.patch.object(binaries, "tiling_of", tiling_of),
            mock.patch.object(sums, "_FEWEST_COLUMNS", 128),  # for the same reason
            super().context(),
        ):
            yield


class TritonRehearsal(Triton):
    """Compiles what a GPU would run. The results are the C++ kernel's."""

    @contextlib.contextmanager
    def context(self):
        import rehearsal

        with rehearsal.kernels(), super().context():
            yield


TRITON_BACKENDS = [TritonInterpreter("triton-interpreter", "cpu", 25)] if HAS_TRITON else []
if IS_REHEARSAL:
    TRITON_BACKENDS = [TritonRehearsal("triton-cuda-rehearsal", "cpu", 25)]
elif HAS_GPU:
    TRITON_BACKENDS.append(Triton("triton-cuda", "cuda", 25))
