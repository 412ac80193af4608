"""The keys and values of earlier tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._layers.arguments import cache_shape, check_room
from .._layers.jax_dtypes import float_dtype
from .._layers.visibility import HIDDEN, Tokens
from .._spec.settings import Array, LayerConfig


class Cache(NamedTuple):
    """A pytree made by a layer's `init_cache`. Each call returns a new one, of the same shapes.

    Attributes:
        key: `[B, slots, Hkv, d]`, after norm and RoPE. Token `i` is in slot `i % slots`.
        value: The same for the values.
        length: How many tokens each row has had.
    """

    key: Array
    value: Array
    length: Array
    tokens: Tokens


def empty(config: LayerConfig, batch: int, max_tokens: int, dtype: Any) -> Cache:
    shape = cache_shape(config, batch, max_tokens)
    float_dtype("dtype", dtype)
    tokens = Tokens(jnp.full(shape[:2], HIDDEN, jnp.int32), jnp.zeros(shape[:2], int))
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0), tokens)


def guarded(cache: Cache, x: Array) -> Array:
    """`x`, if the cache has room for it.

    Under `jit` the length is known only when the program runs. The error comes from a callback
    then, and `x` becomes NaN so that no result made in the meantime can pass for a right one.
    """
    slots, coming = cache.key.shape[1], x.shape[1]
    traced = isinstance(cache.length, jax.core.Tracer)
    check_room(slots, 0 if traced else int(cache.length), coming)
    if not traced:
        return x

    def complain() -> None:
        jax.debug.callback(lambda n: check_room(slots, int(np.max(n)), coming), cache.length)

    full = cache.length + coming > slots
    jax.lax.cond(full, complain, lambda: None)
    return jnp.where(full, jnp.nan, x)


def append(cache: Cache, k: Array, v: Array, keys: Tokens) -> Cache:
    slots, tokens = cache.key.shape[1], k.shape[1]
    first = max(0, tokens - slots)
    where = (cache.length + jnp.arange(first, tokens, dtype=jnp.int32)) % slots
    key, value, held = jax.tree.map(
        lambda store, new: store.at[:, where].set(
            new[:, first:].astype(store.dtype), unique_indices=True
        ),
        (cache.key, cache.value, cache.tokens),
        (k, v, keys),
    )
    return Cache(key, value, cache.length + tokens, held)


def with_past(cache: Cache, k: Array, v: Array, keys: Tokens) -> tuple[Array, Array, Tokens]:
    """The cache's keys and values followed by the new ones."""
    return jax.tree.map(
        lambda old, new: jnp.concatenate(
            [old.astype(new.dtype), jnp.broadcast_to(new, (len(old), *new.shape[1:]))], 1
        ),
        (cache.key, cache.value, cache.tokens),
        (k, v, keys),
    )
