"""One call of attention, whatever computed it, with its mask and score mods, cut into blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Given = dict[str, Any]  # a call's arguments by name, among them "query", "key" and "value"
Keys = slice | Tensor
ScoreMod = Callable[[Tensor, slice, Keys], Tensor]
"""New scores from the old, which broadcast to `[B, H, rows, keys]` and are left as they are."""
Window = Sequence[int | None]
"""How many keys a query sees to the left and to the right of its own. None, or below 0, is all."""

CPU_BUDGET, DEVICE_BUDGET = 64 << 20, 512 << 20  # bytes, for all that one block needs
_CPU_ROWS, _DEVICE_ROWS = 128, 1024  # more would waste work beside a causal mask's diagonal
_MASKED = -9_000  # additive masks hide with anything from -10,000, rounded to 16 bits, down
_HIDDEN = -1e30  # no logit makes up for this
_ALL = 1 << 40


class Mask(NamedTuple):
    seen: Callable[[slice, Keys], Tensor]  # [B or 1, H or 1, rows, keys], true where one is seen
    reach: Callable[[slice], Keys]  # these rows see no other keys; it is known without a wait

    def where(self, also: Callable[[slice, Keys], Tensor]) -> "Mask":
        return Mask(lambda rows, keys: self.seen(rows, keys) & also(rows, keys), self.reach)


class Block(NamedTuple):
    rows: slice
    keys: Keys
    allowed: Tensor  # by the mask
    seen: Tensor  # and not pushed far down by a score mod, which a large logit may overcome


@dataclass(frozen=True)
class AttentionCall:
    """Attention weights of `softmax(mods(scale · q·k))` over the keys that the mask allows."""

    q: Tensor  # [B, H, T, d]
    k: Tensor  # [B, Hkv, S, d]
    mask: Mask  # a query that sees nothing is left out of every figure
    scale: float | None = None  # 1 / √d
    mods: tuple[ScoreMod, ...] = ()  # soft-caps and biases, in order
    sinks: Tensor | None = None  # [H], one more logit in every softmax

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    @property
    def batch(self) -> int:
        return max(len(self.q), len(self.k))

    def scores(self, logits: Tensor, rows: slice, keys: Keys) -> Tensor:
        return reduce(lambda scores, mod: mod(scores, rows, keys), self.mods, logits)

    def blocks(self) -> Iterator[Block]:
        """Each has all the keys that its rows see."""
        for rows, keys in self._within_budget():
            allowed = self.mask.seen(rows, keys)
            if isinstance(keys, slice):
                if not count(part := span_of(allowed)):
                    continue
                keys = slice(keys.start + part.start, keys.start + part.stop)
                allowed = allowed[..., part]
            seen = allowed
            if self.mods:
                zero = allowed.new_zeros((1, 1, 1, 1), dtype=self.dtype)
                seen = allowed & ~(self.scores(zero, rows, keys) <= _MASKED)
            yield Block(rows, keys, allowed, seen)

    def _within_budget(self) -> Iterator[tuple[slice, Keys]]:
        _, heads, tokens, head_dim = self.q.shape
        budget, most = DEVICE_BUDGET, _DEVICE_ROWS
        if self.q.is_cpu:  # the rest goes to BLAS's own buffers, and to what malloc keeps
            budget, most = CPU_BUDGET // 3, _CPU_ROWS
        copies = 8 if self.mods else 3  # of the logits, with room for the masks
        room = budget // (copies * self.dtype.itemsize * self.batch * heads)
        stop = tokens  # the widest come first, so that the others fit in the memory that they free
        while stop > 0:
            widest = count(self.mask.reach(slice(max(0, stop - most), stop)))
            height = min(most, stop, max(1, room // max(widest, head_dim)))
            rows, stop = slice(stop - height, stop), stop - height
            if count(keys := self.mask.reach(rows)) > 0:
                yield rows, keys


def span_of(mask: Tensor) -> slice:
    """The columns that hold all true entries. Only on the CPU can they be found with no wait."""
    if not mask.is_cpu:
        return slice(0, mask.shape[-1])
    found = np.flatnonzero(np.from_dlpack(mask).any((0, 1, 2)))
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


def count(keys: Keys) -> int:
    return keys.stop - keys.start if isinstance(keys, slice) else len(keys)


def indices(part: Keys, like: Tensor) -> Tensor:
    if isinstance(part, slice):
        return torch.arange(part.start, part.stop, device=like.device)
    return part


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
