"""Train small models with no control, the soft-cap and QK-norm, over a range of learning rates."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from .._tools.study import FOLDER, plot, study
from .._tools.study.recipe import CONTROLS, Recipe
from .._tools.study.summary import Run, capped_loss, grouped
from . import reports, terminal
from .terminal import say, show_table


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="train on this; default Python's own source")
    add("--full", action="store_true", help="seven rates and three seeds, instead of four and one")
    add("--rates", type=float, nargs="+", metavar="RATE", help="peak learning rates to use instead")
    about = "training steps in each run; default %(default)s"
    add("--steps", type=int, default=Recipe.steps, metavar="N", help=about)
    add("--folder", default=FOLDER, help="keeps finished runs, to resume from; default %(default)s")
    reports.add_options(parser)


def run(args: argparse.Namespace) -> None:
    reports.check_options(args)
    report = study(
        args.text,
        full=args.full,
        rates=args.rates,
        steps=args.steps,
        folder=args.folder,
        progress=terminal.with_progress,
    )
    reports.deliver(args, report, lambda: show(report, args.folder), lambda: plot.figure(report))


def _mean_and_range(values: Sequence[float], style: str) -> str:
    mean = f"{fmean(values):{style}}"
    return mean if len(values) == 1 else f"{mean} ({min(values):{style}} to {max(values):{style}})"


def _loss(runs: list[Run]) -> str:
    losses = [capped_loss(run) for run in runs]
    failed = sum(loss == run["initial_loss"] for loss, run in zip(losses, runs, strict=True))
    return _mean_and_range(losses, ".3f") + (f", {failed} diverged" if failed else "")


def _logit(runs: list[Run]) -> str:
    return _mean_and_range([run["max_logit"] for run in runs], ",.0f")


def show(report: dict[str, Any], folder: str) -> None:
    by_rate = [grouped(report["runs"], control, "rate") for control in CONTROLS]
    sensitivity = [report["sensitivity"][control] for control in CONTROLS]

    def rows(cell: Callable[[list[Run]], str]) -> list[list[str]]:
        return [[f"{rate:g}", *(cell(runs[rate]) for runs in by_rate)] for rate in by_rate[0]]

    say("Text: {name}, {bytes:,} bytes".format(**report["text"]))
    if (seeds := len(sensitivity[0])) > 1:
        say(f"Each figure is the mean of {seeds} seeds, with their range.")
    say("Held-out loss in nats per byte:")
    last = ["sensitivity", *(_mean_and_range(values, ".3f") for values in sensitivity)]
    show_table(["rate", *CONTROLS], [*rows(_loss), last], text_columns=1)
    say("Largest attention logit during training, before any cap:")
    show_table(["rate", *CONTROLS], rows(_logit), text_columns=1)
    say(f"The runs are kept in {folder}, and will not be repeated.")
