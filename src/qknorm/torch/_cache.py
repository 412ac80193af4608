"""The keys and values of earlier tokens."""

import torch
from torch import Tensor

from .._layers.visibility import HIDDEN, Tokens


class Cache:
    """Made by a layer's `init_cache`, and updated in place. No gradient flows into it.

    Attributes:
        key: `[B, slots, Hkv, d]`, after norm and RoPE. Token `i` is in slot `i % slots`.
        value: The same for the values.
        length: How many tokens each row has had.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.key = torch.zeros(shape, dtype=dtype, device=device)
        self.value = torch.zeros_like(self.key)
        self.length = 0
        self._order = torch.full(shape[:2], HIDDEN, device=device)
        self._segment = torch.zeros_like(self._order)
        self._unmasked = True  # no call so far had a mask or segments

    def _last_segment(self) -> Tensor:
        """`[B, 1]`: that of each row's latest real token."""
        return self._segment.gather(1, self._order.argmax(1, keepdim=True))

    def _free_slots(self, tokens: int) -> Tensor | None:
        """Where the next keys go, unless that would overwrite keys that they must see."""
        slots = self.key.shape[1]
        if tokens != 1 and self.length + tokens > slots:
            return None
        return self.key.narrow(1, self.length % slots, tokens)

    def _held(self) -> list[Tensor]:
        """Key, value, order and segment of the slots in use."""
        return [x[:, : self.length] for x in (self.key, self.value, self._order, self._segment)]

    def _append(self, k: Tensor | None, v: Tensor, keys: Tokens) -> None:
        """`k` is None if it is already in its slots."""
        slots, tokens = self.key.shape[1], v.shape[1]
        done = max(0, tokens - slots)
        while done < tokens:  # twice, if the ring wraps
            start = (self.length + done) % slots
            n = min(tokens - done, slots - start)
            stores = (self.key, self.value, self._order, self._segment)
            for store, new in zip(stores, (k, v, *keys), strict=True):
                if new is not None:
                    store.narrow(1, start, n).copy_(new.detach().narrow(1, done, n))
            done += n
        self.length += tokens
