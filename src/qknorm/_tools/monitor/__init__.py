"""Attention logits, entropy and the size of q and k, while a model runs."""

import os
from typing import TYPE_CHECKING

from ..._util.extras import require
from ..._util.values import count, number, optional_path

if TYPE_CHECKING:
    from torch import nn

    from .passes import Monitor

__all__ = ["monitor"]

THRESHOLD = 1_000.0


def monitor(
    model: "nn.Module",
    *,
    every: int = 1,
    threshold: float | None = THRESHOLD,
    log: str | os.PathLike[str] | None = None,
) -> "Monitor":
    """A context manager that records the largest logit, entropy, and RMS of q and k, per head.

    Args:
        model: Made of `qknorm.torch` layers, or from transformers. Each call of it is a step.
        every: Measure the steps whose number is a multiple of this. They count from 0.
        threshold: Warn when a layer's logit first passes this, or is not finite. None never warns.
        log: A JSON Lines file, which gains a line for each measured step.
    """
    every, path = count("every", every), optional_path("log", log)
    threshold = None if threshold is None else number("threshold", threshold, "positive")
    require("torch", "torch")
    from .passes import Monitor

    return Monitor(model, every, threshold, path)
