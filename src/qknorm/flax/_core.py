"""Attention itself, on queries that already carry their scale."""

import functools

import jax
import jax.numpy as jnp

from .._layers.visibility import Tokens, in_bands, visible
from .._spec.settings import Array, LayerConfig

_QUERIES_AT_ONCE = 128  # bounds the logits held at one time, forward and backward


@functools.partial(jax.jit, static_argnums=0)
def attend(
    config: LayerConfig, q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens
) -> Array:
    """`q` is `[B, T, H, d]`, and `k` and `v` are `[B, S, Hkv, d]`."""
    banded = in_bands(jnp, functools.partial(_in_chunks, config), config.window)
    return banded(q, k, v, queries, keys)


def _in_chunks(
    config: LayerConfig, q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens
) -> Array:
    if q.shape[1] <= _QUERIES_AT_ONCE:
        return _attend(config, q, k, v, queries, keys)

    @jax.checkpoint
    def one(token: tuple[Array, Tokens]) -> Array:
        q, query = jax.tree.map(lambda x: x[:, None], token)
        return _attend(config, q, k, v, query, keys)[:, 0]

    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, queries))
    return jax.lax.map(one, tokens, batch_size=_QUERIES_AT_ONCE).swapaxes(0, 1)


def _attend(
    config: LayerConfig, q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens
) -> Array:
    real = jnp.float64 if q.dtype == jnp.float64 else jnp.float32
    batch, tokens, heads, d = q.shape
    groups = q.reshape(batch, tokens, k.shape[2], heads // k.shape[2], d)
    logits = jnp.einsum("btkgd,bskd->bktgs", groups, k, preferred_element_type=real)
    if config.soft_cap is not None:
        logits = config.soft_cap * jnp.tanh(logits / config.soft_cap)
    seen = visible(queries, keys, config.window)[:, None, :, None]
    # A query that sees nothing gets equal weights from the softmax, and then zeros.
    weights = jax.nn.softmax(jnp.where(seen, logits, jnp.finfo(real).min))
    weights = jnp.where(seen, weights, 0).astype(v.dtype)
    return jnp.einsum("bktgs,bskd->btkgd", weights, v).reshape(q.shape)
