"""A tile's keys and values, into a paged cache. Here a slot is a token's place in that cache."""

import triton
import triton.language as tl

from .inputs import Paging
from .tiles import Pair, Rows, Tile, View, copy, head_rows, live_heads, store, token_rows


@triton.jit
def _cache_rows(cache: View, paging: Paging, tile: Tile, form: tl.constexpr) -> Rows:
    rows = token_rows(paging.slots, tile, 0)
    slot = tl.load(rows.start, rows.live, 0).to(tl.int64)
    live = rows.live & (slot >= 0) & (slot < paging.size) & live_heads(tile, form)
    block, place, strides = slot // paging.block_size, slot % paging.block_size, cache.strides
    offset = block * strides.middle + place * strides.token + tile.head * strides.head
    return Rows(cache.data + offset, live)


@triton.jit
def store_in_cache(k_out: View, paging: Paging, tile: Tile, y: Pair, form: tl.constexpr) -> None:
    store(_cache_rows(k_out, paging, tile, form), tile, y, form)
    copy(_cache_rows(paging.v_out, paging, tile, form), head_rows(paging.v, tile, form), tile, form)
