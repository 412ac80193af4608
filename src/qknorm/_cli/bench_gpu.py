"""`qknorm bench --device cuda`."""

import re
from typing import Any

from .._tools.bench.grid import COMPILED, EAGER, LIMIT, OURS
from .._tools.bench.targets import fastest_peer, ratio
from .._util.extras import require
from . import terminal
from .terminal import duration, say, show_table


def measure(name: str, rounds: int) -> dict[str, Any]:
    device = _device(name)
    from .._tools.bench import gpu

    return gpu.run(terminal.with_progress(gpu.cases()), device, rounds)


def _device(name: str) -> Any:
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N (also for ROCm)")
    torch, index = require("torch", "bench"), int(match[1] or 0)
    if index >= (found := torch.cuda.device_count()):
        seen = "1 GPU" if found == 1 else f"{found or 'no'} GPUs"
        raise ValueError(f"--device is {name}, but PyTorch {torch.__version__} sees {seen}")
    return torch.device("cuda", index)


def show(report: dict[str, Any]) -> None:
    say(report["back_end"])
    rows = []
    for row in report["rows"]:
        peer = fastest_peer(row)
        speed_ups = (ratio(row, name) for name in (EAGER, COMPILED, peer))
        rows.append(
            (
                "{op} {model} {batch}x{tokens} {dtype}".format(**row).replace("gemma3-", ""),
                row["mode"],
                duration(row["seconds"][OURS]),
                duration(row["host_seconds"][OURS]),
                f"{ratio(row, LIMIT):.0%}",
                *("" if value is None else f"{value:.2f}x" for value in speed_ups),
                peer or "",
            )
        )
    own = ["qknorm on the GPU", "on the host", "of a copy's bandwidth"]
    others = ["speed-up over eager", "over compiled", "over the fastest peer", "which is"]
    show_table(["case", "mode", *own, *others], rows, text_columns=2)
    for target in report["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        say("{measure}, at worst: {value:.2f} (target {target}): ".format(**target) + verdict)
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: {reason}")
