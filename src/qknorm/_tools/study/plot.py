"""A picture of a study: held-out loss and the largest logit against the learning rate."""

from statistics import fmean
from typing import Any

from ..._util.extras import require
from .summary import capped_loss, grouped

_STYLES = {
    "none": ("no control", "#D55E00", "s"),
    "soft-cap": ("soft-cap", "#666666", "^"),
    "qk-norm": ("QK-norm", "#0072B2", "o"),
}


def figure(report: dict[str, Any]) -> Any:
    picture = require("matplotlib.figure", "plot").Figure((10, 4), dpi=130, layout="constrained")
    left, right = picture.subplots(1, 2, sharex=True)
    for control, (name, color, marker) in _STYLES.items():
        by_rate = grouped(report["runs"], control, "rate")
        rates, sensitivity = list(by_rate), report["sensitivity"][control]
        label = f"{name}: sensitivity {fmean(sensitivity):.2f}"
        for axes, value_of in ((left, capped_loss), (right, lambda run: run["max_logit"])):
            values = [[value_of(run) for run in runs] for runs in by_rate.values()]
            low, mean, high = (list(map(f, values)) for f in (min, fmean, max))
            axes.plot(rates, mean, color=color, marker=marker, label=label)
            axes.fill_between(rates, low, high, color=color, alpha=0.2, linewidth=0)
    left.set(title="Held-out loss", ylabel="nats per byte", xscale="log")
    right.set(title="Largest attention logit, before any cap", yscale="log")
    for axes in (left, right):
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.set_xlabel("peak learning rate")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    left.legend()
    about = "{layers} layers of width {width}, {steps} steps of {batch} × {tokens} bytes."
    seeds = len(sensitivity)
    spread = "One seed." if seeds == 1 else f"Mean and range of {seeds} seeds."
    picture.supxlabel(f"{about.format(**report['recipe'])} {spread}", fontsize=9)
    return picture
