"""Reading a port's eps and RoPE off its keys, whatever else it gets wrong.

The readings are only candidates. One is reported if it then explains every output.
"""

import numpy as np

from ..._spec.settings import Array
from .probe import REPEATED_TOKENS, RISING_POSITIONS
from .simulator import Choices, Simulator, pairs


def eps_candidates(simulator: Simulator, right: Choices, k: Array) -> list[float]:
    heads = slice(None) if right.axis == "projection" else slice(1)
    falling = slice(len(RISING_POSITIONS), REPEATED_TOKENS)
    x, y = simulator.arrays["k"][0, falling, heads], k[0, falling, heads]
    # Against the largest token, the output's mean square shrinks by 1 + eps / mean(x²).
    energy = np.mean(y**2, (1, 2))
    excess = energy[0] / energy - 1
    token = int(np.argmax(excess > 1)) or -1
    square = np.var(x[token]) if right.kind == "layer" else np.mean(x[token] ** 2)
    eps = excess[token] * square
    decade = 10 ** np.round(np.log10(eps))
    return [0.0, *_round_values_near(decade, right.eps), *_round_values_near(eps, right.eps)]


def rope_candidates(
    simulator: Simulator, right: Choices, k: Array
) -> tuple[list[float], list[float]]:
    """Bases and factors."""
    frequency = np.abs(measured_frequencies(simulator, right, k)[0])
    depth = np.arange(len(frequency)) / len(frequency)
    # log(expected / found) = log(factor's ratio) + depth * log(base's ratio). Every frequency has
    # the same absolute error, so each equation is weighted by its frequency.
    gap = np.log(right.base**-depth / right.factor / frequency)
    use = np.isfinite(gap)
    terms = np.stack([frequency, frequency * depth], -1)[use]
    ratios = np.exp(np.linalg.lstsq(terms, (frequency * gap)[use])[0])
    # A factor so large that nothing rotates far is the reading of a port that does not rotate.
    factors = _round_values_near(right.factor * ratios[0], right.factor)
    factors = [factor for factor in factors if factor < RISING_POSITIONS[-1]]
    # Multiplying by the factor can rotate a pair by more than π a position, which cannot be read.
    # Beside frequencies of the layer's own, every base is a wrong one.
    bases = _round_values_near(right.base * ratios[1], 0 if right.frequencies else right.base)
    return bases, [*factors, 1 / right.factor]


def measured_frequencies(simulator: Simulator, right: Choices, k: Array) -> tuple[Array, bool]:
    """Of each pair, in radians a position, and whether the pairs are neighbours."""
    rising = k[0, : len(RISING_POSITIONS)]
    # Under the port's own pairing and order, a pair keeps its length from position to position.
    views = [
        (y[:, 0, first] + 1j * y[:, 0, second], interleaved)
        for y in (rising, rising / simulator.multiplier(right))
        for interleaved in (False, True)
        for first, second in [pairs(right.rotary_dim, interleaved)]
    ]
    z, interleaved = min(views, key=lambda view: np.abs(np.abs(view[0] / view[0][0]) - 1).mean())
    frequency = np.zeros(z.shape[1])
    for position, rotated in zip(simulator.positions[0, 0, 1:], z[1:] / z[0], strict=False):
        frequency += np.angle(rotated * np.exp(-1j * frequency * position)) / position
    return frequency, interleaved


def _round_values_near(reading: float, right: float) -> list[float]:
    """The values that the reading may stand for, the roundest first."""
    if not 0 < reading < np.inf or abs(reading - right) < 1e-4 * right:
        return []
    values = dict.fromkeys(float(f"{reading:.{digits}g}") for digits in (1, 2, 3, 8))
    return [value for value in values if value != right]
