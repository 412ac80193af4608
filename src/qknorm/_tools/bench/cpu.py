"""The benchmark on the CPU."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ..._frontends.torch.private import BackendCompilerFailed
from . import allocator, growth, jax_peers, onnx_peer
from .contenders import ON_ANY_DEVICE, Sources, time_case
from .grid import LIMIT, OURS, Case, Contender
from .inputs import Inputs
from .report import Report, new_report
from .targets import cpu_targets, judge

_SOURCES: dict[str, Sources] = {
    "torch": {**ON_ANY_DEVICE, onnx_peer.NAME: onnx_peer.onnx_runtime},
    "jax": {"JAX": jax_peers.contenders},
}


def run(cases: Iterable[Case], rounds: int, *, full: bool) -> Report:
    report = new_report("qknorm-bench", rounds, allocator_pinned=allocator.pin_thresholds())
    report["rows"] = [row for case in cases for row in _time_case(case, rounds, report["skipped"])]
    report["growth"] = growth.measure(rounds) if full else {}
    return report | {"targets": judge(cpu_targets(report))}


def _time_case(case: Case, rounds: int, skipped: dict[str, str]) -> Sequence[dict[str, Any]]:
    inputs = Inputs(case)

    @contextmanager
    def setting(contender: Contender) -> Iterator[None]:
        large = inputs.xs[0].nbytes >= allocator.NEW_PAGES_BYTES
        with allocator.no_large_holes() if large else nullcontext(), contender.setting():
            yield

    rows = time_case(
        _SOURCES[case.framework], inputs, rounds, skipped,
        excused=BackendCompilerFailed, setting=setting, clocks={"seconds": None},
    )  # fmt: skip
    seconds = {row["mode"]: row["seconds"] for row in rows}
    for name, fresh in seconds.get("forward", {}).items():
        if "out" in seconds and name not in (OURS, LIMIT):  # a peer enters its better form
            seconds["out"][name] = min(fresh, seconds["out"].get(name, fresh))
    return rows
