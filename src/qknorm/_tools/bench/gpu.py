"""The benchmark on a GPU."""

import statistics
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..._frontends.torch.fallback import FallbackError
from ..machine import describe_gpu
from ..timing import Clock
from . import gpu_peers, ours
from .contenders import ON_ANY_DEVICE, time_case
from .grid import EMPTY, LIMIT, OURS, Case, Contender, Mode
from .inputs import Inputs
from .report import Report, new_report
from .targets import GPU_MODELS, gpu_targets, judge

TOKENS = 16_384  # 100 MB or more of input, which is twice an H100's L2 cache

_SCRATCH_BYTES = 2**29  # twice the largest cache of today's GPUs
_CALLS, _MOST_SWEEPS, _GRAPH_CALLS = 5, 64, 100


def cases() -> list[Case]:
    """Those with targets come first, in case the run is cut short."""
    passes: tuple[Mode, ...] = ("forward", "backward", "train")
    return [
        *(Case("qk_norm", model, 1, TOKENS, "bfloat16", passes) for model in GPU_MODELS),
        *(Case("qk_norm", model, 1, 1, "bfloat16", ("forward", "graph")) for model in GPU_MODELS),
        Case("qk_norm", "gemma3-1b", 8, TOKENS // 2, "bfloat16"),
        Case("qk_norm", "gemma3-4b", 1, TOKENS // 2, "float32", passes),
        Case("rms_norm", "gemma3-27b", 1, TOKENS, "bfloat16", passes),
    ]


def _ours(inputs: Inputs) -> Iterator[Contender]:
    yield from ours.qknorm(inputs)
    if "backward" in inputs.case.modes:
        leaves = [x.detach().requires_grad_() for x in inputs.xs + inputs.weights]
        ys = ours.call(inputs, leaves)()
        backward = partial(torch.autograd.grad, ys, leaves, inputs.upstream, retain_graph=True)
        yield Contender(OURS, "backward", backward)
    if "graph" in inputs.case.modes:
        yield _in_a_graph(OURS, ours.call(inputs, inputs.xs + inputs.weights))


def _limit(inputs: Inputs) -> Iterator[Contender]:
    """One launch for q and k together, since a second costs a GPU a share of so short a copy."""
    x, dy = (torch.cat([t.flatten() for t in group]) for group in (inputs.xs, inputs.upstream))
    out, longer = torch.empty_like(x), torch.cat([x, dy[: len(x) // 2]])
    yield Contender(LIMIT, "forward", x.clone)
    yield Contender(LIMIT, "out", lambda: out.copy_(x))
    yield Contender(LIMIT, "backward", longer.clone)  # as many bytes as x, dy and dx together
    yield Contender(LIMIT, "train", lambda: (x.clone(), x + dy))
    if "graph" in inputs.case.modes:
        from .empty_kernel import empty

        yield _in_a_graph(EMPTY, lambda: empty[(1,)](x, x, x, x, 1, 1))


def _in_a_graph(name: str, function: Callable[[], Any]) -> Contender:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            results = function()
    return Contender(name, "graph", graph.replay, lambda _: results, calls=_GRAPH_CALLS)


_SOURCES = {
    **ON_ANY_DEVICE,
    OURS: _ours,
    LIMIT: _limit,
    gpu_peers.LIGER: gpu_peers.liger,
    gpu_peers.FLASHINFER: gpu_peers.flashinfer,
}


def run(
    chosen: Iterable[Case],
    device: torch.device,
    rounds: int,
    on_case: Callable[[Report], object] = lambda report: None,
) -> Report:
    """A case in which ours is wrong, or is plain code, gets no rows and goes into `failed`."""
    report = new_report("qknorm-gpu-bench", rounds, back_end=describe_gpu(device), failed={})
    clocks = {"seconds": device_clock(device), "host_seconds": _host_seconds}
    for case in chosen:
        inputs = Inputs(case, device)
        try:
            with torch.cuda.device_of(inputs.positions):
                report["rows"] += time_case(
                    _SOURCES, inputs, rounds, report["skipped"],
                    excused=Exception,  # peers build their kernels as they run, and fail in any way
                    setting=_when_idle, clocks=clocks,
                )  # fmt: skip
        except (FallbackError, ArithmeticError) as error:
            report["failed"][str(case)] = str(error)
        report["targets"] = judge(gpu_targets(report["rows"]))
        on_case(report)
    return report


@contextmanager
def _when_idle(contender: Contender) -> Iterator[None]:
    torch.cuda.synchronize()
    with contender.setting():
        yield


def device_clock(device: torch.device) -> Clock:
    return partial(_device_seconds, scratch=torch.zeros(_SCRATCH_BYTES // 4, device=device))


def _device_seconds(function: Callable[[], object], scratch: torch.Tensor) -> float:
    """The GPU's time for a call whose inputs are not in its cache.

    Sweeps over `scratch` empty the cache, and keep the GPU busy while the host queues the call.
    A call that the GPU reached sooner would count the host's time, so it is taken again.
    """
    times: list[float] = []
    sweeps = 1
    while len(times) < _CALLS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(sweeps):
            scratch.sum()
        start.record()
        function()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        if host_was_late and sweeps < _MOST_SWEEPS:
            sweeps *= 2
        else:
            times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def _host_seconds(function: Callable[[], object]) -> float:
    """The time to queue a call. So few calls cannot fill the queue."""
    return statistics.median(timeit.repeat(function, number=1, repeat=_CALLS))
