"""Attention logits, entropy and the size of q and k, while a model runs."""

import os
from typing import TYPE_CHECKING

from .._util.extras import require
from .._util.values import count, number, optional_path

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed import ProcessGroup
    from torch.optim import Optimizer

    from .steps import Monitor

__all__ = ["monitor"]

THRESHOLD = 1_000.0


def monitor(
    model: "nn.Module",
    *,
    every: int = 1,
    threshold: float | None = THRESHOLD,
    log: str | os.PathLike[str] | None = None,
    optimizer: "Optimizer | list[Optimizer] | tuple[Optimizer, ...] | None" = None,
    group: "ProcessGroup | None" = None,
) -> "Monitor":
    """A context manager that records the largest logit, entropy, and RMS of q and k, per head.

    Args:
        model: Any that calls `scaled_dot_product_attention`, FlexAttention, flash attention or
            `qknorm.torch.observe`, or is made of the layers of PyTorch, transformers or qknorm.
        every: Measure the steps whose number is a multiple of this. They count from 0.
        threshold: Warn when a layer's logit first passes this, or is not finite. None never warns.
        log: A JSON Lines file, which gains a line for each measured step.
        optimizer: One or several. A step ends when all have stepped, and is made of the passes in
            training mode since the last. Without any, each call of the model is a step.
        group: A record covers all of its ranks, and the first of them writes the log.
    """
    every, path = count("every", every), optional_path("log", log)
    threshold = checked_threshold(threshold)
    require("torch", "torch")
    from .optimizers import OptimizerMonitor
    from .steps import CallMonitor

    if optimizer is None:
        return CallMonitor(model, every, threshold, path, group)
    return OptimizerMonitor(optimizer, model, every, threshold, path, group)


def checked_threshold(threshold: object) -> float | None:
    return None if threshold is None else number("threshold", threshold, "positive")
