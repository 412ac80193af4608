"""A picture of a report: each layer's multipliers and bound."""

import math
from typing import Any

from ..._util.extras import require
from .report import Inspection


def figure(report: Inspection) -> Any:
    reports = [report, report.against] if report.against else [report]
    picture = require("matplotlib.figure", "plot").Figure(figsize=(11, 3.6), layout="constrained")
    q_axes, k_axes, bound_axes = picture.subplots(1, 3, sharex=True)
    k_axes.sharey(q_axes)
    curves = []
    for i, one in enumerate(reports):
        x = [layer.index + 0.3 * i - 0.15 * (len(reports) - 1) for layer in one.layers]
        for axes, field in ((q_axes, "q_range"), (k_axes, "k_range")):
            ranges = [getattr(layer, field) or (math.nan, math.nan) for layer in one.layers]
            for at, ends in zip(x, ranges, strict=True):
                axes.plot([at, at], ends, "_-", color=f"C{i}")
        bounds = [layer.bound or math.nan for layer in one.layers]
        curves += bound_axes.plot(x, bounds, ".-", color=f"C{i}")
    what = "stored weight" if any(r.weight_offset is None for r in reports) else "multiplier"
    titles = (f"range of the q {what}", f"range of the k {what}", "bound on the logit")
    for axes, title in zip(picture.axes, titles, strict=True):
        axes.set(title=title, xlabel="layer")
        axes.locator_params(axis="x", integer=True)
    bound_axes.set_ylim(bottom=0)
    legend = picture.legend(curves, [f" {r.source}" for r in reports], loc="outside upper left")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return picture
