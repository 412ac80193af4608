"""Time the op beside its peers and beside a copy of the same bytes."""

import argparse
import re
import sys
from typing import Any

from .._tools.bench import grid, plot
from .._util.extras import require
from .._util.values import count
from . import bench_tables, reports, terminal

_IN_FULL = {"forms": "per_byte", "sweep": "sweep", "cache": "serving"}
_SUITES = _IN_FULL | {"host": "host", "tiles": "tiles", "norms": "norms", "monitor": "monitor_cost"}
_MODELS = {"gemma": "transformers", "flux": "diffusers", "wan": "diffusers", "vit": "timm"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", default=None, help="every form and target; takes minutes")
    add(
        "--model",
        nargs="*",
        choices=_MODELS,
        help="patched and unpatched: a whole Gemma 3, or one block of the others; default all",
    )
    add(
        "--suite",
        choices=_SUITES,
        help="instead, time real models' forms, every head size, writing into a cache (--full "
        "has these three), the host's share of a GPU call, a GPU's other tile sizes, each kind "
        "of norm, or what the monitor costs",
    )
    add("--device", default="cpu", help="where to run: cpu, cuda or cuda:N; default cpu")
    add("--rounds", type=int, default=9, metavar="N", help="turns for each contender; default 9")
    add("--threads", type=int, metavar="N", help="for every contender; default PyTorch's setting")
    reports.add_options(parser)


def run(args: argparse.Namespace) -> int:
    rounds, on_gpu = count("--rounds", args.rounds), args.device != "cpu"
    if on_gpu:
        reports.refuse(args, f"--device {args.device}", "full", "threads", "plot")
    if args.model is not None:
        reports.refuse(args, "--model", "full", "plot", "suite")
    if args.suite:
        reports.refuse(args, "--suite", "full", "plot")
        if on_gpu != (args.suite == "tiles"):
            needed = "cpu" if on_gpu else "cuda"
            raise ValueError(f"--device is {args.device}, but --suite {args.suite} needs {needed}")
    reports.check_options(args)
    torch = require("torch", "bench")
    if args.threads is not None:
        torch.set_num_threads(count("--threads", args.threads))
    from .._frontends.torch.fallback import FallbackError

    try:
        report = _measure(args, rounds, _gpu(args.device) if on_gpu else torch.device("cpu"))
    except FallbackError as error:
        raise ValueError(f"the kernel cannot be measured: {error}") from None
    reports.deliver(args, report, lambda: bench_tables.show(report), lambda: plot.figure(report))
    return 1 if report.get("failed") else 0


def _measure(args: argparse.Namespace, rounds: int, device: Any) -> dict[str, Any]:
    from .._tools.bench import cpu, gpu, suites

    if args.suite:
        return suites.run(_SUITES[args.suite], rounds, device)
    if args.model is not None:
        return _measure_models(args.model, rounds, device)
    if device.type != "cpu":
        return gpu.run(terminal.with_progress(gpu.cases()), device, rounds)
    if not args.full:
        return cpu.run(terminal.with_progress(grid.default_cases()), rounds, full=False)
    cases, names = grid.full_cases(), list(_IN_FULL.values())
    return cpu.run(terminal.with_progress(cases), rounds, terminal.with_progress(names), full=True)


def _measure_models(names: list[str], rounds: int, device: Any) -> dict[str, Any]:
    from .._tools.bench import blocks, patched
    from .._tools.bench.targets import block_targets, judge

    chosen, skipped = [], {}
    for name in dict.fromkeys(names or _MODELS):
        try:
            require(_MODELS[name], _MODELS[name])
            chosen.append(name)
        except ModuleNotFoundError as error:
            if names or name == "gemma":
                raise
            skipped[name] = str(error)
    is_fast = device.type != "cpu" or patched.has_bfloat16_products()
    reason = "PyTorch has no fast bfloat16 matrix products for this CPU"
    if "gemma" in chosen:
        from .._tools.bench import model

        cases = [c for c in model.CASES if is_fast or (c.dtype, c.step) != ("bfloat16", "train")]
        report = model.run(model.gemma_config(), terminal.with_progress(cases), rounds, device)
        skipped |= {} if is_fast else {"training in bfloat16": reason}
        chosen.remove("gemma")
    else:
        report = patched.new_model_report(rounds, device)
    for name in terminal.with_progress(chosen):
        report["blocks"] += blocks.run(name, rounds, device, time_bfloat16=is_fast)
        skipped |= {} if is_fast else {"timing whole blocks in bfloat16": reason}
    report["targets"] += judge(block_targets(report["blocks"]))
    for what, why in skipped.items():
        print(f"Skipped {what}: {why}", file=sys.stderr)
    return report | {"skipped": skipped}


def _gpu(name: str) -> Any:
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N (also for ROCm)")
    torch, index = require("torch", "bench"), int(match[1] or 0)
    if index >= (found := torch.cuda.device_count()):
        seen = "1 GPU" if found == 1 else f"{found or 'no'} GPUs"
        raise ValueError(f"--device is {name}, but PyTorch {torch.__version__} sees {seen}")
    return torch.device("cuda", index)
