"""The op on one tile, forward and backward.

    v = x * scale - centre        scale is a power of two that keeps the squares in range
    n = (v - mean(v)) * rsqrt(var(v) + eps * scale²)
    y = rope(n * w + b)

RMSNorm has no centre, mean or bias. LayerNorm's centre is a first, rounded mean. Where the norm
comes after RoPE, `x * scale` is rotated and y is not. Going backward, g is the gradient of
`n * w + b`, and h = g * w that of n:

    dx = rstd * (h - mean(h) - n * mean(h * n))
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rope import Angles, rotate
from .tiles import Tile, channels, even_and_odd, is_below, is_head


class Group(NamedTuple):
    """What a norm needs besides its input."""

    tile: Tile
    angles: Angles
    root_eps: tl.tensor
    statistics: tl.tensor  # where `measure` left them, if the group is longer than a tile


class Normalised(NamedTuple):
    """n = (v - mean) * r, and rstd is r in the units of x."""

    v: tl.tensor
    mean: tl.tensor
    r: tl.tensor
    rstd: tl.tensor


@triton.jit
def forward(
    x: tl.tensor, w: tl.tensor, b: tl.tensor, scale: tl.tensor, group: Group, c: tl.constexpr
) -> tl.tensor:
    """`scale` multiplies the result. `b` holds it already."""
    if c.norm:
        v, mean, r, _ = _normalise(x, group, c)
        r *= scale
        y = tl.fma(tl.fma(v, r, -mean * r), w, b) if c.layer_norm else v * r * w
    else:
        y = x * scale
    return y if c.after_rope else rotate(y, group.angles, False, c)


@triton.jit
def backward(
    x: tl.tensor, dy: tl.tensor, w: tl.tensor, scale: tl.tensor, group: Group, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """dx, g and n. The last two give the gradients of w and b."""
    g = dy if c.after_rope else rotate(dy, group.angles, True, c)
    if c.norm:
        v, mean, r, rstd = _normalise(x, group, c)
        r = tl.where(group.tile.live_tokens[:, :, :, None], r, 0)  # padding's may be infinite
        h, rstd = g * w, rstd * scale
        mean_hn = _mean(products(h, v, c), group, 2, c)
        if c.layer_norm:
            n, mean_h = tl.fma(v, r, -mean * r), _mean(pair_sums(h), group, 5, c)
            dx = tl.fma(n, (mean * mean_h - mean_hn) * r, h)
            dx = tl.fma(dx, rstd, -mean_h * rstd)
        else:
            n = v * r
            dx = tl.fma(n, mean_hn * r * -1.0, h) * rstd
    else:
        n, dx = g, g * scale
    return rotate(dx, group.angles, True, c) if c.after_rope else dx, g, n


@triton.jit
def _normalise(x: tl.tensor, group: Group, c: tl.constexpr) -> Normalised:
    if not c.fits:
        found = _rescaled(x, tl.load(group.statistics), group, c)
    elif c.tile_tokens > 1 or (c.tile_heads > 1 and not c.whole_projection):
        found = _rescaled(x, scale_for(peak(x, c), group.root_eps), group, c)
    else:  # all threads have one group, and so agree on whether it needs a scale
        found = _rescaled(x, tl.full((1, 1, 1, 1), 1, x.dtype), group, c)
        r = tl.reshape(found.r, ())
        if not ((r > 2.0**-30) & (r < 2.0**30)):
            found = _rescaled(x, scale_for(peak(x, c), group.root_eps), group, c)
    return found


@triton.jit
def _rescaled(x: tl.tensor, scale: tl.tensor, group: Group, c: tl.constexpr) -> Normalised:
    u, factor = to_be_scaled(x, scale, group.angles, c)
    v, mean = u * factor, tl.zeros_like(scale)
    if c.layer_norm:
        v = centred(u, factor, _mean(products(u, factor, c), group, 3, c), group.tile, c)
        mean = _mean(pair_sums(v), group, 4, c)
    mean_square, root_eps = _mean(products(v, v, c), group, 1, c), group.root_eps * scale
    variance = mean_square - mean * mean if c.layer_norm else mean_square
    square = tl.fma(root_eps, root_eps, variance)
    r = 1 / tl.sqrt(square) if c.float64 else tl.rsqrt(square)
    rstd = r * scale
    if c.layer_norm:  # a constant head gives zeros, and eps alone counts, however large it is
        constant = (variance < mean_square * 2.0**-20) | (square < 2.0**-120)
        r, rstd = tl.where(constant, 0, r), tl.where(constant, 1 / group.root_eps, rstd)
    return Normalised(v, mean, r, rstd)


@triton.jit
def peak(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    a, b = tl.split(tl.abs(x))
    return tl.max(_by_group(tl.maximum(a, b), c), 2)[:, :, None, None]


@triton.jit
def _by_group(terms: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """With each group along the last axis."""
    if c.whole_projection:
        shape: tl.constexpr = 1, c.tile_tokens, c.tile_heads * terms.shape[2]
        terms = tl.reshape(tl.permute(terms, (1, 0, 2)), shape)
    return terms


@triton.jit
def scale_for(peak: tl.tensor, root_eps: tl.tensor) -> tl.tensor:
    """The normal number nearest to 2**(1 - floor(log2(peak))), by flipping the exponent's bits."""
    wide: tl.constexpr = peak.dtype == tl.float64
    least = tl.full((), 2.0**-1022 if wide else 2.0**-126, peak.dtype)
    peak = tl.minimum(tl.maximum(peak, tl.maximum(root_eps, least)), 2 / least)
    bits = peak.to(tl.int64 if wide else tl.int32, bitcast=True)
    return (~bits & (2047 << 52 if wide else 255 << 23)).to(peak.dtype, bitcast=True)


