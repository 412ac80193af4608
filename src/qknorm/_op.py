"""The op's three functions: validate once, then hand over to the arrays' front end.

Validation takes many times longer than a decode step, so each valid call is cached under all that
validation looks at, and a later one like it runs straight away. Until a call has missed that cache,
its arrays are a bare tuple.
"""

from typing import Any

from ._frontends import Frontend, frontend_of
from ._spec.axes import explained, swapped, swapped_rope
from ._spec.call import (
    Arrays,
    Cache,
    Call,
    Options,
    Results,
    arrays_and_numbers,
    cache_settings,
    rms_norm_settings,
)
from ._spec.outputs import as_pair, check_writes
from ._spec.settings import GEMMA_NORM, Array, Norm, Rope, RopeTable
from ._spec.validate import check_cache, check_operands, check_qk_norm, lengths_differ
from ._util.values import flag

_IMMUTABLE = (type(None), bool, int, float, type, Rope, Norm)
_NO_TABLE = (None, None)


def qk_norm(
    q: Array,
    k: Array | None,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    *,
    rope: Rope | RopeTable | None = None,
    positions: Array | None = None,
    query_scale: float = 1.0,
    norm: Norm | None = GEMMA_NORM,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    out: tuple[Array, Array | None] | None = None,
    heads_first: bool = False,
) -> tuple[Array, Array]:
    """Normalise each head of `q` and `k`, rotate it, and scale the queries, in one pass.

    Args:
        q: `[..., T, H, d]`, with any strides.
        k: `[..., T, Hkv, d]`, or `None`. Without RoPE, its `T` may differ.
        q_weight: γ for the queries, `[d]` or `[H, d]`. The multiplier is
            `norm.weight_offset + γ`, or 1 without a weight.
        k_weight: The same for the keys.
        rope: The rotation, if any.
        positions: Integers that broadcast to `[..., T]`. A `Rope` needs them, and a `RopeTable` is
            looked up by them. For a `Rope` with `axes`, they may have one more axis in front.
        query_scale: Multiplies the queries. Once it is applied here, attention needs `scale=1.0`.
        norm: The norm, or `None` for the rotation and the scale alone.
        q_bias: Added after a LayerNorm, and shaped like a weight.
        k_bias: The same for the keys.
        out: `(q_out, k_out)` to write into, which may be `(q, k)`. Not with autograd or JAX.
        heads_first: `q`, `k`, `out`, the results and a table with heads are `[..., H, T, d]`.

    Returns:
        `(q, k)`, in the framework, dtype and device of `q`. The second is `None` if `k` was.

    Raises:
        ValueError: A shape or value is wrong, or an argument would have no effect.
        TypeError: A type or dtype is wrong, or frameworks are mixed.
    """
    if out is not None and (type(out) is not tuple or len(out) != 2):
        out = as_pair(out)
    if heads_first is not False:
        flag("heads_first", heads_first)
    given = (q, k, q_weight, k_weight, q_bias, k_bias, positions)
    stage = _stage if heads_first is False else _stage_heads_first
    return stage(given, rope, query_scale, norm, out)


