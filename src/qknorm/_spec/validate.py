"""The one validation of a call's arrays, for every framework and for the reference."""

from typing import Protocol

from .._util.values import type_name
from .call import LAYER_NORM, NO_NORM, OPERAND_NAMES, RMS_NORM, Operands, Settings, qk_norm_settings
from .settings import Array, Norm, Rope, RopeTable

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
_TRANSPOSE_HINT = ". If it is [B, H, T, d], pass the transposed view [B, T, H, d]: no copy is made"


class Framework(Protocol):
    def array_kind(self) -> str: ...
    def is_array(self, value: object) -> bool: ...
    def device_of(self, array: Array) -> object: ...


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def check_qk_norm(
    framework: Framework,
    operands: Operands,
    rope: Rope | RopeTable | None,
    query_scale: float,
    norm: Norm | None,
) -> Settings:
    check_types(framework, OPERAND_NAMES, operands)
    q, positions = operands.q, operands.positions
    _check_heads("q", q)
    settings = qk_norm_settings(q.shape[-1], rope, positions is not None, query_scale, norm)
    check_shapes(settings, operands)
    return settings


def check_operands(framework: Framework, settings: Settings, operands: Operands) -> None:
    """Check the operands of a call whose settings are already made."""
    check_types(framework, settings.operand_names(), operands)
    check_shapes(settings, operands)
    given = Operands(*[x is not None for x in operands])
    rotates = settings.rotary_dim != 0
    if (
        not 0 <= settings.rotary_dim <= operands.q.shape[-1]
        or settings.rotary_dim % 2
        or settings.kind not in (NO_NORM, RMS_NORM, LAYER_NORM)
        or given.positions + given.cos != rotates
        or given.cos != given.sin
        or not (settings.has_head_axis or (sum(given) == 1 + given.q_weight and not rotates))
    ):
        raise ValueError(f"{settings} does not fit the arrays that came with it")


def check_like(framework: Framework, name: str, array: Array, like_name: str, like: Array) -> None:
    """`array` belongs to the same framework and device as `like`."""
    if not framework.is_array(array):
        both = "" if array is like else f", as {like_name} is"
        raise TypeError(
            f"{name} must be {framework.array_kind()}{both}, but got {type_name(array)}"
        )
    if framework.device_of(array) != framework.device_of(like):
        raise ValueError(
            f"{name} is on device {framework.device_of(array)}, "
            f"but {like_name} is on {framework.device_of(like)}"
        )


def check_twin(framework: Framework, name: str, array: Array, like_name: str, like: Array) -> None:
    """`array` also has the dtype and shape of `like`."""
    check_like(framework, name, array, like_name, like)
    if array.dtype != like.dtype:
        raise TypeError(
            f"{name} has dtype {dtype_name(array)}, but {like_name} has {dtype_name(like)}"
        )
    if tuple(array.shape) != tuple(like.shape):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but {like_name} has {tuple(like.shape)}"
        )


def check_types(framework: Framework, names: Operands, operands: Operands) -> None:
    first, q = names.q, operands.q
    for name, array in zip(names, operands, strict=True):
        if array is None and name != first:
            continue
        check_like(framework, name, array, first, q)
        dtype = dtype_name(array)
        if name == first:
            allowed, expected = dtype in FLOATS, f"one of {', '.join(FLOATS)}"
        elif name == "positions":
            allowed, expected = dtype in INTEGERS, "an integer dtype"
        elif name == "k":
            allowed, expected = array.dtype == q.dtype, f"q's dtype, {dtype_name(q)}"
        else:
            allowed = array.dtype == q.dtype or dtype == "float32"
            expected = f"float32 or {first}'s dtype, {dtype_name(q)}"
        if not allowed:
            order = ", in this machine's byte order" if dtype[0] in "<>" else ""
            raise TypeError(f"{name} has dtype {dtype}, but must have {expected}{order}")


