"""Standing in for a GPU, so that `make gpu` and `make sweep` can be rehearsed without one.

Each kind of call is compiled for an H100 and its launches are planned. Then the C++ kernel computes
the results, and the host's clock times them. So the figures say nothing of a GPU.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from qknorm._frontends.torch import gpu, self_test
from qknorm._tools.bench.stub_driver import stub_driver

DEVICE = "cpu:0"  # The benchmarks take any device but "cpu" for a GPU.
TRACED = {"backend": "aot_eager", "fullgraph": True, "dynamic": False}


@contextmanager
def kernels() -> Iterator[None]:
    def plan_but_do_not_launch(call: object, plan: object = gpu.plan) -> None:
        plan(call)

    with (
        stub_driver(),
        mock.patch.object(self_test, "run"),
        mock.patch.object(gpu, "plan", plan_but_do_not_launch),
    ):
        yield


class Event:
    def __init__(self, *, enable_timing: bool) -> None:
        self.time = 0.0

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.time - self.time)


@contextmanager
def gpu_machine() -> Iterator[None]:
    """With small models, and with peers that are traced but not compiled."""
    import gpu_cases

    from qknorm._kernels.triton import launch
    from qknorm._tools.bench import forms, models, torch_peers
    from qknorm._tools.bench import gpu as benchmark

    def captured(function: Any, calls: int, capture: Any = benchmark.captured) -> Any:
        capture(function, 1)
        return function

    def plan_but_do_not_launch(*arguments: Any, plan: Any = launch.Launch) -> None:
        plan(*arguments)

    cuda = {"Event": Event, "CUDAGraph": mock.Mock, "graph": nullcontext}
    cuda |= dict.fromkeys(["synchronize", "set_sync_debug_mode"], lambda *arguments: None)
    cuda["get_device_name"] = lambda device: "no GPU (a rehearsal)"
    layers = models.preset("gemma3-270m")[:2]
    with (
        kernels(),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(benchmark, scratch=lambda: torch.zeros(1), captured=captured),
        mock.patch.object(launch, "Launch", plan_but_do_not_launch),
        mock.patch.object(torch_peers, "compiled", partial(torch.compile, **TRACED)),
        mock.patch.multiple(models, preset=lambda name: layers, VOCABULARY=256),
        mock.patch.dict(gpu_cases.QWEN3, vocab_size=256, num_hidden_layers=2),
        mock.patch.dict(forms.FORMS, flux=replace(forms.FORMS["flux"], heads=2, kv_heads=2)),
    ):
        yield


def shortened(benchmark: Any) -> Any:
    """The op's four lengths stay different."""
    tokens = {1: 1, 64: 2, 2048: 4}
    cases = [replace(case, tokens=tokens.get(case.tokens, 8)) for case in benchmark.cases]
    return benchmark._replace(cases=cases)