def qk_norm_into_cache(
    q: Array,
    k: Array,
    v: Array,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    *,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    rope: Rope | RopeTable | None = None,
    positions: Array | None = None,
    query_scale: float = 1.0,
    norm: Norm | None = GEMMA_NORM,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    out: Array | None = None,
    heads_first: bool = False,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    v_norm: Norm | None = None,
) -> Array:
    """`qk_norm` for a server: return the queries, and put the keys and values into a paged cache.

    It takes NumPy and PyTorch arrays, without autograd. The other arguments are `qk_norm`'s.

    Args:
        v: Shaped like `k`, but for its width.
        k_cache: `[blocks, block_size, Hkv, d]` or `[slots, Hkv, d]`, with any strides. It has the
            dtype of `k`, `float8_e4m3fn` or `float8_e5m2`.
        v_cache: The same for the values.
        slots: Integers, `[..., T]`: each token's place in the caches. A negative one is padding.
        out: Takes the queries. It may be `q`, or float8.
        k_scale: A float8 cache holds `k / k_scale`. It is a number, or a float32 array with one
            entry or one for each head.
        v_scale: The same for the values.
        v_norm: Normalises the values, with no weight.

    Raises:
        ValueError: As for `qk_norm`, or a slot is past the end. On a GPU nothing is stored for such
            a token, and its query is NaN.
    """
    if heads_first is not False:
        flag("heads_first", heads_first)
    given = (q, k, q_weight, k_weight, q_bias, k_bias, positions)
    stage = _stage if heads_first is False else _stage_heads_first
    pair = None if out is None else (out, None)
    scales: Arrays = (None, None)
    if k_scale is not None or v_scale is not None:
        scales, (k_scale, v_scale) = arrays_and_numbers(k_scale, v_scale)
    cache = (v, slots, k_cache, v_cache) + scales  # noqa: RUF005
    return stage(given, rope, query_scale, norm, pair, cache, (k_scale, v_scale, v_norm))[0]


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 1.0,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x²) + eps) * (weight_offset + weight)`, over the last axis.

    Without a weight the multiplier is 1. `out` may be `x`; it does not work with autograd or JAX.
    Errors are those of `qk_norm`.
    """
    frontend = frontend_of("x", x)
    arrays = (x, None, weight, None, None, None, None, None, None)
    pair = None if out is None else (out, None)
    options = (eps, weight_offset)

    if (results := frontend.lookup_and_run(arrays, pair, options, None)) is not None:
        return results[0]
    settings, operands = rms_norm_settings(eps, weight_offset), frontend.operands_of(arrays)
    check_operands(frontend, settings, operands)
    call = Call(settings, operands, None if pair is None else Results(*pair))
    check_writes(frontend, call)
    return _run(frontend, call, options)[0]


def _stage(
    given: Arrays,
    rope: Rope | RopeTable | None,
    query_scale: float,
    norm: Norm | None,
    out: Arrays | None,
    cache: Arrays | None = None,
    cache_options: Any = (),
) -> Any:
    """`given` is the operands without the table."""
    frontend = frontend_of("q", given[0])
    options: Options = (query_scale, norm, rope)
    if isinstance(rope, RopeTable):
        arrays = given + (rope.cos, rope.sin)  # noqa: RUF005 (unpacking is slower)
        options = (query_scale, norm, rope.rotary_dim, rope.interleaved, type(rope))
    else:
        arrays = given + _NO_TABLE
    options += cache_options

    if (results := frontend.lookup_and_run(arrays, out, options, cache)) is not None:
        return results
    operands = frontend.operands_of(arrays)
    call = Call(
        check_qk_norm(frontend, operands, rope, query_scale, norm),
        operands,
        out=None if out is None else Results(*out),
    )
    if cache is not None:
        call = call._replace(cache=Cache(*cache), cache_settings=cache_settings(*cache_options))
        check_cache(frontend, operands, Cache(*cache), cache_options)
    check_writes(frontend, call)
    if not lengths_differ(operands):
        return _run(frontend, call, options)

    def alone(side: str, scale: float) -> Array:
        x, weight, bias = operands.of_side(side)
        into = None if call.out is None else (getattr(call.out, side), None)
        return _stage((x, None, weight, None, bias, None, None), None, scale, norm, into)[0]

    return alone("q", query_scale), alone("k", 1.0)


def _stage_heads_first(
    given: Arrays,
    rope: Rope | RopeTable | None,
    query_scale: float,
    norm: Norm | None,
    out: Arrays | None,
    cache: Arrays | None = None,
    cache_options: Any = (),
) -> Any:
    views = (swapped(given[0]), swapped(given[1]), *given[2:])
    out_views = None if out is None else (swapped(out[0]), swapped(out[1]))
    cache = None if cache is None else (swapped(cache[0]), *cache[1:])
    rope = swapped_rope(rope, given[0])
    try:
        results = _stage(views, rope, query_scale, norm, out_views, cache, cache_options)
    except ValueError as error:
        raise explained(error) from None
    return (swapped(results[0]), swapped(results[1])) if out is None else out


def _run(frontend: Frontend, call: Call, options: Options) -> Arrays:
    is_immutable = all(type(option) in _IMMUTABLE for option in options)
    return tuple(frontend.run(call, options if is_immutable else None))
