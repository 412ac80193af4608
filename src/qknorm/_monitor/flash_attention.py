"""The operators behind flash-attn's functions, in versions 2 and 3, and PyTorch's `varlen_attn`."""

from typing import Any

import torch
from torch import Tensor

from .._frontends.torch.private import argument_names
from .call import AttentionCall, Given, Keys, Mask, Window, by_order, capped, indices, sides
from .modules import frames

OPERATORS = "_flash_attn_forward", "_flash_attn_varlen_forward", "_varlen_attn", "_varlen_attn_out"
_RENAMED = {"q": "query", "k": "key", "v": "value", "causal": "is_causal", "softmax_scale": "scale"}
_RENAMED |= {"cu_seqlens_q": "cu_seq_q", "cu_seqlens_k": "cu_seq_k", "max_seqlen_k": "max_k"}
_READ = {"query", "key", "value", "out", "out_", "alibi_slopes", "scheduler_metadata"}
_READ_IF_PACKED = {"cu_seq_q", "cu_seq_k", "seqused_k"}


def arguments(operator: Any, args: Any, kwargs: Given) -> Given:
    """By PyTorch's names, with q, k and v as `[B, H, T, d]`. Packed sequences are one row."""
    named = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    given = {_RENAMED.get(name, name): x for name, x in named.items() if x is not None}
    # flash-attn 2 pads a head to a multiple of 8 channels, which would lower its RMS.
    forwards = (frame.f_locals for frame in frames() if frame.f_code.co_name == "forward")
    head_dim = next(forwards, {}).get("head_size_og")
    heads = {x: given[x][..., :head_dim].transpose(-2, -3) for x in ("query", "key", "value")}
    return given | {name: x if x.ndim == 4 else x[None] for name, x in heads.items()}


def call(given: Given) -> AttentionCall:
    """Causal masks, windows and ALiBi align a sequence's last query with its last key."""
    q, k = given["query"], given["key"]
    read = _READ | _READ_IF_PACKED if "cu_seq_k" in given else _READ
    for name, x in given.items():  # such as a paged cache, or the scales of float8
        if (isinstance(x, Tensor) and name not in read) or (name == "attention_chunk" and x):
            raise NotImplementedError(f"the monitor cannot read {name}")
    causal, first = given.get("is_causal", False), k.shape[2] - q.shape[2]
    window = given.get("window_size") or [given.get(f"window_size_{x}") for x in ("left", "right")]
    if "cu_seq_q" in given:
        mask, own, sequence = _packed(given, causal, window)
    else:
        mask, own = by_order(q, k, causal, first, window), indices(slice(first, k.shape[2]), q)
        sequence = indices(slice(0, len(q)), q)[:, None].expand(-1, len(own))

    def alibi(scores: Tensor, rows: slice, keys: Keys) -> Tensor:
        slopes = given["alibi_slopes"]  # [H], or that for each sequence
        slopes = slopes[:, None] if slopes.ndim == 1 else slopes[sequence[..., rows]].mT
        return scores - slopes[..., None] * (own[rows, None] - indices(keys, q)).abs()

    mods = capped(given.get("softcap")) + ((alibi,) if "alibi_slopes" in given else ())
    return AttentionCall(q, k, mask, given.get("scale"), mods)


def _packed(given: Given, causal: bool, window: Window) -> tuple[Mask, Tensor, Tensor]:
    """The mask, and each query's own key and sequence."""
    q, k, q_starts, k_starts = (given[x] for x in ("query", "key", "cu_seq_q", "cu_seq_k"))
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
        longest = given.get("max_k", k.shape[2])
        band = by_order(q, k, causal, window=(min(left, longest), min(right, longest)))
    return Mask(seen, band.reach), own, sequence
