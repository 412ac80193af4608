"""`patch` and `unpatch` for transformers models. docs/models.md says how they work."""

from typing import TYPE_CHECKING

from .._util.extras import require
from .report import PatchReport

if TYPE_CHECKING:
    from torch import nn

__all__ = ["patch", "unpatch"]


def patch(model: "nn.Module", *, norms: bool = True) -> PatchReport:
    """Run the QK-norm and RoPE of a transformers model as one fused step.

    Only this instance changes, and it keeps its parameters. A layer is fused once a small probe
    has shown that its results stay the same; any other is left alone. Calling this again looks at
    the model afresh.

    Args:
        model: A transformers model, or any module that holds one.
        norms: Also run the model's other RMSNorms on `qknorm.rms_norm`.

    Returns:
        A report. `fused` lists the attention layers now fused, `skipped` maps each other one to
        the reason, and `norms` lists the other norms that were changed.

    Raises:
        ValueError: The model has no QK-norm. It is left as it was.
    """
    require("torch", "transformers")
    from .model import patch

    return patch(model, norms)


def unpatch(model: "nn.Module") -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    require("torch", "transformers")
    from .model import unpatch

    unpatch(model)
