"""Triton without a GPU: it compiles for a named one, and CPU tensors take that GPU's route."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from ..._frontends.torch import devices, gpu

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@triton.jit
def empty(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, n: int, block: tl.constexpr
) -> None:
    """The least that a launch can be, with the arguments that any kernel for q and k needs."""


def _nothing(*arguments: Any) -> None:
    pass


@contextmanager
def stub_driver(target: str = "sm_90") -> Iterator[None]:
    """No kernel runs, so results are never written."""
    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: None,  # the CPU's index
        get_current_stream=lambda device: 0,
    )
    with (
        mock.patch.object(driver, "_active", stub),
        mock.patch.multiple(CompiledKernel, _init_handles=_nothing, run=staticmethod(_nothing)),
        mock.patch.object(devices, "GPU_TYPE", "cpu"),
    ):
        gpu.forget()
        try:
            yield
        finally:
            gpu.forget()
