"""The contenders that run in JAX, each under `jit`. The peers have their tables built."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.dlpack import from_dlpack

from ..._op import qk_norm
from ..._spec.settings import Array
from .grid import LIMIT, OURS, Contender
from .inputs import EPS, Inputs
from .torch_peers import installed

PLAIN = "plain jax.numpy"


def contenders(inputs: Inputs) -> Iterator[Contender]:
    """Several forms share a name. The fastest stands for it."""
    jax = installed("jax")
    jnp = jax.numpy

    def convert(tensors: Sequence[Any]) -> list[Array]:
        return [jnp.array(x.float().numpy(), str(x.dtype).removeprefix("torch.")) for x in tensors]

    xs, weights, upstream = map(convert, (inputs.xs, inputs.weights, inputs.upstream))
    positions, tables = jnp.array(inputs.positions.numpy()), convert([inputs.cos, inputs.sin])

    def entry(name: str, mode: Any, function: Callable[..., Any], *arrays: Any) -> Contender:
        run = jax.jit(function)
        return Contender(
            name,
            mode,
            lambda: jax.block_until_ready(run(*arrays)),
            lambda found: [from_dlpack(y) for y in found],
        )

    def both(name: str, stage: Callable[..., Any], angles: Any) -> Iterator[Contender]:
        def step(angles: Any, dy: Any, *learned: Array) -> list[Array]:
            y, pullback = jax.vjp(lambda *x: list(stage(angles, *x)), *learned)
            return [*y, *pullback(dy)]

        yield entry(name, "forward", stage, angles, *xs, *weights)
        yield entry(name, "train", step, angles, upstream, *xs, *weights)

    def ours(positions: Array, *arrays: Array) -> Any:
        rope, scale = inputs.form.rope, inputs.scales[0]
        return qk_norm(*arrays, rope=rope, positions=positions, query_scale=scale)

    def plain(form: Callable[..., Array], tables: Any, *arrays: Array) -> list[Array]:
        cos, sin = (table[:, :, None] for table in tables)
        return [
            form(jax, x, (1 + weight.astype("float32")) * scale, cos, sin)
            for x, weight, scale in zip(arrays[:2], arrays[2:], inputs.scales, strict=True)
        ]

    def copies(copy: Callable[[Array], Array], xs: Any, dys: Any) -> list[Array]:
        return [*map(copy, xs), *map(jnp.add, xs, dys)]

    yield from both(OURS, ours, positions)
    for form in (_halves, _swapped):
        yield from both(PLAIN, partial(plain, form), tables)
    for copy in (jnp.copy, jnp.negative):  # XLA copies on one thread, but negates on all
        yield entry(LIMIT, "forward", partial(copies, copy), xs, [])
        yield entry(LIMIT, "train", partial(copies, copy), xs, upstream)


def _halves(jax: Any, x: Array, multiplier: Array, cos: Array, sin: Array) -> Array:
    wide = x.astype("float32")
    y = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPS) * multiplier
    a, b = jax.numpy.split(y, 2, -1)
    halves = [a * cos - b * sin, b * cos + a * sin]
    return jax.numpy.concatenate([half.astype(x.dtype) for half in halves], -1)


def _swapped(jax: Any, x: Array, multiplier: Array, cos: Array, sin: Array) -> Array:
    """The halves as an axis, and the sum of squares as a dot product."""
    jnp, wide = jax.numpy, x.astype("float32")
    r = jax.lax.rsqrt(jnp.einsum("...d,...d->...", wide, wide) / x.shape[-1] + EPS)
    y = (wide * multiplier).reshape(*x.shape[:-1], 2, -1)
    z = y * cos[..., None, :] + y[..., ::-1, :] * jnp.stack([-sin, sin], -2)
    return (z.reshape(x.shape) * r[..., None]).astype(x.dtype)
