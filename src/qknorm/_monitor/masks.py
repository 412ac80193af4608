"""The ways that attention functions are told which keys a query sees, and how to change scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .call import Keys, Mask, ScoreMod, indices

Window = Sequence[int | None]
"""How many keys a query sees to the left and to the right of its own. None, or below 0, is all."""

_ALL = 1 << 40
_HIDDEN = -1e30  # no logit makes up for this


def sides(causal: bool, window: Window) -> tuple[int, int]:
    left, right = (_ALL if side is None or side < 0 else side for side in window)
    return left, 0 if causal else right


def by_order(q: Tensor, k: Tensor, causal: bool, first: int = 0, window: Window = (-1, -1)) -> Mask:
    """Query `i` is the token of key `first + i`."""
    left, right = sides(causal, window)

    def seen(rows: slice, keys: Keys) -> Tensor:
        own, key = indices(rows, q)[:, None] + first, indices(keys, q)
        return ((key >= own - left) & (key <= own + right))[None, None]

    def reach(rows: slice) -> slice:
        return slice(max(0, rows.start + first - left), min(k.shape[2], rows.stop + first + right))

    return Mask(seen, reach)


def with_matrix(q: Tensor, k: Tensor, mask: Mask, x: Tensor) -> tuple[Mask, tuple[ScoreMod, ...]]:
    """`x` is a Boolean or additive mask that broadcasts to `[B, H, T, S]`."""
    x = _in_full(q, k, x)
    if x.dtype == torch.bool:
        return mask.where(lambda rows, keys: x[:, :, rows, keys]), ()
    return mask.where(lambda rows, keys: ~(x[:, :, rows, keys].float() <= _HIDDEN)), biased(q, k, x)


def biased(q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[ScoreMod, ...]:
    if bias is None:
        return ()
    return (lambda scores, rows, keys: scores + _in_full(q, k, bias)[:, :, rows, keys],)


def capped(cap: float | None) -> tuple[ScoreMod, ...]:
    return (lambda scores, *_: (scores / cap).tanh_().mul_(cap),) if cap else ()


def _in_full(q: Tensor, k: Tensor, x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.ndim)][..., : k.shape[2]].expand(-1, -1, q.shape[2], k.shape[2])
