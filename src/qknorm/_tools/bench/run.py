"""Running the benchmark. The result is a report: the dict that `--json` writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed

from ..machine import describe_machine
from ..timing import interleaved
from . import allocator, growth, jax_peers, onnx_peer
from .contenders import ON_ANY_DEVICE, Sources, checked
from .grid import LIMIT, OURS, Case, Contender
from .inputs import Inputs
from .targets import judge

FORMAT = {"format": "qknorm-bench", "version": 1}

_SOURCES: dict[str, Sources] = {
    "torch": {**ON_ANY_DEVICE, onnx_peer.NAME: onnx_peer.onnx_runtime},
    "jax": {"JAX": jax_peers.contenders},
}


def run(cases: Iterable[Case], rounds: int, *, full: bool) -> dict[str, Any]:
    pinned = allocator.pin_thresholds()
    skipped: dict[str, str] = {}
    rows = [row for case in cases for row in _time_case(case, rounds, skipped)]
    report = FORMAT | {
        "machine": describe_machine() | {"threads": torch.get_num_threads()},
        "rounds": rounds,
        "allocator_pinned": pinned,
        "skipped": skipped,
        "rows": rows,
        "growth": growth.measure(rounds) if full else {},
    }
    return report | {"targets": judge(report)}


def _time_case(case: Case, rounds: int, skipped: dict[str, str]) -> Sequence[dict[str, Any]]:
    inputs = Inputs(case)
    contenders = checked(_SOURCES[case.framework], inputs, skipped, BackendCompilerFailed)
    largest = inputs.xs[0].nbytes

    @contextmanager
    def setting(contender: Contender) -> Iterator[None]:
        large = largest >= allocator.NEW_PAGES_BYTES
        with allocator.no_large_holes() if large else nullcontext(), contender.setting():
            yield

    times = interleaved({c: c.run for c in contenders}, rounds, setting)
    seconds: dict[str, dict[str, float]] = {}
    for contender, time in times.items():
        best = seconds.setdefault(contender.mode, {})
        best[contender.name] = min(time, best.get(contender.name, time))
    for name, fresh in seconds.get("forward", {}).items():
        if "out" in seconds and name not in (OURS, LIMIT):  # a peer enters its better form
            seconds["out"][name] = min(fresh, seconds["out"].get(name, fresh))
    fields = ("framework", "op", "model", "batch", "tokens", "dtype")
    row = {name: getattr(case, name) for name in fields}
    sizes = {"bytes": sum(x.nbytes for x in inputs.xs), "largest_bytes": largest}
    return [row | sizes | {"mode": mode, "seconds": found} for mode, found in seconds.items()]
