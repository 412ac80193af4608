"""The options `--json` and `--plot`, and sending a command's report where they say."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._util.extras import require
from .._util.files import check_destination, replacing

STDOUT = Path("-")


def add_options(parser: argparse.ArgumentParser, *, plot: bool = True) -> None:
    parser.set_defaults(plot=None)
    if plot:
        parser.add_argument(
            "--plot", type=Path, metavar="FILE", help="draw the result as .png, .svg or .pdf"
        )
    parser.add_argument(
        "--json",
        nargs="?",
        const=STDOUT,
        type=Path,
        metavar="FILE",
        help="write the report as JSON to FILE, or without FILE print it in place of the table",
    )


def check_options(args: argparse.Namespace) -> None:
    if args.json:
        check_destination(args.json)
    if args.plot:
        check_destination(args.plot, (".png", ".svg", ".pdf"))
        require("matplotlib", "plot")


def refuse(args: argparse.Namespace, mode: str, *options: str) -> None:
    for option in options:
        if getattr(args, option) is not None:
            raise ValueError(f"--{option} would have no effect with {mode}")


def deliver(
    args: argparse.Namespace,
    report: dict[str, Any],
    show: Callable[[], None],
    draw: Callable[[], Any] | None = None,
) -> None:
    """`show` prints the table, and `draw` makes a matplotlib figure."""
    text = json.dumps(report, indent=1)
    if args.json == STDOUT:
        print(text)
    else:
        if args.json:
            with replacing(args.json) as file:
                file.write(f"{text}\n".encode())
        show()
    if args.plot and draw:
        with replacing(args.plot) as file:
            draw().savefig(file, format=args.plot.suffix[1:].lower())
