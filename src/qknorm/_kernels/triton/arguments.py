"""What the host hands to the kernels: addresses, a `Layout` and `Scalars`, and constant `Form`s."""

from typing import Any, NamedTuple

STATISTICS = 7  # numbers for each group that is longer than a tile


class Pointers(NamedTuple):
    """A kernel's first arguments, or something else about each. One that is None costs nothing."""

    q: Any
    k: Any
    q_weight: Any
    k_weight: Any
    q_bias: Any
    k_bias: Any
    positions: Any
    cos: Any
    sin: Any
    q_dy: Any
    k_dy: Any
    q_out: Any  # y, or in the backward pass dx
    k_out: Any  # or the cache of keys
    v: Any
    slots: Any
    v_out: Any  # the cache of values


class Strides(NamedTuple):
    """In elements. Tokens lie in rows, and the rows in a grid of `[outer, middle]`.

    A cache has its blocks for the middle axis, and a table that is looked up has just one row.
    """

    outer: Any = 0
    middle: Any = 0
    token: Any = 0
    head: Any = 0


class SideLayout(NamedTuple):
    x: Strides
    dy: Strides
    out: Strides
    programs: Any
    runs: Any  # into how many a row's tokens are cut
    # Offsets into the scratch memory.
    weight_sums: Any
    bias_sums: Any
    statistics: Any


class Layout(NamedTuple):
    q: SideLayout
    k: SideLayout
    positions: Strides
    cos: Strides
    sin: Strides
    middle: Any  # the size of that axis
    length: Any  # the tokens of a row
    steps: Any  # the tiles of tokens in a run
    table_length: Any


class CacheLayout(NamedTuple):
    v: Strides
    slots: Strides
    v_out: Strides
    block_size: Any
    size: Any


class Scalars(NamedTuple):
    floor: Any  # sqrt(eps)
    weight_offset: Any
    query_scale: Any
    magnitude: Any


class Form(NamedTuple):
    """All that is fixed when a side is compiled.

    A slot is two channels, which are partners if they rotate. A group is what is normalised
    together: a head, or all heads of a token. A tile is `[heads, tokens, slots]`. A program has one
    block of heads and slots, for one run of tokens.
    """

    double: bool  # computes in float64
    normalises: bool
    centres: bool
    whole_projection: bool
    after_rope: bool
    fits: bool  # a tile holds whole groups
    heads: int
    dim: int
    pairs: int  # how many slots rotate
    adjacent: bool  # slot j is channels 2j and 2j + 1
    rising: bool  # frequencies rise from slot to slot
    listed: bool  # frequencies come one by one
    magnified: bool  # their magnitude is not 1
    table_per_head: bool
    table_step: int  # from one pair's entry to the next
    weight_per_head: bool
    bias_per_head: bool
    sums_weight: bool  # whether that gradient is wanted
    sums_bias: bool
    tile_heads: int
    tile_tokens: int
    tile_slots: int
    head_blocks: int
    slot_blocks: int
