"""A picture of one step: a layer-by-head heat map of each figure."""

from typing import Any

import numpy as np

from ..._monitor.records import Record
from ..._util.extras import require

TITLES = {
    "max_logit": "largest logit",
    "entropy": "entropy in nats",
    "q_rms": "RMS of q",
    "k_rms": "RMS of k",
}


def figure(record: Record, title: str) -> Any:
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
