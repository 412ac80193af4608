"""The one validation of a call's arrays, for every framework and for the reference."""

from collections.abc import Sequence
from math import prod
from typing import Protocol

from .._util.values import type_name
from .call import (
    LAYER_NORM,
    NO_NORM,
    OPERAND_NAMES,
    RMS_NORM,
    Cache,
    Operands,
    Settings,
    qk_norm_settings,
)
from .settings import Array, FullTable, Norm, Rope, RopeTable

FLOATS = ("float32", "bfloat16", "float16", "float64")
FLOAT8_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57_344.0}
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
TRANSPOSE_HINT = ". If it is [B, H, T, d], pass heads_first=True, or the transposed view"
_MODULE_ADVICE = (
    ". Of a norm module, pass its parameter, such as module.weight, and its settings as a Norm: "
    "qknorm.torch.norm_of(module) gives those"
)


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
    if isinstance(rope, RopeTable) and operands.cos is None:
        raise TypeError("rope.cos must be an array, but got None")
    if settings.axes is not None and positions.ndim <= q.ndim - 2:  # one position for all pairs
        settings = settings._replace(axes=None)
    check_shapes(settings, operands, isinstance(rope, FullTable), any_lengths=rope is None)
    return settings


def lengths_differ(operands: Operands) -> bool:
    """No kernel takes such a call whole."""
    return operands.k is not None and operands.k.shape[-3] != operands.q.shape[-3]


def check_cache(
    framework: Framework, operands: Operands, cache: Cache, scales: Sequence[object]
) -> None:
    """`scales` has the number that was given in each scale's place, or None."""
    q, k, v = operands.q, operands.k, cache.v
    for name, array in zip(("k", *Cache._fields), (k, *cache), strict=True):
        if array is not None or not name.endswith("scale"):
            check_like(framework, name, array, "q", q)
    if lengths_differ(operands):
        raise ValueError(f"k has {k.shape[-3]} tokens, but q has {q.shape[-3]}")
    _check_dtype("v", v, "k", k)
    if tuple(v.shape[:-1]) != tuple(k.shape[:-1]) or v.shape[-1] < 1:
        raise ValueError(
            f"v has shape {tuple(v.shape)}, but must be {tuple(k.shape[:-1])} as k is, and then "
            "at least one channel"
        )
    for side, x, store, scale, number in (
        ("k", k, cache.k_cache, cache.k_scale, scales[0]),
        ("v", v, cache.v_cache, cache.v_scale, scales[1]),
    ):
        _check_dtype(f"{side}_cache", store, side, x, or_float8=True)
        if store.ndim not in (3, 4) or tuple(store.shape[-2:]) != tuple(x.shape[-2:]):
            entry = f"{x.shape[-2]}, {x.shape[-1]}"
            raise ValueError(
                f"{side}_cache has shape {tuple(store.shape)}, but must be [slots, {entry}] or "
                f"[blocks, block_size, {entry}], as a view if its memory is in another order"
            )
        if (scale is not None or number is not None) and dtype_name(store) not in FLOAT8_MAX:
            raise ValueError(f"{side}_scale would have no effect, since {side}_cache is not float8")
        if scale is not None:
            _check_scale(f"{side}_scale", scale, x.shape[-2])
    if tuple(cache.v_cache.shape[:-2]) != tuple(cache.k_cache.shape[:-2]):
        raise ValueError(
            f"v_cache has shape {tuple(cache.v_cache.shape)}, but must have the slots of k_cache, "
            f"which has {tuple(cache.k_cache.shape)}"
        )
    if dtype_name(cache.slots) not in INTEGERS:
        raise TypeError(f"slots has dtype {dtype_name(cache.slots)}, but must have an integer one")
    shape, tokens = tuple(cache.slots.shape), tuple(q.shape[:-2])
    if not shape or shape != tokens[-len(shape) :] or prod(shape) != prod(tokens):
        raise ValueError(f"slots has shape {shape}, but must be {tokens}: one for each token")


