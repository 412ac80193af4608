"""PyTorch's own two attention functions, each call of them as an `AttentionCall`."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .call import AttentionCall, ScoreMod
from .masks import by_order, with_matrix
from .padding import without_padding


class Sdpa(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def sequences(self) -> Iterator["Sdpa"]:
        """Nested tensors, one sequence at a time."""
        if not self.query.is_nested:
            yield self
            return
        for q, k, v in zip(*(x.detach().unbind() for x in self[:3]), strict=True):
            yield self._replace(query=q[None], key=k[None], value=v[None])

    def call(self, is_self: bool | None, has_heads: bool) -> AttentionCall:
        """Three axes are `[H, T, d]` if `has_heads`. `is_self` is None where it is not known."""
        leading = np.broadcast_shapes(self.query.shape[:-3], self.key.shape[:-3])
        one_head = max(self.query.ndim, self.key.ndim) == 3 and not (has_heads or self.enable_gqa)

        def batched(x: Tensor) -> Tensor:
            """`[B, H, T, d]`, or the like for a mask."""
            if x.ndim == 3 and one_head:
                return x[:, None]
            x = x[(None,) * (4 - x.ndim)]
            return x.expand(*leading, -1, -1, -1).flatten(0, -4) if len(leading) > 1 else x

        q, k, mask = batched(self.query), batched(self.key), self.attn_mask
        q = q.expand(-1, max(q.shape[1], k.shape[1]), -1, -1)
        first = _first_of_causal_bias(mask)
        ordered = by_order(q, k, self.is_causal or first is not None, first or 0)
        if mask is None or first is not None:
            return AttentionCall(q, k, ordered, self.scale)
        masked, mods = with_matrix(q, k, ordered, batched(mask))
        call = AttentionCall(q, k, masked, self.scale, mods)
        # With more keys than queries, only a row for each query can show which are its own.
        aligned = q.shape[2] == k.shape[2] or mask.shape[-2:-1] == q.shape[2:3]
        return call if is_self is False else without_padding(call, bool(is_self) and aligned)


def _first_of_causal_bias(mask: Any) -> int | None:
    """`causal_lower_right` and its twin make a tensor that holds no values."""
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    is_lower = mask.variant == bias.CausalVariant.LOWER_RIGHT
    return mask.seq_len_kv - mask.seq_len_q if is_lower else 0


class _Run(NamedTuple):
    """Linear layers in a row that have one input."""

    input: Callable[[], Tensor | None] = lambda: None  # a weak reference
    layers: int = 0
    width: int = 0
    numel: int = 0


class Projections:
    """The latest run of linear layers. In self-attention it makes q, k and v."""

    def __init__(self) -> None:
        self._run = self._before = _Run()
        self._bottleneck: weakref.ref[Tensor] | None = None

    def after_linear(self, x: Tensor, output: Tensor) -> None:
        if self._bottleneck is not None and self._bottleneck() is x:
            self._run, self._bottleneck = self._before, None  # a low-rank adapter's two halves
            return
        self._before = self._run
        run = self._run if self._run.input() is x else _Run(weakref.ref(x))
        width, numel = output.size(-1), output.numel()
        self._run = _Run(run.input, run.layers + 1, run.width + width, run.numel + numel)
        self._bottleneck = weakref.ref(output) if width < x.size(-1) else None

    def made(self, *qkv: Tensor) -> bool:
        """By three layers, or by fewer that give enough for all three."""
        width = sum(x.size(-1) * (x.size(-3) if x.ndim > 3 else 1) for x in qkv)
        # With three axes the heads may hide in the batch, where the width misses them.
        numel = sum(x.numel() // max(1, x.size(-2)) for x in qkv) * qkv[0].size(-2)
        return self._run.layers >= 3 or (self._run.width >= width and self._run.numel >= numel)


def multi_head_call(given: dict[str, Any]) -> AttentionCall:
    """`multi_head_attention_forward` projects q and k inside itself, so that is done again here."""
    query, key, heads = given["query"], given["key"], given["num_heads"]
    if given["use_separate_proj_weight"]:
        weights = given["q_proj_weight"], given["k_proj_weight"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)

    def projected(x: Tensor, side: int) -> Tensor:
        x = x if x.ndim == 3 else x[:, None]  # [T, B, E]
        # Detached, or autocast would keep a copy without a gradient for the model's next use.
        return linear(x, weights[side].detach(), biases[side])

    q, k = projected(query, 0), projected(key, 1)
    batch = q.shape[1]
    if given["bias_k"] is not None:
        k = torch.cat([k, given["bias_k"].expand(1, batch, -1)])
    q, k = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in (q, k))
    if given["static_k"] is not None:
        k = given["static_k"].unflatten(0, (batch, heads))
    if given["add_zero_attn"]:
        k = pad(k, (0, 0, 0, 1))

    # Here true hides a key. No mask covers the keys that the layer appends.
    matrices = []
    if (x := given["attn_mask"]) is not None:
        matrices.append(x.unflatten(0, q.shape[:2]) if x.ndim == 3 else x)
    if (x := given["key_padding_mask"]) is not None:
        matrices.append(x[..., None, None, :])
    mask, mods = by_order(q, k, causal=False), tuple[ScoreMod, ...]()
    for x in matrices:
        x = pad(x, (0, k.shape[2] - x.shape[-1]))
        mask, bias = with_matrix(q, k, mask, ~x if x.dtype == torch.bool else x)
        mods += bias
    call, is_self = AttentionCall(q, k, mask, mods=mods), query.is_set_to(key)
    return without_padding(call, is_self, 0 if is_self else None) if matrices else call
