"""RoPE's frequencies as a few integers, from which a kernel multiplies out the rest.

A table on the device would need a copy from the host, which a CUDA graph cannot capture, and memory
that outlives every graph, stream and pool.
"""

from decimal import Context, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

_TURN = Decimal("6.283185307179586476925286766559005768394")


class Frequencies(NamedTuple):
    """The `i`-th fastest pair turns by `2**shift * fastest * Π ratios[b]` for the bits `b` of `i`.

    `fastest`, in turns per position, and the ratios are fractions of 2**64.
    """

    fastest: int
    shift: int
    ratios: tuple[int, ...]


@lru_cache(maxsize=256)
def frequencies_of(base: float, factor: float, pairs: int) -> Frequencies:
    with localcontext(Context(prec=40)):
        ratio = Decimal(base) ** (Decimal(-1) / pairs)
        fastest = max(Decimal(1), ratio ** (pairs - 1)) / Decimal(factor) / _TURN
        ratio = min(ratio, 1 / ratio)
        shift = min(int(fastest).bit_length(), 63)
        ratios = (ratio**2**bit for bit in range(max(1, (pairs - 1).bit_length())))
        return Frequencies(_fixed(fastest / 2**shift), shift, tuple(map(_fixed, ratios)))


def _fixed(fraction: Decimal) -> int:
    return min(int(fraction * 2**64), 2**64 - 1)
