"""A picture of a report: each contender's time over a copy."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from ..._util.extras import require
from .forms import SWEEP
from .grid import LIMIT, OURS
from .targets import Row, fastest_peer, ratio

_TITLES = {"forward": "forward", "out": "forward with out=", "train": "forward plus backward"}
_AT_A_COPY = {"color": "black", "linewidth": 0.8, "linestyle": ":"}


def figure(report: dict[str, Any]) -> Any:
    rows = [r for r in report["rows"] if r["op"] == "qk_norm" and r["framework"] == "torch"]
    sweep = report.get("suites", {}).get("sweep")
    picture = _by_form(rows, sweep) if sweep else _by_contender(rows)
    machine = report["machine"]
    picture.supxlabel(f"{machine['cpu']}, {machine['threads']} threads", fontsize=9)
    return picture


def _new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def _by_form(rows: list[Row], sweep: list[Row]) -> Any:
    """Each form beside its fastest peer, and below them every head size."""
    picture = _new_figure(10, 9)
    panels = picture.subplot_mosaic([["forward", "train"], ["sweep"] * 2], height_ratios=[5, 2])
    for mode in ("forward", "train"):
        axes, cell = panels[mode], [r for r in rows if r["mode"] == mode and r["tokens"] > 1]
        for y, row in enumerate(cell):
            for shift, name, color in (
                (-0.2, OURS, "tab:blue"),
                (0.2, fastest_peer(row), "darkgray"),
            ):
                if value := ratio(row, name, LIMIT):
                    label = f"{value:.2f}" if name == OURS else f"{value:.1f}, {name}"
                    bars = axes.barh(y + shift, value, 0.4, color=color)
                    axes.bar_label(bars, [label], padding=3, fontsize=7)
        names = ["{model}, {dtype}".format(**row) for row in cell]
        axes.set_yticks(range(len(cell)), names if mode == "forward" else [""] * len(cell))
        axes.axvline(1, **_AT_A_COPY)
        axes.set(title=_TITLES[mode], xscale="log", xlim=(0.2, 300), ylim=(len(cell) - 0.4, -0.6))
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    curves = defaultdict(list)
    for row in sweep:
        for name, value in row["ratios"].items() if row["model"] in SWEEP else ():
            curves[f"{row['dtype']}, {name}"].append((row["head_dim"], value))
    axes = panels["sweep"]
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    axes.axhline(1, **_AT_A_COPY)
    axes.set(title="every head size, past the cache, with out=", xlabel="d", ylim=(0, None))
    axes.legend(fontsize=8, ncols=4)
    picture.suptitle("Time over a copy of the same bytes: qknorm in blue, the fastest peer in grey")
    return picture


def _by_contender(rows: list[Row]) -> Any:
    """On the largest inputs."""
    tokens = max(row["tokens"] for row in rows)
    rows = [row for row in rows if row["tokens"] == tokens]
    dtypes, modes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("dtype", "mode"))
    names = dict.fromkeys(name for row in rows for name in row["seconds"])
    shown = [name for name in names if name != LIMIT and not name.startswith(f"{OURS},")]

    picture = _new_figure(3 + 2.8 * len(modes), 1 + 1.7 * len(dtypes))
    grid = picture.subplots(len(dtypes), len(modes), sharex=True, sharey=True, squeeze=False)
    for dtype, line in zip(dtypes, grid, strict=True):
        for mode, axes in zip(modes, line, strict=True):
            cell = [row for row in rows if (row["dtype"], row["mode"]) == (dtype, mode)]
            for y, name in enumerate(shown):
                if ratios := [r for row in cell if (r := ratio(row, name, LIMIT))]:
                    color = "tab:blue" if name == OURS else "darkgray"
                    bars = axes.barh(y, geometric_mean(ratios), color=color)
                    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
            axes.axvline(1, **_AT_A_COPY)
            axes.set_title(f"{dtype}, {_TITLES[mode]}", fontsize=10)
            axes.set(xscale="log", xlim=(0.2, 300), ylim=(len(shown) - 0.4, -0.6))
            axes.set_yticks(range(len(shown)), shown)
            axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    picture.suptitle(f"Time over a copy of the same bytes, at {tokens:,} tokens (lower is better)")
    return picture
