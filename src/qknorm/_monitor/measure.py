"""The figures of one attention call, from a block of its logits at a time. Nothing here waits."""

import math

import torch
from torch import Tensor

from .call import AttentionCall, Block, count, span_of

_LEAST_EXPONENT = -60.0  # its exp adds nothing to a sum that holds a 1, and is far from subnormal


def measure(call: AttentionCall, scale_in_q: float) -> Tensor:
    """`[6, H]`: the largest logit; the sums of entropy, q² and queries; those of k² and keys."""
    k = call.k.contiguous().to(call.dtype)
    (_, heads, tokens, head_dim), (_, kv_heads, slots, _) = call.q.shape, k.shape
    scale = head_dim**-0.5 if call.scale is None else call.scale
    largest, sums = k.new_full((heads,), -torch.inf), k.new_zeros((3, call.batch, heads, tokens))
    used = k.new_zeros((call.batch, heads, slots), dtype=torch.bool)
    for block in call.blocks():
        q = call.q[:, :, block.rows].to(call.dtype)
        grouped = (q * scale).reshape(len(q), kv_heads, -1, head_dim)
        logits = (grouped @ k[:, :, block.keys].mT).view(call.batch, heads, q.shape[2], -1)
        top, entropy, seen = _rows(call, block, logits)
        del logits  # before the next are made
        counted = seen.any(-1).expand_as(top)
        terms = entropy, (q / scale_in_q).square().mean(-1).expand_as(top), counted
        sums[..., block.rows] = torch.stack(terms).where(counted, 0)
        largest = largest.maximum(top.amax((0, 2)))
        used[..., block.keys] |= seen.any(2)
    k_squares = torch.linalg.vector_norm(k, dim=-1).square().div_(head_dim)
    k_squares = k_squares.repeat_interleave(heads // kv_heads, 1).where(used, 0)
    return torch.stack([largest, *sums.sum((1, 3)), k_squares.sum((0, 2)), used.sum((0, 2))])


def _rows(call: AttentionCall, block: Block, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest logit and entropy, and the keys that it sees. It overwrites `logits`."""
    scores, seen = logits, block.seen
    if call.mods:
        scores = call.scores(logits, block.rows, block.keys).where(block.allowed, -torch.inf)
    if call.mods and count(span_of(block.allowed & ~seen)):
        has_weight = scores > scores.amax(-1, keepdim=True) + _LEAST_EXPONENT
        seen = seen | (has_weight & seen.any(-1, keepdim=True))
    part = span_of(hidden := ~seen)
    logits[..., part].masked_fill_(hidden[..., part], -torch.inf)
    top = logits.amax(-1)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.view(-1, 1, 1).expand(*top.shape, 1)], -1)
    peak = top[..., None] if scores is logits else scores.amax(-1, keepdim=True)
    # In bits the entropy is log₂ Σ 2ˣ − Σ x 2ˣ / Σ 2ˣ. PyTorch's exp2 is faster than its exp.
    x = scores.sub_(peak).clamp_min_(_LEAST_EXPONENT).mul_(math.log2(math.e))
    weights = x.exp2()
    total = weights.sum(-1)
    return top, (total.log2() - weights.mul_(x).sum(-1) / total) * math.log(2), seen
