"""A call in the form that every kernel takes: plain settings, and a tuple of operands."""

from typing import NamedTuple, TypeAlias

from .._util.values import number, type_name
from .settings import GEMMA_NORM, Array, Norm, Rope, RopeTable, check_norm, rotated_channels

OPERAND_NAMES = (
    "q", "k", "q_weight", "k_weight", "q_bias", "k_bias", "positions", "rope.cos", "rope.sin"
)  # fmt: skip
RMS_OPERAND_NAMES = ("x", "", "weight", "", "", "", "", "", "")

Operands: TypeAlias = tuple[Array, ...]
"""The arrays of `OPERAND_NAMES`, with `None` for each one not given."""

Results: TypeAlias = tuple[Array, Array]
"""The arrays for q and for k. The second is `None` when k is."""

Options: TypeAlias = tuple[object, ...]
"""The arguments that are not arrays, as they came. None of them can change."""

NO_NORM, RMS_NORM, LAYER_NORM = range(3)


class Settings(NamedTuple):
    """Field for field the `Settings` of csrc/call.h."""

    kind: int
    eps: float
    weight_offset: float
    whole_projection: bool
    after_rope: bool
    rotary_dim: int  # 0 for no rotation
    interleaved: bool
    base: float
    factor: float
    query_scale: float
    has_head_axis: bool  # false for rms_norm

    def operand_names(self) -> tuple[str, ...]:
        return OPERAND_NAMES if self.has_head_axis else RMS_OPERAND_NAMES


def qk_norm_settings(
    head_dim: int,
    rope: Rope | RopeTable | None,
    has_positions: bool,
    query_scale: float,
    norm: Norm | None,
) -> Settings:
    if rope is not None and not isinstance(rope, (Rope, RopeTable)):
        raise TypeError(f"rope must be a Rope, a RopeTable or None, but got {type_name(rope)}")
    if isinstance(rope, Rope) and not has_positions:
        raise ValueError("rope is a Rope, which needs positions, but positions is None")
    if has_positions and not isinstance(rope, Rope):
        given = "None" if rope is None else "a RopeTable, which is already looked up by position"
        raise ValueError(f"positions would have no effect, since rope is {given}")
    check_norm(norm)
    fields = GEMMA_NORM if norm is None else norm
    return Settings(
        kind=NO_NORM if norm is None else RMS_NORM if norm.kind == "rms" else LAYER_NORM,
        eps=fields.eps,
        weight_offset=fields.weight_offset,
        whole_projection=fields.extent == "projection",
        after_rope=fields.after_rope and rope is not None,
        rotary_dim=rotated_channels(rope, head_dim),
        interleaved=rope is not None and rope.interleaved,
        base=rope.base if isinstance(rope, Rope) else 1.0,
        factor=rope.factor if isinstance(rope, Rope) else 1.0,
        query_scale=number("query_scale", query_scale, "any"),
        has_head_axis=True,
    )


def rms_norm_settings(eps: float, weight_offset: float) -> Settings:
    eps = number("eps", eps, "non-negative")
    weight_offset = number("weight_offset", weight_offset, "any")
    return Settings(RMS_NORM, eps, weight_offset, False, False, 0, False, 1.0, 1.0, 1.0, False)
