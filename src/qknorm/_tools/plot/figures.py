"""Pictures: of one step by layer and head, and of runs by step and layer."""

from typing import Any

import numpy as np

from ..._monitor.records import Record
from ..._util.extras import require
from .history import History

TITLES = {
    "max_logit": "largest logit",
    "entropy": "entropy in nats",
    "q_rms": "RMS of q",
    "k_rms": "RMS of k",
}
_MOST_IN_LEGEND = 12


def of_step(record: Record, title: str) -> Any:
    layers = list(record.layers.values())
    size = (13, min(12, 2.5 + 0.12 * len(layers)))
    picture = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    panels = picture.subplots(1, len(TITLES), sharex=True, sharey=True)
    for axes, (key, name) in zip(panels, TITLES.items(), strict=True):
        grid = np.full((len(layers), max(len(heads.entropy) for heads in layers)), np.nan)
        for row, heads in zip(grid, layers, strict=True):
            row[: len(heads.entropy)] = getattr(heads, key)
        picture.colorbar(axes.imshow(grid, aspect="auto", interpolation="nearest"))
        axes.set(title=name, xlabel="head")
        axes.locator_params(integer=True, min_n_ticks=1)
    panels[0].set_ylabel("layer")
    picture.suptitle(title, parse_math=False)
    return picture


def of_runs(runs: list[tuple[str, History]], threshold: float) -> Any:
    """A column for each titled run, on the same scales."""
    size = (2 + 5 * len(runs), 6)
    picture = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    panels = picture.subplots(2, len(runs), sharex="col", sharey="row", squeeze=False)
    # A logarithmic axis has no place for a largest logit that is negative.
    positive = not any((run.curves().max_logit <= 0).any() for _, run in runs)
    panels[0, 0].set(ylabel="largest logit of any head", yscale="log" if positive else "symlog")
    panels[1, 0].set(ylabel="least entropy of any head, in nats")
    for (title, run), (top, bottom) in zip(runs, panels.T, strict=True):
        top.set_title(title, parse_math=False)
        _draw_run(picture, top, bottom, run)
        top.axhline(threshold, color="#D55E00", linestyle="--", linewidth=1)
        place = {"xycoords": ("axes fraction", "data"), "color": "#D55E00", "va": "top"}
        top.annotate(f"threshold {threshold:,g}", (0.01, threshold), fontsize=9, **place)
    return picture


def _draw_run(picture: Any, top: Any, bottom: Any, run: History) -> None:
    from matplotlib import cm, colors

    curves, layers = run.curves(), len(run.layers)
    shades = cm.ScalarMappable(colors.Normalize(0, max(1, layers - 1) * 1.1), "viridis")
    marker, lines = "." if len(curves.steps) <= 50 else None, []
    for i, known in enumerate(curves.known):
        style = {"color": shades.to_rgba(np.array(i)), "linewidth": 1.2, "marker": marker}
        lines += top.plot(curves.steps[known], curves.max_logit[i, known], **style)
        bottom.plot(curves.steps[known], curves.entropy[i, known], **style)
    if len(broken := curves.steps[np.isposinf(curves.max_logit).any(0)]):
        at_the_top = {"transform": top.get_xaxis_transform(), "color": "#D55E00"}
        top.plot(broken, np.full(len(broken), 0.97), "x", label="not finite", **at_the_top)
        top.legend(fontsize=8, loc="lower right")
    if layers <= _MOST_IN_LEGEND:
        names = [ascii(name[-40:])[1:-1] for name in run.layers]
        for text in bottom.legend(lines, names, fontsize=8).get_texts():
            text.set_parse_math(False)
    else:
        picture.colorbar(shades, ax=[top, bottom], label="layer").ax.set_ylim(0, layers - 1)
    bottom.set_xlabel("step")
    bottom.locator_params("x", integer=True, min_n_ticks=1)
    for axes in (top, bottom):
        axes.grid(alpha=0.3)
