"""Timing on a GPU: its clocks, CUDA graphs, and the host's share, for which a stub will do."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch

from ..._frontends.torch import self_test
from . import ours
from .case import Contender
from .inputs import Inputs
from .report import OURS

_CALLS, _MOST_SWEEPS = 5, 64


@cache
def scratch() -> torch.Tensor:
    return torch.zeros(2**27, device="cuda")  # twice the largest cache of today's GPUs


def device_seconds(function: Callable[[], object]) -> float:
    """The GPU's time for a call whose inputs are not in its cache.

    Sweeps over `scratch` empty the cache, and keep the GPU busy while the host queues the call.
    A call that the GPU reached sooner would count the host's time, so it is taken again.
    """
    times: list[float] = []
    sweeps = 1
    while len(times) < _CALLS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(sweeps):
            scratch().sum()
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


def host_seconds(function: Callable[[], object]) -> float:
    """The time to queue a call. So few calls cannot fill the queue."""
    torch.cuda.synchronize()
    return statistics.median(timeit.repeat(function, number=1, repeat=_CALLS))


def captured(function: Callable[[], Any], calls: int) -> Callable[[], Any]:
    """Replays a graph of `calls` calls, and gives the last one's results."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            results = function()
    replay: Callable[[], Any] = graph.replay
    return lambda: (replay(), results)[1]


def in_a_graph(inputs: Inputs, contender: Contender, mode: str = "graph") -> Contender:
    calls = 100 if inputs.case.tokens <= 64 else 10
    timed = cache(partial(captured, contender.run, calls))

    def results(_: object, own: Any = contender.results) -> Any:
        replay = captured(contender.run, 1)  # a second call may work on the first one's results
        contender.reset()
        return own(replay())

    checked = results if contender.results else None
    return Contender(contender.name, mode, lambda: timed()(), checked, calls=calls)


def in_place(inputs: Inputs) -> Iterator[Contender]:
    """An empty kernel, and the op on packed QKV."""
    from .stub_driver import empty

    x = inputs.packed.clone()
    nothing = Contender("an empty kernel", "out", lambda: empty[(1,)](x, x, x, x, 1, 1), None)
    xs, reset = tuple(inputs.unpack(x)[:2]), partial(x.copy_, inputs.packed)
    own = Contender(OURS, "out", ours.call(inputs, [*xs, *inputs.weights], xs), reset=reset)
    own = own if inputs.case.op == "qk_norm" else next(ours.qknorm(inputs))
    return (in_a_graph(inputs, contender) for contender in (nothing, own))


@contextmanager
def stub() -> Iterator[None]:
    from .stub_driver import stub_driver

    with stub_driver(), mock.patch.object(self_test, "run"):
        yield


def on_a_stub(inputs: Inputs) -> Iterator[Contender]:
    from .stub_driver import empty

    def plain(q: torch.Tensor = inputs.xs[0], k: torch.Tensor = inputs.xs[1]) -> None:
        empty[(1,)](q, k, torch.empty_like(q), torch.empty_like(k), q.numel(), 128)

    for own in ours.qknorm(inputs):
        yield Contender("a plain Triton launch and two allocations", own.mode, plain, None)
        yield own._replace(results=None)  # nothing is written
