"""A picture of a report: each contender's time over the limit, on the largest inputs."""

from statistics import geometric_mean
from typing import Any

from ..._util.extras import require
from .grid import LIMIT, OURS
from .targets import ratio

_TITLES = {"forward": "forward", "out": "forward with out=", "train": "forward plus backward"}


def figure(report: dict[str, Any]) -> Any:
    rows = [r for r in report["rows"] if r["op"] == "qk_norm" and r["framework"] == "torch"]
    tokens = max(row["tokens"] for row in rows)
    rows = [row for row in rows if row["tokens"] == tokens]
    dtypes, modes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("dtype", "mode"))
    names = dict.fromkeys(name for row in rows for name in row["seconds"])
    shown = [name for name in names if name != LIMIT and not name.startswith(f"{OURS},")]

    size = (3 + 2.8 * len(modes), 1 + 1.7 * len(dtypes))
    picture = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    grid = picture.subplots(len(dtypes), len(modes), sharex=True, sharey=True, squeeze=False)
    for dtype, line in zip(dtypes, grid, strict=True):
        for mode, axes in zip(modes, line, strict=True):
            cell = [row for row in rows if (row["dtype"], row["mode"]) == (dtype, mode)]
            for y, name in enumerate(shown):
                if ratios := [r for row in cell if (r := ratio(row, name, LIMIT))]:
                    color = "tab:blue" if name == OURS else "darkgray"
                    bars = axes.barh(y, geometric_mean(ratios), color=color)
                    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
            axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
            axes.set_title(f"{dtype}, {_TITLES[mode]}", fontsize=10)
            axes.set(xscale="log", xlim=(0.2, 300), ylim=(len(shown) - 0.4, -0.6))
            axes.set_yticks(range(len(shown)), shown)
            axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    picture.suptitle(f"Time over a copy of the same bytes, at {tokens:,} tokens (lower is better)")
    machine = report["machine"]
    picture.supxlabel(f"{machine['cpu']}, {machine['threads']} threads", fontsize=9)
    return picture
