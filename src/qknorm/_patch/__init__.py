"""`patch` and `unpatch` for PyTorch models. docs/models.md says how they work."""

from typing import TYPE_CHECKING, Any

from .._util.extras import require

if TYPE_CHECKING:
    from .report import PatchReport

__all__ = ["patch", "unpatch"]


def patch(model: Any, *, norms: bool = True) -> "PatchReport":
    """Run the QK-norm and RoPE of a model as one fused step.

    Only this instance changes, and it keeps its parameters. A norm or a RoPE function is skipped
    only where a trace shows that it does nothing else, and only for as long as all that it read
    stays the same. Calling this again looks at the model afresh.

    Args:
        model: A model of transformers, diffusers, timm or your own, or a diffusers pipeline.
        norms: Also run the model's other RMSNorms on `qknorm.rms_norm`.

    Returns:
        A report. `fused` lists the attention layers now fused, and `norm_only` those of them whose
        RoPE still runs their own code. `skipped` maps each other layer to the reason, and `norms`
        lists the other norms that were changed.

    Raises:
        ValueError: No QK-norm was found in the model. It is left as it was.
    """
    require("torch", "torch")
    from .model import patch

    return patch(model, norms)


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    require("torch", "torch")
    from .model import unpatch

    unpatch(model)
