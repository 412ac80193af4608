"""Time the op beside its peers and beside a copy of the same bytes."""

import argparse
import re
from pathlib import Path

from .._tools.bench import plot
from .._tools.bench.report import Report, migrated
from .._util.extras import require
from .._util.texts import read_json
from .._util.values import count
from . import bench_tables, reports, terminal

_IN_FULL = ("forms", "sweep", "cache", "serving", "memory")
_SUITES = (*_IN_FULL, "host", "tiles", "norms", "monitor")
_MODELS = {"gemma": "transformers", "flux": "diffusers", "wan": "diffusers", "vit": "timm"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", default=None, help="every model and target; takes minutes")
    about = "patched and unpatched: a whole Gemma 3, or one block of the others; default all"
    add("--model", nargs="*", choices=_MODELS, help=about)
    about = (
        "instead, time real models' heads, every head size, writing into a cache, a server's other "
        "settings, peak memory (--full has these five), the host's share of a GPU call, a GPU's "
        "other tile sizes, other norms, or what the monitor costs"
    )
    add("--suite", choices=_SUITES, help=about)
    add("--device", help="where to run: cpu, cuda or cuda:N; default cpu")
    add("--rounds", type=int, metavar="N", help="how often each contender is timed; default 9")
    add("--threads", type=int, metavar="N", help="for every contender; default PyTorch's setting")
    add("--show", type=Path, metavar="FILE", help="measure nothing, and open a stored report")
    reports.add_options(parser)


def run(args: argparse.Namespace) -> int:
    reports.check_options(args)
    if not args.show:
        return _deliver(args, _measure(args, args.device or "cpu"))
    reports.refuse(args, "--show", "full", "model", "suite", "device", "rounds", "threads")
    try:
        return _deliver(args, migrated(read_json(args.show)))
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"{args.show} is not a whole report of a benchmark: {error!r}") from None


def _deliver(args: argparse.Namespace, report: Report) -> int:
    reports.deliver(args, report, lambda: bench_tables.show(report), lambda: plot.figure(report))
    return 1 if report.get("failed") else 0


def _measure(args: argparse.Namespace, device: str) -> Report:
    rounds, on_gpu = count("--rounds", 9 if args.rounds is None else args.rounds), device != "cpu"
    names = ["gpu"] if on_gpu else [*_IN_FULL, "peers"] if args.full else ["default"]
    if on_gpu:
        reports.refuse(args, f"--device {device}", "full", "threads", "plot")
    if args.model is not None:
        reports.refuse(args, "--model", "full", "plot", "suite")
        names = list(dict.fromkeys(args.model or _MODELS))
        for name in args.model or ["gemma"]:  # any other is skipped if its library is missing
            require(_MODELS[name], _MODELS[name])
    if args.suite:
        reports.refuse(args, "--suite", "full", "plot")
        if on_gpu != (args.suite == "tiles"):
            needed = "cpu" if on_gpu else "cuda"
            raise ValueError(f"--device is {device}, but --suite {args.suite} needs {needed}")
        names = [args.suite]
    torch = require("torch", "bench")
    if args.threads is not None:
        torch.set_num_threads(count("--threads", args.threads))
    if on_gpu:
        _select_gpu(device)
    from .._frontends.torch.fallback import FallbackError
    from .._tools.bench import runner, suites

    pieces = runner.pieces(benchmark for name in names for benchmark in suites.SUITES[name])
    try:
        return list(runner.run(terminal.with_progress(pieces), rounds, device))[-1]
    except FallbackError as error:
        raise ValueError(f"the kernel cannot be measured: {error}") from None


def _select_gpu(name: str) -> None:
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N (also for ROCm)")
    torch, index = require("torch", "bench"), int(match[1] or 0)
    if index >= (found := torch.cuda.device_count()):
        seen = "1 GPU" if found == 1 else f"{found or 'no'} GPUs"
        raise ValueError(f"--device is {name}, but PyTorch {torch.__version__} sees {seen}")
    torch.cuda.set_device(index)
