"""Cosines and sines of positions, in fixed point up to the last step, as in csrc/kernel/angles.h.

A product that wraps around drops the whole turns, so a far position costs no digits.
"""

import math

import triton
import triton.language as tl

from .frequencies import Listed, Powers


@triton.constexpr_function
def _coefficient(power: int) -> float:
    return (-1) ** (power // 2) / math.factorial(power)


@triton.jit
def _series(square: tl.tensor, first: tl.constexpr, terms: tl.constexpr) -> tl.tensor:
    """1/first! - x²/(first + 2)! + ..."""
    total = tl.full(square.shape, _coefficient(first + 2 * terms - 2), square.dtype)
    for i in tl.static_range(2, terms + 1):
        coefficient = tl.full(square.shape, _coefficient(first + 2 * (terms - i)), square.dtype)
        total = tl.fma(total, square, coefficient)
    return total


@triton.jit
def _power(powers: Powers, rank: tl.tensor) -> tl.tensor:
    """High bits go first, since a thread's neighbouring pairs share those products."""
    turns = powers.fastest
    for bit in tl.static_range(len(powers.ratios) - 1, -1, -1):
        turns = tl.where((rank & (1 << bit)) != 0, tl.umulhi(turns, powers.ratios[bit]), turns)
    return turns


@triton.constexpr_function
def _top_bit(count: int) -> int:
    return (1 << (count - 1).bit_length()) // 2


@triton.jit
def _chosen(listed: Listed, pair: tl.tensor, first: tl.constexpr, bit: tl.constexpr) -> tl.tensor:
    """A tree of choices. The compiler makes those between a thread's own pairs itself."""
    if bit == 0:
        turns = listed.turns[first]
    else:
        turns = _chosen(listed, pair, first, bit // 2)
        if first + bit < len(listed.turns):
            turns = tl.where((pair & bit) != 0, _chosen(listed, pair, first + bit, bit // 2), turns)
    return turns


@triton.jit
def cos_sin(given: tl.tuple, positions: tl.tensor, pair: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """`given` is `Powers` or `Listed`."""
    steps = positions.to(tl.int64) + tl.zeros_like(pair)
    if c.listed:
        turns = _chosen(given, pair, 0, _top_bit(len(given.turns)))
    else:
        turns = _power(given, c.rotary_dim // 2 - 1 - pair if c.rising else pair)
        steps = steps << given.shift.to(tl.int64)
    phase = turns * steps.to(tl.uint64, bitcast=True)
    # Split into the nearest quarter turn and a small angle x, with |x| <= pi/4.
    quarter = (phase >> 32).to(tl.int32) + 2**29
    if c.float64:
        x = (phase << 2).to(tl.int64, bitcast=True).to(tl.float64) * (math.tau / 2**66)
    else:
        x = (phase >> 30).to(tl.int32).to(tl.float32) * (math.tau / 2**34)
    terms: tl.constexpr = 9 if c.float64 else 5
    sign = tl.where(quarter < 0, -1.0, 1.0)
    if c.magnified:
        sign *= given.magnitude
    cos, sin = _series(x * x, 0, terms) * sign, _series(x * x, 1, terms) * (x * sign)
    is_odd = (quarter & 2**30) != 0
    return tl.where(is_odd, sin * -1.0, cos), tl.where(is_odd, cos, sin)
