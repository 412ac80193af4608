"""The ways that attention functions are told which keys a query sees, each as a `Seen`."""

import torch
from torch import Tensor

from .measure import Seen

_MASKED = -9_000  # additive masks hide with anything from -10,000, rounded to 16 bits, down


def by_order(q: Tensor, k: Tensor, causal: bool, first: int = 0, window: int | None = None) -> Seen:
    """Query `i` is the token of key `first + i`, and sees less than `window` tokens away."""

    def seen(rows: slice) -> Tensor:
        own = torch.arange(rows.start, rows.stop, device=q.device)[:, None] + first
        behind = own - torch.arange(k.shape[2], device=q.device)
        near = (
            torch.ones_like(behind, dtype=torch.bool) if window is None else behind.abs() < window
        )
        return (near & (behind >= 0) if causal else near)[None, None]

    return seen


def by_matrix(q: Tensor, k: Tensor, mask: Tensor) -> tuple[Seen, tuple[Tensor, ...]]:
    """A Boolean or additive mask that broadcasts to `[B, H, T, S]`, and the biases it holds."""
    mask = mask[(None,) * (4 - mask.ndim)][..., : k.shape[2]]
    mask = mask.expand(-1, -1, q.shape[2], k.shape[2])
    if mask.dtype == torch.bool:
        return lambda rows: mask[:, :, rows], ()
    return lambda rows: ~(mask[:, :, rows] <= _MASKED), (mask,)


def both(one: Seen, other: Seen) -> Seen:
    return lambda rows: one(rows) & other(rows)