def check_shapes(settings: Settings, operands: Operands) -> None:
    q, k, *_, positions, cos, sin = operands
    if not settings.has_head_axis:
        _check_rms_shapes(q, operands.q_weight)
        return
    _check_heads("q", q)
    if k is not None:
        _check_heads("k", k)
        if k.shape[-1] != q.shape[-1]:
            raise ValueError(f"k has head_dim {k.shape[-1]}, but q has head_dim {q.shape[-1]}")
        if tuple(k.shape[:-2]) != tuple(q.shape[:-2]):
            swapped = q.ndim == k.ndim and q.shape[-2] == k.shape[-2]
            raise ValueError(
                f"k has shape {tuple(k.shape)} and q has {tuple(q.shape)}, but each is "
                "[..., T, heads, d] and they may differ in heads alone"
                + (_TRANSPOSE_HINT if swapped else "")
            )
    for side in ("q", "k"):
        x, weight, bias = operands.of_side(side)
        if weight is not None:
            _check_parameter(settings, f"{side}_weight", weight, side, x)
        if bias is not None:
            _check_parameter(settings, f"{side}_bias", bias, side, x)
            if settings.kind != LAYER_NORM:
                raise ValueError(f"{side}_bias needs Norm(kind='layer'), but the kind is 'rms'")
    if positions is not None:
        _check_per_token("positions", positions, (), q)
    elif settings.rotary_dim:
        _check_table("rope.cos", cos, settings.rotary_dim, q)
        _check_table("rope.sin", sin, settings.rotary_dim, q)
        if tuple(cos.shape) != tuple(sin.shape):
            raise ValueError(
                f"rope.sin has shape {tuple(sin.shape)}, but rope.cos has {tuple(cos.shape)}"
            )


def check_positions(positions: Array) -> None:
    """For a NumPy array. The C++ kernel makes the same check of the positions that it reads."""
    for p in (int(positions.min(initial=0)), int(positions.max(initial=0))):
        if abs(p) >= 2**31:
            raise ValueError(f"positions holds {p}, but each must have a magnitude below 2**31")


def _check_rms_shapes(x: Array, weight: Array) -> None:
    if x.ndim < 1 or x.shape[-1] < 1:
        raise ValueError(f"x has shape {tuple(x.shape)}, but needs a last axis that is not empty")
    if weight is not None and tuple(weight.shape) != (x.shape[-1],):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but x has a last axis of {x.shape[-1]}"
        )


def _check_heads(name: str, x: Array) -> None:
    if x.ndim < 3 or x.shape[-1] < 1:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be [..., T, heads, d] with d at least 1"
        )


def _check_parameter(settings: Settings, name: str, array: Array, side: str, x: Array) -> None:
    if x is None:
        raise ValueError(f"{name} would have no effect, since {side} is None")
    if settings.kind == NO_NORM:
        raise ValueError(f"{name} would have no effect, since norm is None")
    heads, d = x.shape[-2], x.shape[-1]
    flat = (heads * d,) if settings.whole_projection else (d,)
    shape = tuple(array.shape)
    if shape != flat and shape != (heads, d):
        raise ValueError(
            f"{name} has shape {shape}, but {side} has head_dim {d} and {heads} heads, so it must "
            f"be {flat} or {(heads, d)}"
        )


def _check_table(name: str, table: Array, rotary_dim: int, q: Array) -> None:
    if table is None:
        raise TypeError(f"{name} must be an array, but got None")
    if table.ndim < 2 or table.shape[-1] != rotary_dim // 2:
        # The settings do not tell which: some models pair neighbours, yet repeat a whole half.
        advice = (
            f". If it holds each value twice, pass one half: [..., :{rotary_dim // 2}] of "
            "[a, b, ..., a, b, ...], or [..., ::2] of [a, a, b, b, ...]"
        )
        raise ValueError(
            f"{name} has shape {tuple(table.shape)}, but must be [..., T, {rotary_dim // 2}] to "
            f"rotate {rotary_dim} channels"
            + (advice if table.ndim >= 2 and table.shape[-1] == rotary_dim else "")
        )
    _check_per_token(name, table, (rotary_dim // 2,), q)


def _check_per_token(name: str, array: Array, trailing: tuple[int, ...], q: Array) -> None:
    shape, tokens = tuple(array.shape[: array.ndim - len(trailing)]), tuple(q.shape[:-2])
    if len(shape) in (1, len(tokens)) and shape[-1] == tokens[-1]:
        batch = zip(shape[:-1], tokens[:-1], strict=False)
        if all(size == wanted or size == 1 for size, wanted in batch):
            return
    batched = f" or {tokens + trailing}, where a batch axis may be 1" if len(tokens) > 1 else ""
    swapped = len(shape) > 0 and shape[-1] == q.shape[-2] and shape[-1] != tokens[-1]
    raise ValueError(
        f"{name} has shape {tuple(array.shape)}, but must be {tokens[-1:] + trailing}{batched}, "
        f"since q is [..., T, heads, d] with shape {tuple(q.shape)}"
        + (_TRANSPOSE_HINT if swapped else "")
    )
