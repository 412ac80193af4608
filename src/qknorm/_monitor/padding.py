"""Which queries are padding. A mask says only which keys are hidden, so it takes self-attention."""

import re

import torch
from torch import Tensor, nn

from .measure import Seen, in_chunks

_CROSS = re.compile("cross|encoder_attn|encdec|xattn", re.IGNORECASE)


def is_cross_attention(name: str, module: nn.Module) -> bool:
    """By its name, or by its own word."""
    return bool(_CROSS.search(name)) or getattr(module, "is_cross_attention", False) is True


def without_padding(
    q: Tensor, k: Tensor, seen: Seen, is_self: bool, first: int | None = None
) -> Seen:
    """A query is padding if its own key is hidden from all, while the others see theirs.

    Args:
        is_self: The queries' tokens are known to be among the keys. A causal mask shows as much.
        first: The key of the first query's token, if that is known.
    """
    tokens, spare = q.shape[2], k.shape[2] - q.shape[2]
    if spare < 0 or tokens < (2 if first is None else 1):  # a lone query may be at any place
        return seen
    last, used = _outline(q, k, seen)
    order = torch.arange(tokens, device=q.device)
    # Under a causal mask a real query's last key is its own, and a padded one's is an earlier one.
    ahead = (last - order).amax(-1, keepdim=True)
    is_stair = ((last.diff() == 1) & (last[..., :-1] >= 0)).any(-1, keepdim=True)
    if not (is_self or (is_stair.any() and ahead.max() <= spare)):
        return seen
    if first is None:  # rows of a batch may have cached different numbers of tokens
        own = order + ahead.where(is_stair, ahead.max()).clamp(0, spare)
    else:
        own = (order + first).expand_as(last)
    real = used.gather(-1, own)
    if real.all():
        return seen
    sees_own = [seen(rows).gather(-1, own[..., rows, None]) for rows in in_chunks(tokens)]
    if not torch.equal(torch.cat(sees_own, 2)[..., 0], real):
        return seen
    return lambda rows: seen(rows) & real[..., rows, None]


def _outline(q: Tensor, k: Tensor, seen: Seen) -> tuple[Tensor, Tensor]:
    """The last key that each query sees, or -1, and whether any query sees each key."""
    numbers = torch.arange(1, k.shape[2] + 1, dtype=torch.int32, device=q.device)
    last, used = [], torch.zeros_like(numbers, dtype=torch.bool)
    for rows in in_chunks(q.shape[2]):
        part = seen(rows)
        last.append((part * numbers).amax(-1) - 1)
        used = used | part.any(2)
    return torch.cat(last, -1), used
