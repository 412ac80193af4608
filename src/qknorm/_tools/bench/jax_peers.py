"""The contenders in JAX, each under `jit`. The peers have their tables built."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ..._op import qk_norm
from ..._spec.settings import Array
from .case import Contender, Unavailable
from .inputs import EPS, Inputs
from .report import COPY, OURS

_QUEUED = 10  # calls before each wait for a GPU, so that the host's time is hidden


def contenders(inputs: Inputs) -> Iterator[Contender]:
    jax, jnp = import_module("jax"), import_module("jax.numpy")
    platform = "cpu" if inputs.xs[0].is_cpu else "gpu"
    calls = 1 if inputs.case.device == "cpu" else _QUEUED
    try:
        put = partial(jax.device_put, device=jax.devices(platform)[0])
    except RuntimeError:
        raise Unavailable(f"JAX sees no {platform.upper()}") from None

    def convert(tensors: Sequence[Any], dtype: str = inputs.case.dtype) -> list[Array]:
        return [put(x.float().cpu().numpy().astype(dtype)) for x in tensors]

    xs, weights, upstream = map(convert, (inputs.xs, inputs.weights, inputs.upstream))

    def entry(name: str, mode: str, function: Callable[..., Any], *arrays: Any) -> Contender:
        jitted = jax.jit(function)
        results = None if name == COPY else lambda found: [np.array(y, "float32") for y in found]
        wait, queue = jax.block_until_ready, lambda: [jitted(*arrays) for _ in range(calls)]
        return Contender(name, mode, lambda: wait(queue()[-1]), results, calls=calls)

    def passes(name: str, stage: Callable[..., Any], angles: Any) -> Iterator[Contender]:
        def step(angles: Any, dy: Any, *learned: Array) -> list[Array]:
            y, pullback = jax.vjp(lambda *x: list(stage(angles, *x)), *learned)
            return [*y, *pullback(dy)]

        yield entry(name, "forward", stage, angles, *xs, *weights)
        yield entry(name, "train", step, angles, upstream, *xs, *weights)

    def copies(copy: Callable[[Array], Array], xs: Any, dys: Any) -> list[Array]:
        return [*map(copy, xs), *map(jnp.add, xs, dys)]

    def ours(positions: Array, *arrays: Array) -> Any:
        rope, scale = inputs.form.rope, inputs.scales[0]
        return qk_norm(*arrays, rope=rope, positions=positions, query_scale=scale)

    def halves(x: Array, multiplier: Array, cos: Array, sin: Array, dtype: Any) -> Array:
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPS) * multiplier
        a, b = jnp.split(y, 2, -1)
        parts = a * cos - b * sin, b * cos + a * sin
        return jnp.concatenate([part.astype(dtype) for part in parts], -1)

    def swapped(x: Array, multiplier: Array, cos: Array, sin: Array, dtype: Any) -> Array:
        """The halves as an axis, and the sum of squares as a dot product."""
        r = jax.lax.rsqrt(jnp.einsum("...d,...d->...", x, x) / x.shape[-1] + EPS)
        y = (x * multiplier).reshape(*x.shape[:-1], 2, -1)
        z = y * cos[..., None, :] + y[..., ::-1, :] * jnp.stack([-sin, sin], -2)
        return (z.reshape(x.shape) * r[..., None]).astype(dtype)

    def plain(code: Callable[..., Array], tables: Any, *arrays: Array) -> list[Array]:
        return [
            code(x.astype("float32"), (1 + weight.astype("float32")) * scale, *tables, x.dtype)
            for x, weight, scale in zip(arrays[:2], arrays[2:], inputs.scales, strict=True)
        ]

    for copy in (jnp.copy, jnp.negative):  # XLA copies on one thread, but negates on all
        yield entry(COPY, "forward", partial(copies, copy), xs, [])
        yield entry(COPY, "train", partial(copies, copy), xs, upstream)
    yield from passes(OURS, ours, put(inputs.positions.cpu().numpy()))
    tables = convert([inputs.cos[:, :, None], inputs.sin[:, :, None]], "float32")
    for code in (halves, swapped):
        yield from passes("plain jax.numpy", partial(plain, code), tables)
