"""RoPE's frequencies as integers among a kernel's arguments.

A table on the device would need a copy from the host, which a CUDA graph cannot capture, and memory
that outlives every graph, stream and pool.
"""

from decimal import Context, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

from ..._spec.call import Settings

_TURN = Decimal("6.283185307179586476925286766559005768394")


class Powers(NamedTuple):
    """The `i`-th fastest pair turns by `2**shift * fastest * Π ratios[b]` for the bits `b` of `i`.

    `fastest`, in turns per position, and the ratios are fractions of 2**64.
    """

    magnitude: float
    fastest: int
    shift: int
    ratios: tuple[int, ...]


class Listed(NamedTuple):
    """Each pair's turns per position, as a fraction of 2**64."""

    magnitude: float
    turns: tuple[int, ...]


def frequencies_of(settings: Settings) -> Powers | Listed:
    if settings.frequencies is None:
        return _powers(settings.magnitude, settings.base, settings.factor, settings.rotary_dim // 2)
    return _listed(settings.magnitude, settings.frequencies, settings.factor)


@lru_cache(maxsize=256)
def _listed(magnitude: float, frequencies: tuple[float, ...], factor: float) -> Listed:
    with localcontext(Context(prec=40)):
        turns = (Decimal(frequency) / Decimal(factor) / _TURN for frequency in frequencies)
        return Listed(magnitude, tuple(int(turn * 2**64) % 2**64 for turn in turns))


@lru_cache(maxsize=256)
def _powers(magnitude: float, base: float, factor: float, pairs: int) -> Powers:
    with localcontext(Context(prec=40)):
        ratio = Decimal(base) ** (Decimal(-1) / pairs)
        fastest = max(Decimal(1), ratio ** (pairs - 1)) / Decimal(factor) / _TURN
        ratio = min(ratio, 1 / ratio)
        shift = min(int(fastest).bit_length(), 63)
        ratios = (ratio**2**bit for bit in range(max(1, (pairs - 1).bit_length())))
        return Powers(magnitude, _fixed(fastest / 2**shift), shift, tuple(map(_fixed, ratios)))


def _fixed(fraction: Decimal) -> int:
    return min(int(fraction * 2**64), 2**64 - 1)
