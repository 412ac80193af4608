"""Time the op beside its peers and beside a copy of the same bytes."""

import argparse
from typing import Any

from .._tools.bench import grid, plot
from .._tools.bench.targets import fastest_peer, ratio
from .._util.extras import require
from .._util.values import count
from . import bench_gpu, bench_model, reports, terminal
from .terminal import duration, say, show_table


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", default=None, help="the whole grid, which takes longer")
    add("--model", action="store_true", default=None, help="a whole model, patched and unpatched")
    add("--device", default="cpu", help="cpu, cuda or cuda:N; default cpu")
    add("--rounds", type=int, default=9, metavar="N", help="turns for each contender; default 9")
    add("--threads", type=int, metavar="N", help="for every contender; default PyTorch's setting")
    reports.add_options(parser)


def run(args: argparse.Namespace) -> None:
    rounds = count("--rounds", args.rounds)
    if args.device != "cpu":
        reports.refuse(args, f"--device {args.device}", "full", "model", "threads", "plot")
    elif args.model:
        reports.refuse(args, "--model", "full", "plot")
    reports.check_options(args)
    torch = require("torch", "bench")
    if args.threads is not None:
        torch.set_num_threads(count("--threads", args.threads))
    if args.device != "cpu":
        report, table = bench_gpu.measure(args.device, rounds), bench_gpu.show
    elif args.model:
        report, table = bench_model.measure(rounds), bench_model.show
    else:
        report, table = _measure(bool(args.full), rounds), show
    reports.deliver(args, report, lambda: table(report), lambda: plot.figure(report))


def _measure(full: bool, rounds: int) -> dict[str, Any]:
    from .._tools.bench.run import run

    cases = grid.full_cases() if full else grid.default_cases()
    return run(terminal.with_progress(cases), rounds, full=full)


def _times(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}x"


def show(report: dict[str, Any]) -> None:
    machine = report["machine"]
    say(f"{machine['cpu']}, {machine['instruction_set']}, {machine['threads']} threads")
    rows = []
    for row in report["rows"]:
        peer = fastest_peer(row)
        case = "{framework} {op} {model} {batch}x{tokens} {dtype}".format(**row)
        rows.append(
            (
                case.removeprefix("torch ").replace("gemma3-", ""),
                row["mode"],
                duration(row["seconds"][grid.OURS]),
                _times(ratio(row, grid.OURS, grid.LIMIT), 2),
                _times(ratio(row, grid.EAGER), 1),
                _times(ratio(row, grid.COMPILED), 1),
                _times(ratio(row, peer), 2),
                peer or "",
            )
        )
    speed_ups = ["speed-up over eager", "over compiled", "over the fastest peer", "which is"]
    show_table(["case", "mode", "qknorm", "time over a copy", *speed_ups], rows, text_columns=2)
    show_table(
        ["measure (the worst case, unless it is a geometric mean)", "value", "target", ""],
        [
            (t["measure"], f"{t['value']:.2f}", t["target"], "met" if t["met"] else "MISSED")
            for t in report["targets"]
        ],
        text_columns=1,
    )
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: {reason}")
