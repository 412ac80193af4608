"""Have a transformers model read a text, and map each head's largest attention logit."""

import argparse
from pathlib import Path

import numpy as np
from rich.text import Text

from .._monitor import THRESHOLD
from .._monitor.records import Record, as_json
from .._tools import pretrained
from .._tools.plot import figures
from .._util.values import count, number
from . import reports, terminal
from .terminal import printable, say, with_progress

# xterm's colours, from dark blue to yellow
_SHADES = ("231 17", "231 19", "231 25", "231 30", "16 35", "16 77", "16 148", "16 226")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder with safetensors weights, or a hub name")
    add("--text", type=Path, required=True, metavar="FILE", help="what the model reads")
    add("--tokens", type=int, default=1024, metavar="N", help="read at most N tokens; default 1024")
    about = "the dtype that the model runs in; default float32"
    add("--dtype", choices=pretrained.DTYPES, default="float32", help=about)
    about = "count the heads whose largest logit passes X; default %(default)g"
    add("--threshold", type=float, default=THRESHOLD, metavar="X", help=about)
    reports.add_options(parser)


def run(args: argparse.Namespace) -> None:
    most = count("--tokens", args.tokens)
    threshold = number("--threshold", args.threshold, "positive")
    reports.check_options(args)
    record, tokens = pretrained.run_on_text(args.model, args.text, most, args.dtype, with_progress)
    title = printable(f"{args.model} on the first {tokens:,} tokens of {args.text.name}")
    report = as_json(record) | {"model": args.model, "tokens": tokens, "dtype": args.dtype}
    reports.deliver(
        args,
        report,
        lambda: _show(title, record, threshold),
        lambda: figures.of_step(record, title),
    )


def _show(title: str, record: Record, threshold: float) -> None:
    logits = np.concatenate([heads.max_logit for heads in record.layers.values()])
    top = logits[np.isfinite(logits)].max(initial=1.0)
    width = max(3, *(len(f"{logit:.0f}") for logit in logits)) + 1
    most_heads = max(len(heads.max_logit) for heads in record.layers.values())
    say(title, "Largest logit, with a column for each head:")
    say("layer" + "".join(f"{head:>{width}}" for head in range(most_heads)))
    console = terminal.console()
    for layer, heads in enumerate(record.layers.values()):
        line = Text(f"{layer:>5}")
        for logit in heads.max_logit:
            share = np.clip(np.nan_to_num(logit / top, nan=1.0), 0, 1)
            ink, paper = _SHADES[round(share * (len(_SHADES) - 1))].split()
            line.append(f"{logit:>{width}.0f}", f"color({ink}) on color({paper})")
        console.print(line, soft_wrap=True)

    places = [(name, head) for name, h in record.layers.items() for head in range(len(h.entropy))]
    rows = []
    for key, figure in figures.TITLES.items():
        values = np.concatenate([getattr(heads, key) for heads in record.layers.values()])
        name, head = places[values.argmin() if key == "entropy" else values.argmax()]
        spread = (f"{f(values):,.2f}" for f in (np.min, np.median, np.max))
        rows.append([figure, f"{name}, head {head}", *spread])
    terminal.show_table(["", "most extreme", "least", "median", "most"], rows, text_columns=2)
    over = np.count_nonzero(~(logits <= threshold))
    say(f"{over} of {len(logits)} heads are past the threshold of {threshold:,g}.")