@triton.jit
def to_be_scaled(x: tl.tensor, scale: tl.tensor, angles: Angles, c: tl.constexpr) -> tl.tuple:
    """Two factors of the norm's scaled input. LayerNorm fuses their product into its sums."""
    if c.after_rope:
        x, scale = rotate(x * scale, angles, False, c), tl.full(scale.shape, 1, scale.dtype)
    return x, tl.broadcast_to(scale, x.shape)


@triton.jit
def centred(
    u: tl.tensor, factor: tl.tensor, centre: tl.tensor, tile: Tile, c: tl.constexpr
) -> tl.tensor:
    """Padding stays zero."""
    a, b = channels(tile, c)
    live = tl.join(is_below(a, c.dim, c), is_below(b, c.dim, c))
    live &= is_head(tile.head, c)[:, :, :, None]
    return tl.fma(u, factor, tl.where(live, -centre, 0))


@triton.jit
def pair_sums(x: tl.tensor) -> tl.tensor:
    a, b = tl.split(x)
    return a + b


@triton.jit
def products(x: tl.tensor, y: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Of `x * y`, added up over each thread's pair of vectors."""
    xa, xb = tl.split(x)
    ya, yb = tl.split(y)
    return _chain(xa, ya, _chain(xb, yb, -0.0, c.vector), c.vector)


@triton.jit
def _chain(x: tl.tensor, y: tl.tensor, total: tl.tensor, length: tl.constexpr) -> tl.tensor:
    if length == 1:
        total = tl.fma(x, y, total)
    else:
        x0, x1 = even_and_odd(x)
        y0, y1 = even_and_odd(y)
        total = _chain(x0, y0, _chain(x1, y1, total, length // 2), length // 2)
    return total


@triton.jit
def share_of_mean(terms: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """What a tile adds to the mean over its group."""
    count: tl.constexpr = c.dim * (c.heads if c.whole_projection else 1)
    return tl.sum(_by_group(terms, c), 2)[:, :, None, None] * (1 / count)


@triton.jit
def _mean(terms: tl.tensor, group: Group, statistic: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """`statistic` is its place in `STATISTICS`."""
    return share_of_mean(terms, c) if c.fits else tl.load(group.statistics + statistic)
