"""Gemma 3's attention and block, with the official parameter tree."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from .._frontends import jax as arrays
from .._layers.arguments import can_overfill, check_cache, check_inputs
from .._layers.visibility import tokens_of
from .._op import rms_norm
from .._spec.settings import Array
from . import _cache
from ._cache import Cache
from ._core import attend
from ._norms import Layer, Scale


def _matrix(
    module: "Weights | GeGLU", name: str, shape: tuple[int, ...], fan_in: int, x: Array
) -> Array:
    """Parameters are made in `param_dtype`, and used in the input's dtype."""
    start = nn.initializers.normal(fan_in**-0.5)
    return jnp.asarray(module.param(name, start, shape, module.param_dtype)).astype(x.dtype)


class Weights(nn.Module):
    shape: tuple[int, ...]
    fan_in: int
    param_dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return _matrix(self, "w", self.shape, self.fan_in, x)


class CachingLayer(Layer):
    @nn.nowrap
    def init_cache(self, batch: int, max_tokens: int, dtype: Any = jnp.float32) -> Cache:
        """An empty cache. A local layer's holds no more than its window."""
        return _cache.empty(self.config, batch, max_tokens, dtype)


class Attention(CachingLayer):
    """Causal attention with QK-norm, RoPE and grouped queries, from projection to projection."""

    @nn.compact
    def __call__(
        self,
        x: Array,
        positions: Array | None,
        *,
        mask: Array | None = None,
        segment_ids: Array | None = None,
        cache: Cache | None = None,
    ) -> Any:
        """As `qknorm.torch.Attention`, but given a cache it returns `(y, new_cache)`."""
        config = self.config
        embed, heads, d = config.embed_dim, config.num_heads, config.head_dim
        check_inputs(arrays, config, x, mask, segment_ids)
        if cache is not None:
            check_cache(arrays, config, x, cache, Cache)
            if can_overfill(config, cache.key.shape[1]):
                x = _cache.guarded(cache, x)
        start, held = (0, None) if cache is None else (cache.length, cache.tokens)
        order = start + jnp.arange(x.shape[1], dtype=jnp.int32)[None]
        ids = None if segment_ids is None else segment_ids.astype(int)
        queries, keys = tokens_of(jnp, order, mask, ids, held)

        weights = partial(Weights, param_dtype=self.param_dtype)
        if heads == config.num_kv_heads:
            wq, wk, wv = weights((3, heads, embed, d), embed, name="qkv_einsum")(x)
        else:
            wq = weights((heads, embed, d), embed, name="q_einsum")(x)
            wk, wv = weights((2, config.num_kv_heads, embed, d), embed, name="kv_einsum")(x)
        # Padding may hold anything, and a weight of zero would not stop a NaN.
        real = x if mask is None else jnp.where(mask[..., None], x, 0)
        q, k, v = (jnp.einsum("bte,hed->bthd", *p) for p in ((x, wq), (real, wk), (real, wv)))
        q, k = self._qk_norm(q, k, positions)

        if cache is not None:
            past, cache = cache, _cache.append(cache, k, v, keys)
            if x.shape[1] == 1 or config.window is None:  # no key in sight was overwritten
                k, v, keys = cache.key.astype(k.dtype), cache.value.astype(v.dtype), cache.tokens
            else:
                k, v, keys = _cache.with_past(past, k, v, keys)
        y = attend(config, q, k, v, queries, keys) if x.size else q
        wo = weights((heads, d, embed), heads * d, name="attn_vec_einsum")(x)
        y = jnp.einsum("bthd,hde->bte", y, wo)
        return y if cache is None else (y, cache)


class GeGLU(Layer):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        embed, hidden = self.config.embed_dim, self.config.hidden_dim
        gate, up = _matrix(self, "gating_einsum", (2, hidden, embed), embed, x)
        down = _matrix(self, "linear", (hidden, embed), hidden, x)
        return (jax.nn.gelu(x @ gate.T, approximate=True) * (x @ up.T)) @ down


class Block(CachingLayer):
    """A Gemma 3 layer. A layer of an official checkpoint is its `params`, unchanged."""

    @nn.compact
    def __call__(
        self,
        x: Array,
        positions: Array | None,
        *,
        mask: Array | None = None,
        segment_ids: Array | None = None,
        cache: Cache | None = None,
    ) -> Any:
        """The arguments and the result are those of `Attention`."""
        config, dtype = self.config, self.param_dtype
        check_inputs(arrays, config, x, None, None)

        def norm(name: str, x: Array) -> Array:
            scale = Scale(config.embed_dim, dtype, name=name)(x)
            return rms_norm(x, scale, eps=config.block_eps)

        attention = Attention(config, param_dtype=dtype, name="attn")
        y = norm("pre_attention_norm", x)
        y = attention(y, positions, mask=mask, segment_ids=segment_ids, cache=cache)
        if cache is not None:
            y, cache = y
        x = x + norm("post_attention_norm", y)
        y = GeGLU(config, param_dtype=dtype, name="mlp")(norm("pre_ffw_norm", x))
        x = x + norm("post_ffw_norm", y)
        return x if cache is None else (x, cache)
