"""`qk_norm` and `rms_norm`: validate once, then hand over to the arrays' front end.

Validation takes many times longer than a decode step, so each valid call is cached under all that
validation looks at, and a later one like it runs straight away. Until a call has missed that cache,
its arrays are a bare tuple.
"""

from ._frontends import Frontend, frontend_of
from ._spec.call import Arrays, Call, Operands, Options, Results, Settings, rms_norm_settings
from ._spec.outputs import as_pair, check_out
from ._spec.settings import GEMMA_NORM, Array, Norm, Rope, RopeTable
from ._spec.validate import check_operands, check_qk_norm

_IMMUTABLE = (type(None), bool, int, float, Rope, Norm)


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
) -> tuple[Array, Array]:
    """Normalise each head of `q` and `k`, rotate it, and scale the queries, in one pass.

    Args:
        q: `[..., T, H, d]`, with any strides. Pass a `[B, H, T, d]` array as a transposed view.
        k: `[..., T, Hkv, d]`, or `None`.
        q_weight: γ for the queries, `[d]` or `[H, d]`. The multiplier is
            `norm.weight_offset + γ`, or 1 without a weight.
        k_weight: The same for the keys.
        rope: The rotation, if any.
        positions: Integers, `[T]` or like `q` without its last two axes. Required with a `Rope`.
        query_scale: Multiplies the queries. Once it is applied here, attention needs `scale=1.0`.
        norm: The norm, or `None` for the rotation and the scale alone.
        q_bias: Added after a LayerNorm, and shaped like a weight.
        k_bias: The same for the keys.
        out: `(q_out, k_out)` to write into, which may be `(q, k)`. Not with autograd or JAX.

    Returns:
        `(q, k)`, of the kind, dtype and device that came in. The second is `None` if `k` was.

    Raises:
        ValueError: A shape or value is wrong, or an argument would have no effect.
        TypeError: A type or dtype is wrong, or frameworks are mixed.
    """
    frontend = frontend_of("q", q)
    if out is not None and (type(out) is not tuple or len(out) != 2):
        out = as_pair(out)
    cos = sin = None
    options: Options = (query_scale, norm, rope)
    if isinstance(rope, RopeTable):
        cos, sin = rope.cos, rope.sin
        options = (query_scale, norm, rope.rotary_dim, rope.interleaved)
    arrays = (q, k, q_weight, k_weight, q_bias, k_bias, positions, cos, sin)

    if (results := frontend.lookup_and_run(arrays, out, options)) is not None:
        return results
    operands = Operands(*arrays)
    settings = check_qk_norm(frontend, operands, rope, query_scale, norm)
    return _run(frontend, settings, operands, out, options)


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

    if (results := frontend.lookup_and_run(arrays, pair, options)) is not None:
        return results[0]
    settings, operands = rms_norm_settings(eps, weight_offset), Operands(*arrays)
    check_operands(frontend, settings, operands)
    return _run(frontend, settings, operands, pair, options)[0]


def _run(
    frontend: Frontend, settings: Settings, operands: Operands, out: Arrays | None, options: Options
) -> tuple[Array, Array]:
    call = Call(settings, operands, None if out is None else Results(*out))
    if out is not None:
        check_out(frontend, call)
    is_immutable = all(type(option) in _IMMUTABLE for option in options)
    q, k = frontend.run(call, options if is_immutable else None)
    return q, k
