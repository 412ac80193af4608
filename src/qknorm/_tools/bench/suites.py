"""The smaller benchmarks. Each is a module with `rows(rounds, device)` and `targets(rows)`."""

import importlib
from collections.abc import Callable

import torch

from ..._frontends.torch import fallback
from . import allocator
from .report import Report, new_report
from .targets import judge


def run(
    name: str,
    rounds: int,
    device: torch.device,
    on_row: Callable[[Report], object] = lambda report: None,
) -> Report:
    suite = importlib.import_module(f"{__package__}.{name}")
    report = new_report("qknorm-bench-suite", rounds, suite=name, device=str(device))
    allocator.pin_thresholds()
    with fallback.forbidden():
        for row in suite.rows(rounds, device):
            report["rows"].append(row)
            report["targets"] = judge(suite.targets(report["rows"]))
            on_row(report)
    return report
