"""Flax (linen) modules, with the parameter tree of the official Gemma code."""

from .._util.extras import require

require("flax", "jax")

from ._convert import params_from_torch, params_to_torch  # noqa: E402
from ._layers import Attention, Block  # noqa: E402
from ._norms import QKNorm  # noqa: E402

__all__ = ["Attention", "Block", "QKNorm", "params_from_torch", "params_to_torch"]