def _check_scale(name: str, scale: Array, heads: int) -> None:
    if dtype_name(scale) != "float32":
        raise TypeError(f"{name} has dtype {dtype_name(scale)}, but must have float32")
    if tuple(scale.shape) not in ((), (1,), (heads,)):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}, but must be (1,), or ({heads},) for the heads"
        )


def check_operands(framework: Framework, settings: Settings, operands: Operands) -> None:
    """Check the operands of a call whose settings are already made."""
    check_types(framework, settings.operand_names(), operands)
    given = Operands(*[x is not None for x in operands])
    is_full = given.cos and tuple(operands.cos.shape[-1:]) == (settings.rotary_dim,)
    check_shapes(settings, operands, is_full)
    rotates, for_each_pair = settings.rotary_dim != 0, (settings.frequencies, settings.axes)
    if (
        not 0 <= settings.rotary_dim <= operands.q.shape[-1]
        or settings.rotary_dim % 2
        or settings.kind not in (NO_NORM, RMS_NORM, LAYER_NORM)
        or (given.positions or given.cos) != rotates
        or any(x is not None and 2 * len(x) != settings.rotary_dim for x in for_each_pair)
        or (settings.axes is not None and (given.cos or min(settings.axes, default=-1) < 0))
        or given.cos != given.sin
        or not (settings.has_head_axis or (sum(given) == 1 + given.q_weight and not rotates))
    ):
        raise ValueError(f"{settings} does not fit the arrays that came with it")


def check_like(framework: Framework, name: str, array: Array, like_name: str, like: Array) -> None:
    """`array` belongs to the same framework and device as `like`."""
    if not framework.is_array(array):
        both = "" if array is like else f", as {like_name} is"
        advice = _MODULE_ADVICE if callable(array) and name.endswith(("weight", "bias")) else ""
        raise TypeError(
            f"{name} must be {framework.array_kind()}{both}, but got {type_name(array)}{advice}"
        )
    if framework.device_of(array) != framework.device_of(like):
        raise ValueError(
            f"{name} is on device {framework.device_of(array)}, "
            f"but {like_name} is on {framework.device_of(like)}"
        )


def _check_dtype(
    name: str, array: Array, like_name: str, like: Array, or_float8: bool = False
) -> None:
    if array.dtype != like.dtype and not (or_float8 and dtype_name(array) in FLOAT8_MAX):
        raise TypeError(
            f"{name} has dtype {dtype_name(array)}, but {like_name} has {dtype_name(like)}"
            + (f". It must have that, {' or '.join(FLOAT8_MAX)}" if or_float8 else "")
        )


def check_twin(
    framework: Framework,
    name: str,
    array: Array,
    like_name: str,
    like: Array,
    or_float8: bool = False,
) -> None:
    """`array` also has the dtype and shape of `like`."""
    check_like(framework, name, array, like_name, like)
    _check_dtype(name, array, like_name, like, or_float8)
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


