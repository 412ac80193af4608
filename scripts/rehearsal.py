"""Standing in for a GPU, so that `make gpu` and `make sweep` can be rehearsed without one.

Each kind of call is compiled for an H100 and its launches are planned. Then the C++ kernel computes
the results, and the host's clock times them. So the figures say nothing of a GPU.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from qknorm._frontends.torch import gpu, self_test
from qknorm._tools.bench.stub_driver import stub_driver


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
def clocks() -> Iterator[None]:
    """A capture runs its calls at once, and a replay does nothing."""
    with mock.patch.multiple(
        torch.cuda,
        Event=Event,
        CUDAGraph=mock.Mock,
        graph=nullcontext,
        synchronize=lambda: None,
        get_device_name=lambda device: "no GPU (a rehearsal)",
    ):
        yield


@contextmanager
def small_benchmarks() -> Iterator[None]:
    from qknorm._tools.bench import gpu as benchmark
    from qknorm._tools.bench import model

    config = model.gemma_config()
    config.vocab_size, config.num_hidden_layers = 256, 2
    with (
        kernels(),
        clocks(),
        mock.patch.multiple(benchmark, TOKENS=64, _SCRATCH_BYTES=4),
        mock.patch.multiple(
            model, gemma_config=lambda: config, CASES=[c._replace(tokens=8) for c in model.CASES]
        ),
    ):
        yield
