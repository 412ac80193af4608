"""Which queries are padding. A mask says only which keys are hidden, so it takes self-attention."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from .call import AttentionCall, indices

_CROSS = re.compile("cross|encoder_attn|encdec|xattn", re.IGNORECASE)


def is_cross_attention(name: str, module: nn.Module) -> bool:
    """By its name, or by its own word."""
    return bool(_CROSS.search(name)) or getattr(module, "is_cross_attention", False) is True


def without_padding(
    call: AttentionCall, is_self: bool, first: int | Tensor | None = None
) -> AttentionCall:
    """A query is padding if its own key is hidden from all, while the others see theirs.

    Each condition stays a tensor, since a branch on it would wait for the device.

    Args:
        is_self: The queries' tokens are known to be among the keys. A causal mask shows as much.
        first: The key of the first query's token, if that is known.
    """
    q, tokens, slots = call.q, call.q.shape[2], call.k.shape[2]
    if slots < tokens or tokens < (2 if first is None else 1):  # a lone query may be at any place
        return call
    shape = call.mask.seen(slice(0, 1), slice(0, 1)).shape[:2]
    shape = call.scores(q.new_zeros((*shape, 1, 1)), slice(0, 1), slice(0, 1)).shape[:2]
    last = q.new_full((*shape, tokens), -1, dtype=torch.int32)  # the last key that each one sees
    used = q.new_zeros((*shape, slots), dtype=torch.bool)
    for rows, keys, _, seen in call.blocks():
        last[..., rows] = indices(keys, q).int().where(seen, -1).amax(-1)
        used[..., keys] |= seen.any(2)
    order = torch.arange(tokens, device=q.device)
    # Under a causal mask a real query's last key is its own, and a padded one's is an earlier one.
    ahead = (last - order).amax(-1, keepdim=True)
    is_stair = ((last.diff() == 1) & (last[..., :-1] >= 0)).any(-1, keepdim=True)
    is_causal = is_stair.any() & (ahead.max() <= slots - tokens)
    if first is None:  # rows of a batch may have cached different numbers of tokens
        first = ahead.where(is_stair, ahead.max()).clamp(0, slots - tokens)
    own = (order + first).expand_as(last)
    real, sees_own = used.gather(-1, own), used.new_zeros(last.shape)
    for rows, keys, _, seen in call.blocks():
        sees_own[..., rows] = (seen & (own[..., rows, None] == indices(keys, q))).any(-1)
    counts = real | ~((is_causal | is_self) & (sees_own == real).all())
    return replace(call, mask=call.mask.where(lambda rows, _: counts[..., rows, None]))
