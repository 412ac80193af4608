"""Cosines and sines of positions, in fixed point up to the last step, as in csrc/kernel/angles.h.

A product that wraps around drops the whole turns, so a far position costs no digits.
"""

import math

import triton
import triton.language as tl

from .frequencies import Frequencies, ListedFrequencies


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
def _turns(frequencies: Frequencies, rank: tl.tensor) -> tl.tensor:
    """High bits go first, since a thread's neighbouring slots share those products."""
    turns = frequencies.fastest
    for bit in tl.static_range(len(frequencies.ratios) - 1, -1, -1):
        slower = tl.umulhi(turns, frequencies.ratios[bit])
        turns = tl.where((rank & (1 << bit)) != 0, slower, turns)
    return turns


@triton.jit
def _listed_turns(frequencies: ListedFrequencies, slot: tl.tensor) -> tl.tensor:
    turns = tl.zeros(slot.shape, tl.uint64)
    for i in tl.static_range(len(frequencies.turns)):
        turns = tl.where(slot == i, frequencies.turns[i], turns)
    return turns


@triton.jit
def cos_sin(
    frequencies: Frequencies | ListedFrequencies,
    positions: tl.tensor,
    slot: tl.tensor,
    form: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    steps = positions.to(tl.int64)
    if form.listed:
        turns = _listed_turns(frequencies, slot)
    else:
        turns = _turns(frequencies, form.pairs - 1 - slot if form.rising else slot)
        steps = steps << frequencies.shift.to(tl.int64)  # type: ignore[union-attr]
    phase = turns * steps.to(tl.uint64, bitcast=True)
    # Split into the nearest quarter turn and a small angle x, with |x| <= pi/4.
    quarter = ((phase >> 32).to(tl.uint32) + 2**29) >> 30
    if form.double:
        x = (phase << 2).to(tl.int64, bitcast=True).to(tl.float64) * (math.tau / 2**66)
    else:
        x = (phase >> 30).to(tl.int32).to(tl.float32) * (math.tau / 2**34)
    terms: tl.constexpr = 9 if form.double else 5
    c, s = _series(x * x, 0, terms), x * _series(x * x, 1, terms)
    swap = (quarter & 1) != 0
    cos, sin = tl.where(swap, s * -1.0, c), tl.where(swap, c, s)
    return tl.where(quarter >= 2, cos * -1.0, cos), tl.where(quarter >= 2, sin * -1.0, sin)
