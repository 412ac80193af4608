"""The operators behind flash-attn's functions, in versions 2 and 3, and PyTorch's `varlen_attn`."""

from typing import Any

import torch
from torch import Tensor

from . import private
from .call import AttentionCall, Keys, Mask, indices
from .masks import Window, by_order, capped, sides
from .modules import frames

OPERATORS = (
    "_flash_attn_forward",
    "_flash_attn_varlen_forward",
    "_varlen_attn",
    "_varlen_attn_out",
)
_FLASH_NAMES = {  # for PyTorch's
    **{"query": "q", "key": "k", "value": "v", "is_causal": "causal", "scale": "softmax_scale"},
    **{"cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k", "max_k": "max_seqlen_k"},
}
_SIDES = ("left", "right")
_READ = {"q", "k", "v", "out", "out_", "alibi_slopes", "scheduler_metadata"}
_READ_IF_PACKED = {"cu_seqlens_q", "cu_seqlens_k", "seqused_k"}


class Flash:
    """A call of one, with q, k and v as `[B, H, T, d]`. Packed sequences are one row."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        named = dict(zip(private.argument_names(operator), args, strict=False)) | kwargs
        self._given = {
            _FLASH_NAMES.get(name, name): x for name, x in named.items() if x is not None
        }
        # flash-attn 2 pads a head to a multiple of 8 channels, which would lower its RMS.
        forwards = (frame.f_locals for frame in frames() if frame.f_code.co_name == "forward")
        head_dim = next(forwards, {}).get("head_size_og")
        heads = (self._given[name].detach()[..., :head_dim].transpose(-2, -3) for name in "qkv")
        self.query, self.key, self.value = (x if x.ndim == 4 else x[None] for x in heads)

    def call(self, *_: object) -> AttentionCall:
        """Causal masks, windows and ALiBi align a sequence's last query with its last key."""
        q, k, given = self.query, self.key, self._given
        read = _READ | _READ_IF_PACKED if "cu_seqlens_k" in given else _READ
        for name, x in given.items():  # such as a paged cache, or the scales of float8
            if (isinstance(x, Tensor) and name not in read) or (name == "attention_chunk" and x):
                raise NotImplementedError(f"the monitor cannot read {name}")
        causal, first = given.get("causal", False), k.shape[2] - q.shape[2]
        window = given.get("window_size") or [given.get(f"window_size_{x}") for x in _SIDES]
        if "cu_seqlens_q" in given:
            mask, own, sequence = _packed(q, k, causal, window, given)
        else:
            mask, own = by_order(q, k, causal, first, window), indices(slice(first, k.shape[2]), q)
            sequence = indices(slice(0, len(q)), q)[:, None].expand(-1, len(own))

        def alibi(scores: Tensor, rows: slice, keys: Keys) -> Tensor:
            slopes = given["alibi_slopes"]  # [H], or that for each sequence
            slopes = slopes[:, None] if slopes.ndim == 1 else slopes[sequence[..., rows]].mT
            return scores - slopes[..., None] * (own[rows, None] - indices(keys, q)).abs()

        mods = capped(given.get("softcap")) + ((alibi,) if "alibi_slopes" in given else ())
        return AttentionCall(q, k, mask, given.get("softmax_scale"), mods)


def _packed(
    q: Tensor, k: Tensor, causal: bool, window: Window, given: dict[str, Any]
) -> tuple[Mask, Tensor, Tensor]:
    """The mask, and each query's own key and sequence."""
    q_starts, k_starts = given["cu_seqlens_q"], given["cu_seqlens_k"]
    ends = k_starts[:-1] + given["seqused_k"] if "seqused_k" in given else k_starts[1:]
    query, (left, right) = indices(slice(0, q.shape[2]), q), sides(causal, window)
    sequence = torch.bucketize(query, q_starts[1:-1].long(), right=True)
    own = query - q_starts[sequence + 1] + ends[sequence]
    low, high = (own - left).maximum(k_starts[sequence]), (own + right).minimum(ends[sequence] - 1)
    high = high.where(query < q_starts[-1], -1)  # the rest is padding

    def seen(rows: slice, keys: Keys) -> Tensor:
        key = indices(keys, q)
        return ((key >= low[rows, None]) & (key <= high[rows, None]))[None, None]

    band = by_order(q, k, causal=False)
    if q_starts is k_starts and "seqused_k" not in given:  # then query i is key i
        longest = given.get("max_seqlen_k", k.shape[2])
        band = by_order(q, k, causal, window=(min(left, longest), min(right, longest)))
    return Mask(seen, band.reach), own, sequence
