"""Show the largest logit and the entropy against the step, by layer, from a monitor's log."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from .._monitor import THRESHOLD
from .._tools.plot import figures
from .._tools.plot.history import History, Layer
from .._util.values import number
from . import reports, terminal
from .terminal import printable, say

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_PAST, _NOT_FINITE = "!", "x"
_MOST_COLUMNS, _LEAST_COLUMNS, _NAME_COLUMNS = 100, 10, 44

Values = NDArray[np.float64]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a log of qknorm.monitor, even one that is being written; several are set side by side"
    add("logs", type=Path, nargs="+", metavar="LOG", help=about)
    about = "mark the logits that pass X; default %(default)g"
    add("--threshold", type=float, default=THRESHOLD, metavar="X", help=about)
    add("--plot", type=Path, metavar="FILE", help="draw the result as .png, .svg or .pdf")
    parser.set_defaults(json=None)  # the log is JSON already


def run(args: argparse.Namespace) -> None:
    threshold = number("--threshold", args.threshold, "positive")
    reports.check_options(args)
    runs = [(printable(path), History(path, threshold)) for path in args.logs]

    def show() -> None:
        for title, history in runs:
            _show(title, history, threshold)

    reports.deliver(args, {}, show, lambda: figures.of_runs(runs, threshold))


def _show(title: str, history: History, threshold: float) -> None:
    console, curves = terminal.console(), history.curves()
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    names = [printable(name)[-_NAME_COLUMNS:] for name in history.layers]
    left = max(map(len, names))
    first, last = int(curves.steps[0]), history.last_step
    room = min(max(console.width - left - 12, _LEAST_COLUMNS), _MOST_COLUMNS)
    columns = _columns(curves.steps, room)

    def chart(values: Values, extreme: np.ufunc, symbol: Callable[[float], str]) -> None:
        cells = np.full((columns[-1] + 1, len(names)), np.nan)
        extreme.at(cells, columns, values.T)
        for name, row in zip(names, cells.T, strict=True):
            symbols = "".join(" " if math.isnan(x) else symbol(x) for x in row)
            latest = next((_figure(x) for x in row[::-1] if not math.isnan(x)), "")
            line = Text(symbols)
            line.highlight_regex(f"[{_PAST}{_NOT_FINITE}]", "bold red")
            console.print(Text.assemble(f"{name:<{left}}  ", line, f"  {latest}"), soft_wrap=True)
        say(f"{'step':<{left}}  {first:<{max(1, len(cells) - len(str(last)) - 1)}} {last}", "")

    def bar(share: float) -> str:
        return bars[round(min(max(share, 0), 1) * (len(bars) - 1))]

    def logit_symbol(logit: float) -> str:
        if logit > threshold:
            return _NOT_FINITE if math.isinf(logit) else _PAST
        return bar(math.log(max(logit / threshold, 1e-3), 1000) + 1)

    records = "1 record" if history.records == 1 else f"{history.records:,} records"
    say(f"{title}: {records}, of steps {first} to {last}", "")
    say(
        f"Largest logit, on a log scale from {threshold / 1000:,g} to the threshold of "
        f"{threshold:,g} ({_PAST} is past it, {_NOT_FINITE} is not finite), and the latest:"
    )
    chart(curves.max_logit, np.fmax, logit_symbol)
    most = float(np.nan_to_num(curves.entropy).max())
    say(f"Least entropy of a head, from 0 to {most:.3g} nats, and the latest:")
    chart(curves.entropy, np.fmin, lambda entropy: bar(entropy / (most or 1)))

    headers = ["layer", "largest logit", "at step", "past from", "not finite from", "least entropy"]
    rows = [(name, *_summary(layer)) for name, layer in history.layers.items()]
    terminal.show_table(headers, rows, text_columns=1)
    past = sum(
        (layer.first_past, layer.first_not_finite) != (None, None)
        for layer in history.layers.values()
    )
    say(f"{past} of {len(names)} layers passed the threshold of {threshold:,g}.", "")


def _figure(value: float) -> str:
    if math.isinf(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.4g}"


def _columns(steps: NDArray[np.int64], room: int) -> NDArray[np.intp]:
    """Each point's column, in proportion to its step. Evenly spaced steps leave no gaps."""
    if len(steps) == 1:
        return np.zeros(1, np.intp)
    offsets = steps - float(steps[0])
    per_column = max(float(np.median(np.diff(offsets))), offsets[-1] / (room - 1), 1)
    return np.rint(offsets / per_column).astype(np.intp)


def _summary(layer: Layer) -> list[object]:
    peak = ["", ""] if layer.peak is None else [f"{layer.peak[0]:,.2f}", layer.peak[1]]
    firsts = ["" if step is None else step for step in (layer.first_past, layer.first_not_finite)]
    return [*peak, *firsts, "" if math.isinf(layer.least_entropy) else f"{layer.least_entropy:.3f}"]
