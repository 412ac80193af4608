"""Gemma 3's attention and block, with transformers' parameter names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from .._frontends.torch import tensors
from .._layers.arguments import cache_shape, can_overfill, check_cache, check_inputs, check_room
from .._layers.visibility import tokens_of
from .._spec.settings import LayerConfig, check_config
from . import _cache
from ._cache import Cache
from ._core import Core
from ._norms import RMSNorm, WithQKNorm

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Attention(WithQKNorm):
    """Causal attention with QK-norm, RoPE and grouped queries, from projection to projection."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = check_config(config)
        embed, d = config.embed_dim, config.head_dim
        self.q_proj = nn.Linear(embed, config.num_heads * d, bias=False)
        self.k_proj = nn.Linear(embed, config.num_kv_heads * d, bias=False)
        self.v_proj = nn.Linear(embed, config.num_kv_heads * d, bias=False)
        self.o_proj = nn.Linear(config.num_heads * d, embed, bias=False)
        self._add_norms()
        self.core = Core(config)
        self._share = config  # this rank's heads, which are fewer under tensor parallelism

    def init_cache(self, batch: int, max_tokens: int, dtype: torch.dtype | None = None) -> Cache:
        """An empty cache on this layer's device. A local layer's holds no more than its window."""
        weight = next(self.parameters())
        if dtype is not None and dtype not in _FLOATS:
            raise TypeError(f"dtype must be one of {_FLOATS}, but got {dtype!r}")
        shape = cache_shape(self._share, batch, max_tokens)
        return Cache(shape, dtype or weight.dtype, weight.device)

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None,
        *,
        mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Attend to the earlier tokens of each row, those in `cache` included.

        Args:
            x: `[B, T, embed_dim]`.
            positions: `[T]` or `[B, T]`. They feed RoPE alone; causality goes by a token's order.
            mask: `[B, T]`, true for real tokens. No query sees the others.
            segment_ids: `[B, T]`. A token sees only its own segment. Without them, tokens
                continue the segment that the cache ends in.
            cache: From `init_cache`. It gains these tokens, with their mask and segments.
        """
        config = self.config
        check_inputs(tensors, config, x, mask, segment_ids)
        if cache is not None:
            check_cache(tensors, self._share, x, cache, Cache)
            if can_overfill(config, cache.key.shape[1]):
                check_room(cache.key.shape[1], cache.length, x.shape[1])
        start, held = 0 if cache is None else cache.length, _cache.masked_tokens(cache)
        order = torch.arange(start, start + x.shape[1], device=x.device)[None]
        ids = None if segment_ids is None else segment_ids.long()
        queries, keys = tokens_of(torch, order, mask, ids, held)
        unmasked = mask is None and segment_ids is None and held is None

        # Padding may hold anything, and a weight of zero would not stop a NaN.
        real = x if mask is None else x.masked_fill(mask[..., None] == 0, 0)
        q = self.q_proj(x).unflatten(-1, (-1, config.head_dim))
        k = self.k_proj(real).unflatten(-1, (-1, config.head_dim))
        v = _local(self.v_proj(real)).unflatten(-1, (-1, config.head_dim))
        in_place = self._share is config and not torch.is_grad_enabled()
        if cache is not None and in_place and (slots := _cache.free_slots(cache, k)) is not None:
            q, _ = self._qk_norm(q, k, positions, out=(torch.empty_like(q), slots))
            _cache.append(cache, None, v, keys, unmasked)
            k, v, keys = _cache.held(cache)
        else:
            q, k = map(_local, self._qk_norm(q, k, positions))
            if cache is not None:
                seen = _cache.with_past(cache, k, v, keys)
                _cache.append(cache, k, v, keys, unmasked)
                k, v, keys = seen
        return self.o_proj(self.core(q, k, v, queries, keys, unmasked).flatten(2))


def _local(x: Any) -> Tensor:
    return x.to_local() if hasattr(x, "to_local") else x


class GeGLU(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.embed_dim, config.hidden_dim, bias=False)
        self.up_proj = nn.Linear(config.embed_dim, config.hidden_dim, bias=False)
        self.down_proj = nn.Linear(config.hidden_dim, config.embed_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gelu(self.gate_proj(x), approximate="tanh") * self.up_proj(x))


class Block(nn.Module):
    """A Gemma 3 layer. Its state dict is that of transformers' `Gemma3DecoderLayer`."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = check_config(config)
        self.self_attn = Attention(config)
        self.mlp = GeGLU(config)
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.pre_feedforward_layernorm = RMSNorm(config)
        self.post_feedforward_layernorm = RMSNorm(config)

    def init_cache(self, batch: int, max_tokens: int, dtype: torch.dtype | None = None) -> Cache:
        """As `Attention.init_cache`."""
        return self.self_attn.init_cache(batch, max_tokens, dtype)

    def parallel_plan(self) -> dict[str, Any]:
        """For `parallelize_module(block, mesh, plan)`. Input and output stay whole on each rank."""
        from ._parallel import block_plan  # which imports torch.distributed

        return block_plan()

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None,
        *,
        mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """The arguments are those of `Attention`."""
        check_inputs(tensors, self.config, x, None, None)
        y = self.input_layernorm(x)
        y = self.self_attn(y, positions, mask=mask, segment_ids=segment_ids, cache=cache)
        x = x + self.post_attention_layernorm(y)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