def check_shapes(
    settings: Settings, operands: Operands, full_table: bool, any_lengths: bool = False
) -> None:
    q, k, *_, positions, cos, sin = operands
    if not settings.has_head_axis:
        _check_rms_shapes(q, operands.q_weight)
        return
    _check_heads("q", q)
    if k is not None:
        _check_heads("k", k)
        if k.shape[-1] != q.shape[-1]:
            raise ValueError(f"k has head_dim {k.shape[-1]}, but q has head_dim {q.shape[-1]}")
        shared = -3 if any_lengths else -2
        if tuple(k.shape[:shared]) != tuple(q.shape[:shared]):
            swapped = q.ndim == k.ndim and q.shape[-2] == k.shape[-2]
            raise ValueError(
                f"k has shape {tuple(k.shape)} and q has {tuple(q.shape)}, but each is "
                "[..., T, heads, d] and they may differ only in heads, and without RoPE in T"
                + (TRANSPOSE_HINT if swapped else "")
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
        leading = (max(settings.axes) + 1,) if settings.axes else ()
        _check_per_token("positions", positions, (), q, leading)
    if cos is not None or sin is not None or (settings.rotary_dim and positions is None):
        _check_table("rope.cos", cos, settings.rotary_dim, full_table, operands)
        _check_table("rope.sin", sin, settings.rotary_dim, full_table, operands)
        if tuple(cos.shape) != tuple(sin.shape):
            raise ValueError(
                f"rope.sin has shape {tuple(sin.shape)}, but rope.cos has {tuple(cos.shape)}"
            )


def check_positions(positions: Array, length: int | None = None) -> None:
    """For a NumPy array, and the length of any table. The C++ kernel makes the same check."""
    for p in (int(positions.min(initial=0)), int(positions.max(initial=0))):
        if length is None and abs(p) >= 2**31:
            raise ValueError(f"positions holds {p}, but each must have a magnitude below 2**31")
        if length is not None and not 0 <= p < length:
            raise ValueError(
                f"positions holds {p}, but each must be at least 0 and below {length}, "
                "the table's length"
            )


def check_slots(slots: Array, size: int) -> None:
    """Likewise."""
    if slots.size and (slot := int(slots.max())) >= size:
        raise ValueError(f"slots holds {slot}, but the cache has only {size} slots")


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


def _check_table(name: str, table: Array, rotary_dim: int, full: bool, operands: Operands) -> None:
    q, k, width = operands.q, operands.k, rotary_dim if full else rotary_dim // 2
    if table is None:
        raise TypeError(f"{name} must be an array, but got None")
    if table.ndim < 2 or table.shape[-1] != width:
        # The settings do not tell which: some models pair neighbours, yet repeat a whole half.
        advice = (
            ". If the model computes x * cos + rotate(x) * sin, pass it to RopeTable.from_full. "
            f"Otherwise pass one half: [..., :{width}] of [a, b, ..., a, b, ...], or "
            "[..., ::2] of [a, a, b, b, ...]"
        )
        raise ValueError(
            f"{name} has shape {tuple(table.shape)}, but must be [..., T, {width}] to "
            f"rotate {rotary_dim} channels"
            + (advice if table.ndim >= 2 and table.shape[-1] == rotary_dim else "")
        )
    if operands.positions is not None:
        if table.ndim != 2 or table.shape[0] == 0:
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}, but beside positions it must be "
                f"[P, {width}], with a row for each position from 0. If it is already "
                "looked up for each token, leave positions out"
            )
        return
    trailing = tuple(table.shape[-2 if table.ndim == q.ndim else -1 :])
    _check_per_token(name, table, trailing, q)
    for side, x in (("q", q), ("k", k)):
        if x is not None and trailing[:-1] not in ((), (1,), (x.shape[-2],)):
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}, with a head axis of {trailing[0]}, but "
                f"that must be 1, or the {x.shape[-2]} heads that {side} has"
            )


def _check_per_token(
    name: str, array: Array, trailing: tuple[int, ...], q: Array, leading: tuple[int, ...] = ()
) -> None:
    """`leading` is the number of positions that a token has, if it has several."""
    shape, tokens = tuple(array.shape[len(leading) : array.ndim - len(trailing)]), q.shape[:-2]
    if 1 <= len(shape) <= len(tokens) and shape[-1] == tokens[-1]:
        batch = zip(shape[::-1], tokens[::-1], strict=False)
        fits = all(size == wanted or size == 1 for size, wanted in batch)
        if fits and tuple(array.shape[: len(leading)]) == leading:
            return
    expected = f"{(tokens[-1], *trailing)}"
    if len(tokens) > 1:
        expected += f" or {(*tokens, *trailing)}, where a batch axis may be 1 or missing"
    if leading:
        expected = f"{(*leading, *tokens)} for the {leading[0]} axes of rope, or else {expected}"
    swapped = len(shape) > 0 and shape[-1] == q.shape[-2] and shape[-1] != tokens[-1]
    raise ValueError(
        f"{name} has shape {tuple(array.shape)}, but must be {expected}, "
        f"since q is [..., T, heads, d] with shape {tuple(q.shape)}"
        + (TRANSPOSE_HINT if swapped else "")
    )
