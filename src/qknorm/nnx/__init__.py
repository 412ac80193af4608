"""Flax NNX modules."""

from .._util.extras import require

require("flax", "jax")

from ._norms import QKNorm  # noqa: E402

__all__ = ["QKNorm"]
