"""The keys and values of earlier tokens. Users hold a `Cache`, so it has no methods to call."""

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
        order = torch.full(shape[:2], HIDDEN, device=device)
        self._tokens = Tokens(order, torch.zeros_like(order))
        self._unmasked = True  # no call so far had a mask or segments


def _stores(cache: Cache) -> tuple[Tensor, ...]:
    return cache.key, cache.value, *cache._tokens


def masked_tokens(cache: Cache | None) -> Tokens | None:
    """None while all are real and of one segment."""
    return None if cache is None or cache._unmasked else cache._tokens


def free_slots(cache: Cache, k: Tensor) -> Tensor | None:
    """Where the kernel can write `k`, unless it needs a cast or would overwrite keys in sight."""
    slots, tokens = cache.key.shape[1], k.shape[1]
    if cache.key.dtype != k.dtype or (tokens != 1 and cache.length + tokens > slots):
        return None
    return cache.key.narrow(1, cache.length % slots, tokens)


def held(cache: Cache) -> tuple[Tensor, Tensor, Tokens]:
    """The keys, values and tokens of the slots in use."""
    k, v, *tokens = (x[:, : cache.length] for x in _stores(cache))
    return k, v, Tokens(*tokens)


def with_past(cache: Cache, k: Tensor, v: Tensor, keys: Tokens) -> tuple[Tensor, Tensor, Tokens]:
    """The cache's keys and values followed by the new ones."""
    k, v, *tokens = (
        torch.cat([old[:, : cache.length].to(new.dtype), new.expand(len(old), *new.shape[1:])], 1)
        for old, new in zip(_stores(cache), (k, v, *keys), strict=True)
    )
    return k, v, Tokens(*tokens)


def append(cache: Cache, k: Tensor | None, v: Tensor, keys: Tokens, unmasked: bool) -> None:
    """`k` is None if it is already in its slots."""
    slots, tokens = cache.key.shape[1], v.shape[1]
    done = max(0, tokens - slots)
    while done < tokens:  # twice, if the ring wraps
        start = (cache.length + done) % slots
        n = min(tokens - done, slots - start)
        for store, new in zip(_stores(cache), (k, v, *keys), strict=True):
            if new is not None:
                store.narrow(1, start, n).copy_(new.detach().narrow(1, done, n))
        done += n
    cache.length += tokens
    cache._unmasked = unmasked
