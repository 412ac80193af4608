"""A call in the form that every kernel takes: plain settings, and operands by name."""

from typing import NamedTuple, TypeAlias

from numpy import generic

from .._util.values import number, type_name
from .settings import (
    GEMMA_NORM,
    Array,
    Norm,
    Rope,
    RopeTable,
    check_norm,
    checked_eps,
    rotated_channels,
)


class Operands(NamedTuple):
    """A call's arrays, or something else about each. The x of `rms_norm` is `q`."""

    q: Array
    k: Array = None
    q_weight: Array = None
    k_weight: Array = None
    q_bias: Array = None
    k_bias: Array = None
    positions: Array = None
    cos: Array = None
    sin: Array = None

    def of_side(self, side: str) -> tuple[Array, Array, Array]:
        """The input, weight and bias of `"q"` or of `"k"`."""
        if side == "q":
            return self.q, self.q_weight, self.q_bias
        return self.k, self.k_weight, self.k_bias


class Results(NamedTuple):
    """The outputs, or their gradients."""

    q: Array
    k: Array = None


class Cache(NamedTuple):
    """The arrays that `qk_norm_into_cache` adds. Its results are `(q, k_cache, v_cache)`."""

    v: Array
    slots: Array
    k_cache: Array
    v_cache: Array
    k_scale: Array = None
    v_scale: Array = None


class Wanted(NamedTuple):
    """The gradients that a backward pass makes. A side without its input's is skipped whole."""

    q: bool
    k: bool
    q_weight: bool
    k_weight: bool
    q_bias: bool
    k_bias: bool

    @staticmethod
    def given(needed: "Wanted", upstream: Results) -> "Wanted":
        """What to make for the gradients `needed`, of which only those with an upstream exist."""
        q = upstream.q is not None and (needed.q or needed.q_weight or needed.q_bias)
        k = upstream.k is not None and (needed.k or needed.k_weight or needed.k_bias)
        weights = q and needed.q_weight, k and needed.k_weight
        return Wanted(q, k, *weights, q and needed.q_bias, k and needed.k_bias)


Arrays: TypeAlias = tuple[Array, ...]
"""Any of the above as a bare tuple, which is quicker to make."""

Options: TypeAlias = tuple[object, ...]
"""The arguments that are not arrays, as they came. None of them can change."""

OPERAND_NAMES = Operands(*Operands._fields)._replace(cos="rope.cos", sin="rope.sin")
_RMS_OPERAND_NAMES = Operands("x", q_weight="weight")

NO_NORM, RMS_NORM, LAYER_NORM = range(3)

_NO_ANGLES = Rope(base=1.0)
_TABLE_ADVICE = (
    ". For (cos, sin) with an entry for each pair, pass RopeTable(cos=cos, sin=sin); with one for "
    "each channel, RopeTable.from_full(cos, sin). Add interleaved=True if neighbours are paired"
)


class Settings(NamedTuple):
    """Field for field the `Settings` of csrc/runtime/call.h."""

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
    magnitude: float = 1.0
    frequencies: tuple[float, ...] | None = None
    axes: tuple[int, ...] | None = None  # only if the first axis of positions is theirs

    def operand_names(self) -> Operands:
        return OPERAND_NAMES if self.has_head_axis else _RMS_OPERAND_NAMES


class CacheSettings(NamedTuple):
    """The numbers that `qk_norm_into_cache` adds. A scale counts where `Cache` has none."""

    k_scale: float = 1.0
    v_scale: float = 1.0
    v_kind: int = NO_NORM
    v_eps: float = 0.0
    v_whole_projection: bool = False

    def of_values(self) -> Settings:
        """The values as the keys of a call of their own."""
        norm = self.v_kind, self.v_eps, 1.0, self.v_whole_projection
        return Settings(*norm, False, 0, False, 1.0, 1.0, 1.0, True)


