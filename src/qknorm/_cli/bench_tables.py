"""A benchmark's report as tables."""

from collections.abc import Callable
from typing import Any

from .._tools.bench.grid import COMPILED, EAGER, EMPTY, LIMIT, OURS
from .._tools.bench.targets import Row, fastest_peer, judge, model_targets, ratio
from .terminal import duration, say, show_table

_MODELS = ("unpatched", "patched")
_SPEED_UPS = ["speed-up over eager", "over compiled", "over the fastest peer", "which is"]


def show(report: dict[str, Any]) -> None:
    machine = report["machine"]
    say(f"{machine['cpu']}, {machine['instruction_set']}, {machine['threads']} threads")
    _TABLES[report["format"]](report)
    # The first release's model reports have their targets in their rows alone.
    targets = report["targets"] if "targets" in report else judge(model_targets(report["rows"]))
    if targets:
        show_table(
            ["measure (the worst case, unless it is a geometric mean)", "value", "target", ""],
            [
                (t["measure"], f"{t['value']:.2f}", t["target"], "met" if t["met"] else "MISSED")
                for t in targets
            ],
            text_columns=1,
        )
    for label, key in (("Skipped", "skipped"), ("FAILED", "failed")):
        for name, reason in report.get(key, {}).items():
            say(f"{label} {name}: {reason}")


def _times(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}x"


def _op(report: dict[str, Any], headers: list[str], own: Callable[[Row], list[str]]) -> None:
    rows = []
    for row in report["rows"]:
        peer = fastest_peer(row)
        case = "{op} {model} {batch}x{tokens} {dtype}".format(**row).replace("gemma3-", "")
        case = f"jax {case}" if row.get("framework") == "jax" else case
        speed_ups = (_times(ratio(row, name)) for name in (EAGER, COMPILED, peer))
        rows.append(
            (case, row["mode"], duration(row["seconds"][OURS]), *own(row), *speed_ups, peer or "")
        )
    show_table(["case", "mode", "qknorm", *headers, *_SPEED_UPS], rows, text_columns=2)


def _cpu(report: dict[str, Any]) -> None:
    _op(report, ["time over a copy"], lambda row: [_times(ratio(row, OURS, LIMIT))])
    for rows in report.get("suites", {}).values():
        _paired(rows)


def _gpu(report: dict[str, Any]) -> None:
    def own(row: Row) -> list[str]:
        share, host = ratio(row, LIMIT), duration(row["host_seconds"][OURS])
        return [host, "" if share is None else f"{share:.0%}", _times(ratio(row, OURS, EMPTY))]

    say(report["back_end"])
    _op(report, ["on the host", "of a copy's bandwidth", "time over an empty kernel"], own)


def _model(report: dict[str, Any]) -> None:
    if report["rows"]:
        _whole_model(report)
    if report.get("blocks"):
        _blocks(report["blocks"])


def _blocks(rows: list[Row]) -> None:
    def timed(part: Row | None) -> list[str]:
        if part is None:
            return ["", ""]
        speed_up = "{} ({:.2f} to {:.2f})".format(_times(part["speed_up"]), *part["speed_up_range"])
        return [duration(part["seconds"]["unpatched"]), speed_up]

    say("One block with random weights: its forward pass unpatched, and what the patch gains")
    show_table(
        ["block", "dtype", "input", "stage", "speed-up", "whole", "speed-up", "saved", "less by"],
        [
            (
                row["model"],
                row["dtype"],
                "{batch}x{tokens}x{width}".format(**row),
                *timed(row["stage"]),
                *timed(row.get("block")),
                f"{row['saved_bytes']['unpatched'] / 1e6:.0f} MB",
                f"{row['saving']:.1%}",
            )
            for row in rows
        ],
        text_columns=3,
    )


def _whole_model(report: dict[str, Any]) -> None:
    rows, fields = report["rows"], ["dtype", "part", "step", "tokens"]
    say(f"Gemma 3 with {report['parameters'] / 1e6:.0f}M random parameters, batch 1")
    show_table(
        [*fields, *_MODELS, "speed-up", "range"],
        [
            (
                *(row[name] for name in fields),
                *(duration(row["seconds"][name]) for name in _MODELS),
                _times(row["speed_up"]),
                "{:.2f} to {:.2f}".format(*row["speed_up_range"]),
            )
            for row in rows
        ],
        text_columns=3,
    )
    show_table(
        ["saved for backward", *_MODELS, "less by"],
        [
            (
                f"{row['dtype']}, {row['part']}",
                *(f"{row['saved_bytes'][name] / 1e6:.0f} MB" for name in _MODELS),
                f"{row['saving']:.1%}",
            )
            for row in rows
            if "saved_bytes" in row
        ],
        text_columns=1,
    )


def _paired(rows: list[Row]) -> None:
    lines = []
    for row in rows:
        yardstick, seconds = next(iter(row["seconds"].items()))
        times = (f"{name} {duration(row['seconds'][name])}" for name in row["ratios"])
        case = row["case"].removeprefix("torch qk_norm ")
        ratios = ", ".join(map(_times, row["ratios"].values()))
        lines.append(
            (case, row["head_dim"], f"{yardstick} {duration(seconds)}", ", ".join(times), ratios)
        )
    show_table(["case", "d", "yardstick", "time", "per byte, over it"], lines, text_columns=1)


def _suite(report: dict[str, Any]) -> None:
    if all("ratios" in row for row in report["rows"]):
        return _paired(report["rows"])
    lines = []
    for row in report["rows"]:
        first = next(iter(row["seconds"]))
        for name, seconds in row["seconds"].items():
            case = row["case"] if name == first else ""
            lines.append((case, name, duration(seconds), _times(ratio(row, name, first))))
    show_table(["case", "contender", "time", "over the first"], lines, text_columns=2)


_TABLES = {
    "qknorm-bench": _cpu,
    "qknorm-gpu-bench": _gpu,
    "qknorm-bench-model": _model,
    "qknorm-bench-suite": _suite,
}
