"""The benchmark on a GPU. The result is a report: the dict that `--json` writes."""

import statistics
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch

from ..machine import describe_gpu, describe_machine
from ..timing import interleaved
from . import gpu_peers
from .contenders import ON_ANY_DEVICE, checked
from .grid import LIMIT, OURS, Case, Contender
from .inputs import Inputs

FORMAT = {"format": "qknorm-gpu-bench", "version": 1}
TARGET_TOKENS, TARGET_SHARE = 4096, 0.9

_SCRATCH_BYTES = 2**29  # twice the largest cache of today's GPUs
_CALLS, _MOST_SWEEPS = 5, 64


def cases() -> list[Case]:
    grid = product(("gemma3-1b", "gemma3-4b", "gemma3-27b"), ("bfloat16", "float32"))
    return [
        *(Case("qk_norm", model, 1, TARGET_TOKENS, dtype) for model, dtype in grid),
        Case("qk_norm", "gemma3-4b", 32, 1, "bfloat16", ("forward",)),
        Case("rms_norm", "gemma3-27b", 1, TARGET_TOKENS, "bfloat16"),
    ]


def _limit(inputs: Inputs) -> Iterator[Contender]:
    """One launch for q and k together, since a second costs a GPU a share of so short a copy."""
    x, dy = (torch.cat([t.flatten() for t in group]) for group in (inputs.xs, inputs.upstream))
    out = torch.empty_like(x)
    yield Contender(LIMIT, "forward", x.clone)
    yield Contender(LIMIT, "out", lambda: out.copy_(x))
    yield Contender(LIMIT, "train", lambda: (x.clone(), x + dy))


_SOURCES = {
    **ON_ANY_DEVICE,
    LIMIT: _limit,
    gpu_peers.LIGER: gpu_peers.liger,
    gpu_peers.FLASHINFER: gpu_peers.flashinfer,
}


def run(chosen: Iterable[Case], device: torch.device, rounds: int) -> dict[str, Any]:
    skipped: dict[str, str] = {}
    scratch = torch.zeros(_SCRATCH_BYTES // 4, device=device)
    with torch.cuda.device_of(scratch):
        rows = [row for case in chosen for row in _time_case(case, scratch, rounds, skipped)]
    return FORMAT | {
        "machine": describe_machine(),
        "back_end": describe_gpu(device),  # last, since any case may have made it plain code
        "rounds": rounds,
        "skipped": skipped,
        "rows": rows,
        "targets": judge(rows),
    }


def judge(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The worst share of a copy's bandwidth, for each op and mode."""
    shares: dict[str, list[float]] = {}
    for row in rows:
        if row["tokens"] == TARGET_TOKENS:
            measure = f"{row['op']}, {row['mode']}, share of a copy's bandwidth"
            shares.setdefault(measure, []).append(row["seconds"][LIMIT] / row["seconds"][OURS])
    target = f">= {TARGET_SHARE}"
    return [
        {
            "measure": measure,
            "value": min(found),
            "target": target,
            "met": min(found) >= TARGET_SHARE,
        }
        for measure, found in shares.items()
    ]


def _time_case(
    case: Case, scratch: torch.Tensor, rounds: int, skipped: dict[str, str]
) -> Iterator[dict[str, Any]]:
    inputs = Inputs(case, scratch.device)
    # Peers build their kernels as they run, and fail in any way.
    functions = {c: c.run for c in checked(_SOURCES, inputs, skipped, Exception)}

    @contextmanager
    def setting(contender: Contender) -> Iterator[None]:
        torch.cuda.synchronize()
        with contender.setting():
            yield

    clocks = {
        "seconds": interleaved(functions, rounds, setting, lambda f: device_seconds(f, scratch)),
        "host_seconds": interleaved(functions, rounds, setting, _host_seconds),
    }
    fields = {name: getattr(case, name) for name in ("op", "model", "batch", "tokens", "dtype")}
    for mode in case.modes:
        row = fields | {"bytes": sum(x.nbytes for x in inputs.xs), "mode": mode}
        for clock, times in clocks.items():
            row[clock] = {c.name: t for c, t in times.items() if c.mode == mode}
        yield row


def device_seconds(function: Callable[[], object], scratch: torch.Tensor) -> float:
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
