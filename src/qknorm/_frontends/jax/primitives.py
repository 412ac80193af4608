"""The op as JAX primitives, so that both modes of differentiation work.

`custom_vjp` would rule out `jvp`. Instead the derivative of `forward` is the linear primitive
`tangent`, whose transpose is `backward`. Each has a plain form, which serves wherever the kernel
does not: other devices, higher derivatives, and batches of weights or of their gradients.

A primitive takes arrays alone, so the parameter `given` marks which are present: first the nine
operands, then their tangents or the two upstream gradients.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..._spec.call import Arrays, Operands, Results, Settings, Wanted
from ..._spec.settings import Array
from . import plain, xla

Flags: TypeAlias = tuple[bool, ...]


def forward(settings: Settings, operands: Operands) -> Results:
    return Results(*_bind(_forward, operands, settings, (True, operands.k is not None)))


def _flags(arrays: Sequence[Any]) -> Flags:
    return tuple(x is not None for x in arrays)


def _present(arrays: Sequence[Any]) -> list[Any]:
    return [x for x in arrays if x is not None]


def _spread(arrays: Sequence[Any], flags: Flags) -> tuple[Any, ...]:
    rest = iter(arrays)
    return tuple(next(rest) if flag else None for flag in flags)


def _unpack(values: Sequence[Any], given: Flags) -> tuple[Operands, Arrays]:
    """The operands, and the tangents or upstream gradients that follow them."""
    arrays, count = _spread(values, given), len(Operands._fields)
    return Operands(*arrays[:count]), arrays[count:]


def _bind(primitive: Primitive, arrays: Arrays, settings: Settings, wanted: Flags) -> Arrays:
    """Result `i` is like operand `i`, or None if it is not wanted."""
    found = primitive.bind(
        *_present(arrays), settings=settings, given=_flags(arrays), wanted=wanted
    )
    return _spread(found, wanted)


def _as_function_of(settings: Settings, operands: Operands, chosen: Flags, sides: Flags) -> Any:
    """The plain op as a function of the chosen operands, and those operands."""

    def function(*values: Array) -> list[Array]:
        new = dict(zip(compress(Operands._fields, chosen), values, strict=True))
        return [*compress(plain.forward(settings, operands._replace(**new)), sides)]

    return function, [*compress(operands, chosen)]


def _plain_forward(settings: Settings, operands: Operands, _: Arrays, wanted: Flags) -> Any:
    return _present(plain.forward(settings, operands))


def _plain_tangent(settings: Settings, operands: Operands, dx: Arrays, wanted: Flags) -> Any:
    function, values = _as_function_of(settings, operands, _flags(dx), wanted)
    return jax.jvp(function, values, _present(dx))[1]


def _plain_backward(settings: Settings, operands: Operands, dy: Arrays, wanted: Flags) -> Any:
    function, values = _as_function_of(settings, operands, wanted, _flags(dy))
    return list(jax.vjp(function, *values)[1](_present(dy)))


def _define(name: str, plain_form: Callable[..., Any], has_kernel: bool) -> Primitive:
    def run(*values: Array, settings: Settings, given: Flags, wanted: Flags) -> list[Array]:
        return plain_form(settings, *_unpack(values, given), wanted)

    def shapes(*kinds: Any, settings: Settings, given: Flags, wanted: Flags) -> list[Any]:
        likes = zip(_spread(kinds, given), wanted, strict=False)
        return [kind.update(weak_type=False) for kind, flag in likes if flag]

    def lower_on_cpu(ctx: Any, *values: Any, **params: Any) -> Any:
        if has_kernel and xla.can_call(ctx):
            return xla.call(ctx, values, **params)
        return mlir.lower_fun(run)(ctx, *values, **params)

    def jvp(values: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
        moving = tuple(not isinstance(t, ad.Zero) for t in tangents)

        def function(*moved: Array) -> list[Array]:
            pairs = zip(values, _spread(moved, moving), strict=True)
            return run(*(x if y is None else y for x, y in pairs), **params)

        return jax.jvp(function, [*compress(values, moving)], [*compress(tangents, moving)])

    def batch(values: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        found = jax.vmap(functools.partial(run, **params), tuple(axes))(*values)
        return found, [0] * len(found)

    primitive = Primitive(f"qknorm_{name}")
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    mlir.register_lowering(primitive, lower_on_cpu, platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


_forward = _define("forward", _plain_forward, has_kernel=True)
_tangent = _define("tangent", _plain_tangent, has_kernel=False)
_backward = _define("backward", _plain_backward, has_kernel=True)
_plain_jvp = ad.primitive_jvps[_forward]


def _forward_jvp(values: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
    settings, given, wanted = params["settings"], params["given"], params["wanted"]
    dx = Operands(*_spread([None if isinstance(t, ad.Zero) else t for t in tangents], given))
    if _present([dx.cos, dx.sin]):  # the kernel has no gradient for a table
        return _plain_jvp(values, tangents, **params)
    results = _forward.bind(*values, **params)
    sides = tuple(any(_flags(dx.of_side(side))) for side in Results._fields)
    dy: Arrays = (None, None)
    if any(sides):
        dy = _bind(_tangent, _spread(values, given) + dx[: len(Wanted._fields)], settings, sides)
    return results, [
        ad.Zero(jax.typeof(y)) if t is None else t
        for y, t in zip(_spread(results, wanted), dy, strict=True)
        if y is not None
    ]


def _tangent_transpose(
    cotangents: Sequence[Array], *values: Array, settings: Settings, given: Flags, wanted: Flags
) -> list[Array]:
    operands, tangents = _unpack(values, given)
    dy = Results(*_spread([None if isinstance(c, ad.Zero) else c for c in cotangents], wanted))
    needed = Wanted(*map(ad.is_undefined_primal, tangents))
    made = Wanted.given(needed, dy)
    found: Arrays = (None,) * len(made)
    if any(made):
        upstream = dy.q if made.q else None, dy.k if made.k else None
        found = _bind(_backward, operands + upstream, settings, made)
    gradients = [g if is_needed else None for g, is_needed in zip(found, needed, strict=True)]
    return [*compress([None] * len(operands) + gradients, given)]


def _forward_batch(values: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """A batch of calls is one call with one more axis of tokens, if they share their weights."""
    settings = params["settings"]
    operands, along = (Operands(*_spread(x, params["given"])) for x in (values, axes))
    looks_up = operands.positions is not None
    tables = [along.cos, along.sin] if looks_up else []
    shared = not _present([along.q_weight, along.k_weight, along.q_bias, along.k_bias, *tables])
    if not shared or _flags([along.q, along.k]) != _flags([operands.q, operands.k]):
        # Each side on its own, so that one without a batch stays without.
        angles = along.positions, along.cos, along.sin
        out_axes = Results(*(0 if _present(along.of_side(s) + angles) else None for s in "qk"))
        one = functools.partial(plain.forward, settings)
        results = jax.vmap(one, (along,), out_axes)(operands)
        return _present(results), list(out_axes[: len(_present(results))])

    def in_front(name: str, ndim: int) -> Array:
        x, axis = getattr(operands, name), getattr(along, name)
        if x is None:
            return None
        first = int(name == "positions" and settings.axes is not None)  # their own axis stays first
        x = jnp.expand_dims(x, first) if axis is None else jnp.moveaxis(x, axis, first)
        return jnp.expand_dims(x, range(first + 1, 2 * first + 1 + ndim - x.ndim))

    n = operands.q.ndim
    ndims = {"q": n, "k": n, "positions": n - 2}
    if operands.cos is not None and not looks_up:
        has_heads = operands.cos.ndim + (along.cos is None) == n
        ndims |= dict.fromkeys(("cos", "sin"), n - 1 + has_heads)
    moved = operands._replace(**{name: in_front(name, ndim) for name, ndim in ndims.items()})
    found = _present(forward(settings, moved))
    return found, [0] * len(found)


ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
batching.primitive_batchers[_forward] = _forward_batch
