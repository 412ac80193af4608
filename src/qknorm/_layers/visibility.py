"""Which keys a query sees, for any array library `xp`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._spec.settings import Array

HIDDEN = -1
_MIN_BAND = 64  # shorter bands make matrix products too small to run well


class Tokens(NamedTuple):
    """What attention needs to know of some queries or keys. Each array is `[B or 1, tokens]`."""

    order: Array  # the index in its row, or HIDDEN for padding and for an empty slot of a cache
    segment: Array


Attend = Callable[[Array, Array, Array, Tokens, Tokens], Array]
"""Attention of q `[B, T, H, d]` to k and v `[B, S, Hkv, d]`, giving `[B, T, H, d]`."""


def tokens_of(
    xp: Any, order: Array, mask: Array, segment_ids: Array, held: Tokens | None
) -> tuple[Tokens, Tokens]:
    """New tokens as queries and as keys. Without ids, they continue the latest real one `held`."""
    segment = xp.zeros_like(order) if segment_ids is None else segment_ids
    if segment_ids is None and held is not None:
        latest = held.order == xp.amax(held.order, axis=1, keepdims=True).clip(0)
        segment = segment + (held.segment * latest).sum(axis=1, keepdims=True)
    shown = order if mask is None else xp.where(mask == 0, HIDDEN, order)
    return Tokens(order, segment), Tokens(shown, segment)


def visible(queries: Tokens, keys: Tokens, window: int | None) -> Array:
    """`[B or 1, T, S]`, true where the query sees the key."""
    query, key = queries.order[:, :, None], keys.order[:, None, :]
    same_segment = queries.segment[:, :, None] == keys.segment[:, None, :]
    seen = same_segment & (key != HIDDEN) & (key <= query)
    return seen if window is None or window >= 2**31 else seen & (key > query - window)


def in_bands(xp: Any, attend: Attend, window: int | None) -> Attend:
    """`attend` at a cost linear in T, if there is a window.

    The queries are cut into bands, which become rows of the batch. Each band gets its own keys and
    those of the band before. The last T keys must be the queries' own; at most `window` precede.
    """
    if window is None:
        return attend
    band = max(window, _MIN_BAND)

    def banded(q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens) -> Array:
        batch, tokens = q.shape[:2]
        if tokens <= 2 * band:
            return attend(q, k, v, queries, keys)
        bands = -(-tokens // band)
        before, after = band + tokens - k.shape[1], bands * band - tokens

        def padded(x: Array, before: int, fill: int) -> Array:
            blank = xp.full_like(x[:, :1], fill)
            parts = zip((blank, x, blank), (before, x.shape[1], after), strict=True)
            parts_ = [xp.broadcast_to(part, (batch, n, *x.shape[2:])) for part, n in parts if n]
            return xp.concatenate(parts_, axis=1) if before or after else parts_[0]

        def of_queries(x: Array, fill: int = 0) -> Array:
            return padded(x, 0, fill).reshape((batch * bands, band, *x.shape[2:]))

        def of_keys(x: Array, fill: int = 0) -> Array:
            cut = padded(x, before, fill).reshape((batch, bands + 1, band, *x.shape[2:]))
            pairs = xp.concatenate([cut[:, :-1], cut[:, 1:]], axis=2)
            return pairs.reshape((batch * bands, 2 * band, *x.shape[2:]))

        y = attend(
            of_queries(q),
            of_keys(k),
            of_keys(v),
            Tokens(of_queries(queries.order, HIDDEN), of_queries(queries.segment)),
            Tokens(of_keys(keys.order, HIDDEN), of_keys(keys.segment)),
        )
        return y.reshape((batch, bands * band, *y.shape[2:]))[:, :tokens]

    return banded
