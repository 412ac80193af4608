"""The benchmark on the CPU."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..._frontends.torch.private import BackendCompilerFailed
from . import allocator, growth, jax_peers, onnx_peer, openvino_peer, suites
from .contenders import ON_ANY_DEVICE, Sources, time_case
from .grid import LIMIT, OURS, Case, Contender
from .inputs import Inputs
from .report import Report, new_report
from .targets import cpu_targets, judge

_SOURCES: dict[str, Sources] = {
    "torch": {
        **ON_ANY_DEVICE,
        onnx_peer.NAME: onnx_peer.onnx_runtime,
        openvino_peer.NAME: openvino_peer.openvino,
    },
    "jax": {"JAX": jax_peers.contenders},
}


def run(
    cases: Iterable[Case], rounds: int, suite_names: Iterable[str] = (), *, full: bool
) -> Report:
    report = new_report("qknorm-bench", rounds, allocator_pinned=allocator.pin_thresholds())
    # First, while no peer has threads or memory of its own.
    parts = [suites.run(name, rounds, torch.device("cpu")) for name in suite_names]
    report["suites"] = {part["suite"]: part["rows"] for part in parts}
    report["growth"] = growth.measure(rounds) if full else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation for com")
        for case in cases:
            report["rows"] += _time_case(case, rounds, report["skipped"])
    targets = [target for part in parts for target in part["targets"]]
    return report | {"targets": targets + judge(cpu_targets(report))}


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
