"""What a port with given faults would return."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import reference
from ..._spec.rope_scaling import unscaled
from ..._spec.settings import GEMMA_NORM, Array, Norm, Rope, rotated_channels
from .probe import Probe, rounded


class Choices(NamedTuple):
    """Every choice that a port makes for the queries, or for the keys."""

    axis: str | None  # of the mean: head, projection, heads or tokens; None for no norm
    kind: str  # as `Norm` has it
    eps: float
    weight: str | None  # whose weight it takes
    offset: float
    after_rope: bool
    direction: int  # 1 forwards, -1 backwards, 0 not at all
    interleaved: bool
    rotary_dim: int
    base: float
    frequencies: tuple[float, ...] | None  # in place of the base
    factor: float
    magnitude: float
    axes: tuple[int, ...] | None
    scale: float
    times_scaled: int
    ranks: int = 1  # each takes a projection's mean over its own heads
    eps_outside: bool = False  # x / (rms + eps)
    overflow: str | None = None  # in float16: of the "squares", or of their "sum" too
    other_table: bool = False  # the angles are laid out for the other pairing
    measured: bool = False  # the frequencies were read off the port's outputs
    position_source: str = "own"  # "own" row, the "first" row, or the token's "index"
    position_shift: int = 0
    position_limit: tuple[str, int] | None = None  # a key of `LIMITS`, and where it begins
    rounding: tuple[str, tuple[str, ...]] = ("float64", ())  # a dtype, and what is rounded to it
    scaled_first: bool = False  # before the norm


# What a port may make of positions from `end` on.
LIMITS: dict[str, Callable[[Array, int], Array]] = {
    "wrap to 0": lambda p, end: np.where(p < end, p, p % end),
    "become negative": lambda p, end: (p + end) % (2 * end) - end,
    "stop rising": lambda p, end: np.minimum(p, end - 1),
}
FLOAT16_MAX = 65_504


def right_choices(probe: Probe, side: str) -> Choices:
    config = probe.config
    norm, rope = config.norm or GEMMA_NORM, config.rope or Rope()
    backwards = rope.frequencies and max(rope.frequencies) < 0
    return Choices(
        axis=norm.extent if config.norm else None,
        kind=norm.kind,
        eps=norm.eps,
        weight=f"{side}_weight" if "q_weight" in probe.arrays else None,
        offset=norm.weight_offset,
        after_rope=norm.after_rope,
        direction=0 if not config.rope else -1 if backwards else 1,
        interleaved=rope.interleaved,
        rotary_dim=rotated_channels(config.rope, config.head_dim),
        base=rope.base,
        frequencies=rope.frequencies and tuple(-x if backwards else x for x in rope.frequencies),
        factor=rope.factor,
        magnitude=rope.magnitude,
        axes=rope.axes if probe.arrays["positions"].ndim == 3 else None,
        scale=config.query_scale,
        times_scaled=int(side == "q" and probe.scaled),
    )


def frequencies_of(choices: Choices) -> Array:
    return np.array(choices.frequencies or unscaled(choices.base, choices.rotary_dim))


def pairs(rotary_dim: int, interleaved: bool) -> tuple[Array, Array]:
    """The first and the second channel of each pair."""
    i = np.arange(rotary_dim // 2)
    return (2 * i, 2 * i + 1) if interleaved else (i, i + len(i))


class Rotation(NamedTuple):
    """`x * cos + x[..., partner] * sin`. The tables are `[B, T, 1, head_dim]`."""

    angles: Array
    cos: Array
    sin: Array
    partner: Array

    def __call__(self, x: Array, tokens: Any = ...) -> Array:
        return x * self.cos[tokens] + x[..., self.partner] * self.sin[tokens]


class Simulator:
    """A search tries over a thousand sets of choices, which share few norms and rotations."""

    def __init__(self, probe: Probe) -> None:
        self.arrays = {name: x.astype(np.float64) for name, x in probe.arrays.items()}
        positions = self.arrays["positions"]
        self.positions = positions.reshape(-1, *positions.shape[-2:])  # [axes, B, T]
        self._rotations: dict[tuple[object, ...], Rotation] = {}
        self._normalised: dict[tuple[object, ...], Array] = {}

    def output(self, side: str, choices: Choices, tokens: Any = ...) -> Array:
        """`tokens` indexes the two leading axes."""
        rotate, early_scale = self.rotation(choices), choices.scale if choices.scaled_first else 1
        if choices.after_rope:
            y = _normalise(rotate(self.arrays[side] * early_scale), choices)
            y = y[tokens] * self.multiplier(choices)
        else:
            mean = choices.axis, choices.ranks, choices.kind, choices.overflow
            key = side, early_scale, mean, choices.eps, choices.eps_outside
            if key not in self._normalised:
                self._normalised[key] = _normalise(self.arrays[side] * early_scale, choices)
            y = rotate(self._normalised[key][tokens] * self.multiplier(choices), tokens)
        return y * np.float64(choices.scale) ** choices.times_scaled

    def multiplier(self, choices: Choices) -> Array:
        if choices.weight is None:
            return 1.0
        return choices.offset + self.arrays[choices.weight].reshape(-1, self.arrays["q"].shape[-1])

    def rotation(self, choices: Choices) -> Rotation:
        layout = choices.direction, choices.rotary_dim, choices.interleaved, choices.other_table
        positions = choices.position_source, choices.position_shift, choices.position_limit
        frequencies = choices.base, choices.frequencies, choices.factor, choices.axes
        key = layout, positions, frequencies, choices.magnitude, choices.rounding
        if key not in self._rotations:
            self._rotations[key] = self._rotation(choices)
        return self._rotations[key]

    def _rotation(self, choices: Choices) -> Rotation:
        partner = np.arange(self.arrays["q"].shape[-1])
        angles = np.zeros((*self.positions.shape[1:], 1, len(partner)))
        length, sign = np.ones(len(partner)), np.zeros(len(partner))
        if choices.direction:
            of_pairs = self._angles(choices)[:, :, None]
            for channels in pairs(choices.rotary_dim, choices.interleaved != choices.other_table):
                angles[..., channels], length[channels] = of_pairs, choices.magnitude
            first, second = pairs(choices.rotary_dim, choices.interleaved)
            partner[first], partner[second], sign[first], sign[second] = second, first, -1, 1
        return Rotation(angles, length * np.cos(angles), length * sign * np.sin(angles), partner)

    def _angles(self, choices: Choices) -> Array:
        def stored(what: str, x: Array) -> Array:
            return rounded(x, choices.rounding[0]) if what in choices.rounding[1] else x

        half = choices.rotary_dim // 2
        own = np.moveaxis(self.positions[np.resize(choices.axes or 0, half)], 0, -1)
        sources = {"own": own, "first": own[:1], "index": np.arange(own.shape[1])[:, None]}
        shifted = sources[choices.position_source] + choices.position_shift
        if choices.position_limit:
            shifted = LIMITS[choices.position_limit[0]](shifted, choices.position_limit[1])
        positions = stored("positions", np.broadcast_to(shifted, own.shape))
        angles = positions * stored("frequencies", frequencies_of(choices) / choices.factor)
        return choices.direction * stored("angles", angles)


def _normalise(x: Array, choices: Choices) -> Array:
    if choices.axis is None:
        return x
    if (ranks := math.gcd(choices.ranks, x.shape[-2])) > 1:  # with more, they share key heads
        parts = [_normalise(part, choices._replace(ranks=1)) for part in np.split(x, ranks, -2)]
        return np.concatenate(parts, -2)
    norm = Norm(
        kind="layer" if choices.kind == "layer" else "rms",
        eps=0.0 if choices.eps_outside else choices.eps,
        extent="projection" if choices.axis == "projection" else "head",
    )
    axis = {"heads": -2, "tokens": -3}.get(choices.axis, -1)
    y = reference.qk_norm(x.swapaxes(axis, -1), None, norm=norm)[0].swapaxes(axis, -1)
    if choices.overflow:
        reduce: Any = np.sum if choices.overflow == "sum" else np.max
        largest = reduce(x * x, (-2, -1) if choices.axis == "projection" else axis, keepdims=True)
        y = y * (largest <= FLOAT16_MAX)
    # x / (rms + eps) = y / (1 + eps / rms), with y = x / rms
    return y / (1 + choices.eps * y / x) if choices.eps_outside else y
