"""A picture of a report: each form's time over a copy, beside its fastest peer's."""

from collections import defaultdict
from typing import Any

from ..._util.extras import require
from .forms import HEAD_SIZES
from .report import COPY, OURS, Report, fastest_peer

_TITLES = {"forward": "forward", "train": "forward plus backward"}
_AT_A_COPY = {"color": "black", "linewidth": 0.8, "linestyle": ":"}


def figure(report: Report) -> Any:
    rows = [row for row in report["rows"] if row["baseline"] == COPY and row["tokens"] > 1]
    curves = defaultdict(list)
    for row in (row for row in rows if row["model"] in HEAD_SIZES):
        for name in sorted(row["ratios"].keys() - {COPY}):
            point = HEAD_SIZES[row["model"]].head_dim, row["ratios"][name]
            curves[f"{row['dtype']}, {name}"].append(point)
    rows = [row for row in rows if row["benchmark"] == "the op" and row["op"] == "qk_norm"]
    if not rows:
        raise ValueError("--plot draws the op beside its peers, but this report has no such case")
    heights = [1.5 + len(rows) / 8, *[2.5] * bool(curves)]
    picture = require("matplotlib.figure", "plot").Figure((10, sum(heights)), layout="constrained")
    panels = picture.subplot_mosaic([[*_TITLES], ["d", "d"]][: len(heights)], height_ratios=heights)
    for mode, title in _TITLES.items():
        axes, cell = panels[mode], [row for row in rows if row["mode"] == mode]
        for y, row in enumerate(cell):
            for shift, name, color in ((-0.2, OURS, "tab:blue"), (0.2, fastest_peer(row), "gray")):
                value = row["ratios"][name]
                label = f"{value:.2f}" if name == OURS else f"{value:.1f}, {name}"
                bars = axes.barh(y + shift, value, 0.4, color=color)
                axes.bar_label(bars, [label], padding=3, fontsize=7, parse_math=False)
        names = ["{model}, {dtype}".format(**row) for row in cell]
        axes.set_yticks(range(len(cell)), names, parse_math=False)
        axes.axvline(1, **_AT_A_COPY)
        axes.set(title=title, xscale="log", xlim=(0.2, 300), ylim=(len(cell) - 0.4, -0.6))
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    if curves:
        for label, points in curves.items():
            panels["d"].plot(*zip(*points, strict=True), marker=".", label=label)
        panels["d"].axhline(1, **_AT_A_COPY)
        panels["d"].set(title="every head size, past the cache, with out=", xlabel="d", ylim=0)
        panels["d"].legend(fontsize=8, ncols=4)
    picture.suptitle("Time over a copy of the same bytes: qknorm in blue, the fastest peer in grey")
    picture.supxlabel("{cpu}, {threads} threads".format(**report["machine"]), fontsize=9)
    return picture