class Call(NamedTuple):
    """A forward pass, or with `upstream` and `wanted` a backward one."""

    settings: Settings
    operands: Operands
    out: Results | None = None
    upstream: Results | None = None
    wanted: Wanted | None = None
    cache: Cache | None = None
    cache_settings: CacheSettings = CacheSettings()

    def arrays(self) -> Arrays:
        return (*self.operands, *(self.out or ()), *(self.upstream or ()), *(self.cache or ()))

    def named_arrays(self) -> list[tuple[str, Array]]:
        """Those that are there, by the names that errors give them."""
        names = self.settings.operand_names()
        outs = ("out[0]", "out[1]") if names.k and self.cache is None else ("out",)
        gradients = [f"the gradient of {name}" for name in names]
        groups = (names, self.operands), (outs, self.out), (gradients, self.upstream)
        pairs = (zip(n, x or (), strict=False) for n, x in (*groups, (Cache._fields, self.cache)))
        return [(name, x) for group in pairs for name, x in group if x is not None]


def _kind_of(norm: Norm | None) -> int:
    return NO_NORM if norm is None else RMS_NORM if norm.kind == "rms" else LAYER_NORM


def qk_norm_settings(
    head_dim: int,
    rope: Rope | RopeTable | None,
    has_positions: bool,
    query_scale: float,
    norm: Norm | None,
) -> Settings:
    if rope is not None and not isinstance(rope, (Rope, RopeTable)):
        advice = _TABLE_ADVICE if isinstance(rope, (tuple, list)) and len(rope) == 2 else ""
        raise TypeError(
            f"rope must be a Rope, a RopeTable or None, but got {type_name(rope)}{advice}"
        )
    if isinstance(rope, Rope) and not has_positions:
        raise ValueError("rope is a Rope, which needs positions, but positions is None")
    if has_positions and rope is None:
        raise ValueError("positions would have no effect, since rope is None")
    check_norm(norm)
    fields = GEMMA_NORM if norm is None else norm
    angles = rope if isinstance(rope, Rope) else _NO_ANGLES
    return Settings(
        kind=_kind_of(norm),
        eps=fields.eps,
        weight_offset=fields.weight_offset,
        whole_projection=fields.extent == "projection",
        after_rope=fields.after_rope and rope is not None,
        rotary_dim=rotated_channels(rope, head_dim),
        interleaved=rope is not None and rope.interleaved,
        base=angles.base,
        factor=angles.factor,
        query_scale=number("query_scale", query_scale, "any"),
        has_head_axis=True,
        magnitude=angles.magnitude,
        frequencies=angles.frequencies,
        axes=angles.axes,
    )


def arrays_and_numbers(*scales: Array) -> tuple[Arrays, Arrays]:
    """Each scale is in one of the two, and None stands for it in the other."""
    is_array = [hasattr(x, "shape") and not isinstance(x, generic) for x in scales]
    pairs = [(x, None) if flag else (None, x) for x, flag in zip(scales, is_array, strict=True)]
    arrays, numbers = zip(*pairs, strict=True)
    return arrays, numbers


def cache_settings(
    k_scale: float | None, v_scale: float | None, v_norm: Norm | None
) -> CacheSettings:
    check_norm(v_norm, "v_norm")
    if v_norm is not None and v_norm.after_rope:
        raise ValueError("v_norm has after_rope=True, which would have no effect on the values")
    norm, scales = v_norm or GEMMA_NORM, (_scale("k_scale", k_scale), _scale("v_scale", v_scale))
    return CacheSettings(*scales, _kind_of(v_norm), norm.eps, norm.extent == "projection")


def _scale(name: str, value: float | None) -> float:
    scale = 1.0 if value is None else number(name, value, "positive")
    if not 2.0**-126 <= scale <= 2.0**127:
        raise ValueError(f"{name} must lie in the normal range of float32, but got {scale}")
    return scale


def rms_norm_settings(eps: float, weight_offset: float) -> Settings:
    eps = checked_eps(eps)
    weight_offset = number("weight_offset", weight_offset, "any")
    return Settings(RMS_NORM, eps, weight_offset, False, False, 0, False, 1.0, 1.0, 1.0, False)
