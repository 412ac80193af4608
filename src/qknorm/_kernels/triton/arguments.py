"""What the host hands to the kernels: addresses, strides, a `Grid`, numbers, and constants."""

from typing import Any, NamedTuple

# What is kept of each group that is longer than a tile. Products and the last two are means.
STATISTICS = ("scale", "v * v", "h * v", "centre", "v", "h")


class Pointers(NamedTuple):
    """Each array's address, or something else about each. One that is None costs nothing."""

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
    k_scale: Any
    v_scale: Any


class Strides(NamedTuple):
    """In elements. Tokens lie in rows, and the rows in a grid of `[outer, middle]`.

    A cache has its blocks for the middle axis, and a table that is looked up has just one row.
    Positions have a token's several ones in the place of heads.
    """

    outer: Any = 0
    middle: Any = 0
    token: Any = 0
    head: Any = 0


class Grid(NamedTuple):
    """A row is cut into `runs` of `span` tokens, and a token into `parts` of `blocks` blocks.

    A block is the heads and channels of one tile. Those of q, k and v are numbered in that order.
    A program has one part of one run.
    """

    middle: Any  # the size of that axis
    length: Any  # the tokens of a row
    runs: Any
    span: Any
    parts: Any
    blocks: Any
    table_length: Any
    page_size: Any  # the slots in a block of the caches
    cache_size: Any


class Numbers(NamedTuple):
    """Of the queries, the keys or the values."""

    root_eps: Any
    weight_offset: Any
    scale: Any  # multiplies the queries, or divides what a float8 cache holds
    sum_rows: Any  # how many partial sums a run makes of a weight that its heads share
    # Offsets into the scratch memory.
    weight_sums: Any
    bias_sums: Any
    statistics: Any


class Constants(NamedTuple):
    """What is compiled in for the queries, the keys or the values.

    A group is what is normalised together: a head, or all heads of a token. A tile has four
    axes: heads and tokens in either order, pairs, and the two halves of a head's channels.
    """

    float64: bool
    norm: bool
    layer_norm: bool
    whole_projection: bool
    after_rope: bool
    heads: int
    dim: int
    rotary_dim: int
    interleaved: bool
    weight_per_head: bool
    bias_per_head: bool
    weight_gradient: bool  # whether it is wanted
    bias_gradient: bool
    paged: bool
    float8: int  # the bits of the result's exponent, or 0 if it is no float8
    scale_per_head: bool
    copied: bool  # bit for bit, as most values are
    # RoPE's
    listed: bool  # frequencies come one by one
    rising: bool  # frequencies rise from pair to pair
    magnified: bool  # the magnitude is not 1
    positions: int  # of a token
    axes: int  # bit `position * pairs + pair` is set if that position turns that pair
    full_table: bool
    table_per_head: bool
    table_step: int  # from one entry to the next
    # The tiling's
    walks_heads: bool  # from step to step. Otherwise a program walks tokens
    head_axis: int  # of a tile, 0 or 1
    weights_in_angles: bool  # which saves the forward pass a product
    fits: bool  # a tile holds whole groups
    tile_heads: int
    tile_tokens: int
    tile_pairs: int
    vector: int  # neighbouring channels that one thread holds
    head_blocks: int
    channel_blocks: int
    first_block: int
