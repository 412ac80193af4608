"""Attention itself, on queries that already carry their scale."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .._layers.visibility import Tokens, in_bands, visible
from .._spec.settings import LayerConfig


class Core(nn.Module):
    """A module without parameters, so that hooks can see the final queries and keys."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.window, self.soft_cap = config.window, config.soft_cap

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens, unmasked: bool
    ) -> Tensor:
        """`q` is `[B, T, H, d]`. `unmasked` promises that there is no padding and one segment."""
        tokens, slots = q.shape[1], k.shape[1]
        if unmasked and self.soft_cap is None and slots <= (self.window or slots):
            if tokens == 1:
                return _sdpa(q, k, v, None, causal=False)
            if tokens == slots:
                return _sdpa(q, k, v, None, causal=True)
        return in_bands(torch, self._masked, self.window)(q, k, v, queries, keys)

    def _masked(self, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens) -> Tensor:
        seen = visible(queries, keys, self.window)
        # A softmax over nothing is NaN. Let such a query see all, and then drop its result.
        blind = ~seen.any(-1, keepdim=True)
        seen = (seen | blind)[:, None]
        if self.soft_cap is None:
            y = _sdpa(q, k, v, seen, causal=False)
        else:
            y = _capped(q, k, v, seen, self.soft_cap)
        return y.masked_fill(blind[..., None], 0)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = scaled_dot_product_attention(q, k, v, seen, is_causal=causal, scale=1.0, enable_gqa=True)
    return y.transpose(1, 2)


def _capped(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, cap: float) -> Tensor:
    real = torch.promote_types(q.dtype, torch.float32)  # raw logits can overflow float16
    groups = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    with torch.autocast(q.device.type, enabled=False):
        logits = torch.einsum("btkgd,bskd->bkgts", groups.to(real) / cap, k.to(real))
    weights = torch.where(seen[:, None], cap * logits.tanh(), -torch.inf).softmax(-1)
    return torch.einsum("bkgts,bskd->btkgd", weights.to(v.dtype), v).flatten(2, 3)
