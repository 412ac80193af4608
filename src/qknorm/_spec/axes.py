"""`heads_first`: `[..., H, T, d]` is the op on views with those two axes swapped."""

from .settings import Array, Rope, RopeTable
from .validate import TRANSPOSE_HINT


def swapped(x: Array) -> Array:
    """Whatever has no such axes is left for validation to refuse."""
    return x.swapaxes(-3, -2) if getattr(x, "ndim", 0) >= 3 else x


def swapped_rope(rope: Rope | RopeTable | None, q: Array) -> Rope | RopeTable | None:
    if not isinstance(rope, RopeTable) or getattr(rope.cos, "ndim", 0) != getattr(q, "ndim", 0):
        return rope
    cos, sin = swapped(rope.cos), swapped(rope.sin)
    return type(rope)(cos=cos, sin=sin, rotary_dim=rope.rotary_dim, interleaved=rope.interleaved)


def explained(error: ValueError) -> ValueError:
    """An error about the views, for someone who passed the arrays."""
    message = str(error).removesuffix(TRANSPOSE_HINT)
    if "shape" in message:
        message += ". These shapes have T before heads, the other way from heads_first=True"
    return ValueError(message)
