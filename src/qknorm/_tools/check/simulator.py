"""What a port with given faults would return. The maths is the reference's, rearranged."""

from typing import NamedTuple

import numpy as np

from ... import reference
from ..._spec.settings import GEMMA_NORM, Array, Norm, Rope, RopeTable, rotated_channels
from .probe import Probe, rounded


class Choices(NamedTuple):
    """Every choice that a port makes for the queries, or for the keys."""

    axis: str | None  # of the mean: head, projection, heads or tokens; None for no norm
    kind: str
    eps: float
    eps_outside: bool  # x / (rms + eps)
    weight: str | None  # whose weight it takes
    offset: float
    after_rope: bool
    direction: int  # 1 forwards, -1 backwards, 0 not at all
    interleaved: bool
    base: float
    factor: float
    position_source: str  # "own" row, the "first" row, or the token's "index"
    position_shift: int
    rounding: tuple[str, tuple[str, ...]]  # a dtype, and what is rounded to it
    scale: float
    times_scaled: int


def right_choices(probe: Probe, side: str) -> Choices:
    config = probe.config
    norm, rope = config.norm or GEMMA_NORM, config.rope or Rope()
    return Choices(
        axis=norm.extent if config.norm else None,
        kind=norm.kind,
        eps=norm.eps,
        eps_outside=False,
        weight=f"{side}_weight" if config.norm else None,
        offset=norm.weight_offset,
        after_rope=norm.after_rope,
        direction=1 if config.rope else 0,
        interleaved=rope.interleaved,
        base=rope.base,
        factor=rope.factor,
        position_source="own",
        position_shift=0,
        rounding=("float64", ()),
        scale=config.query_scale,
        times_scaled=int(side == "q" and probe.scaled),
    )


class Simulator:
    def __init__(self, probe: Probe) -> None:
        self.arrays = {name: x.astype(np.float64) for name, x in probe.arrays.items()}
        self.rotary_dim = rotated_channels(probe.config.rope, probe.config.head_dim)
        self._rotations: dict[tuple[object, ...], tuple[Array, Array, Array]] = {}

    def output(self, side: str, choices: Choices) -> Array:
        x = self.arrays[side]
        if choices.after_rope:
            y = self.multiplier(choices) * _normalise(self._rotate(x, choices), choices)
        else:
            y = self._rotate(self.multiplier(choices) * _normalise(x, choices), choices)
        return y * np.float64(choices.scale) ** choices.times_scaled

    def multiplier(self, choices: Choices) -> Array:
        if choices.weight is None:
            return 1.0
        return choices.offset + self.arrays[choices.weight].reshape(-1, self.arrays["q"].shape[-1])

    def rotation(self, choices: Choices) -> tuple[Array, Array, Array]:
        """The angles, their cosines and their sines, each `[B, T, rotary_dim / 2]`."""
        positions = choices.position_source, choices.position_shift
        key = choices.direction, choices.base, choices.factor, positions, choices.rounding
        if key not in self._rotations:
            angles = self._angles(choices)
            self._rotations[key] = angles, np.cos(angles), np.sin(angles)
        return self._rotations[key]

    def pairs(self, interleaved: bool) -> tuple[Array, Array]:
        """The first and the second channel of each pair."""
        i = np.arange(self.rotary_dim // 2)
        return (2 * i, 2 * i + 1) if interleaved else (i, i + len(i))

    def _rotate(self, x: Array, choices: Choices) -> Array:
        if not choices.direction:
            return x
        _, cos, sin = self.rotation(choices)
        table = RopeTable(
            cos=cos, sin=sin, rotary_dim=self.rotary_dim, interleaved=choices.interleaved
        )
        return reference.qk_norm(x, None, rope=table, norm=None)[0]

    def _angles(self, choices: Choices) -> Array:
        def stored(what: str, x: Array) -> Array:
            return rounded(x, choices.rounding[0]) if what in choices.rounding[1] else x

        own, half = self.arrays["positions"], self.rotary_dim // 2
        sources = {"own": own, "first": own[:1], "index": np.arange(own.shape[1])}
        shifted = sources[choices.position_source] + choices.position_shift
        positions = stored("positions", np.broadcast_to(shifted, own.shape))
        exact = choices.base ** -(np.arange(half) / max(half, 1)) / choices.factor
        angles = positions[..., None] * stored("frequencies", exact)
        return choices.direction * stored("angles", angles)


def _normalise(x: Array, choices: Choices) -> Array:
    if choices.axis is None:
        return x
    norm = Norm(
        kind="layer" if choices.kind == "layer" else "rms",
        eps=0.0 if choices.eps_outside else choices.eps,
        extent="projection" if choices.axis == "projection" else "head",
    )
    axis = {"heads": -2, "tokens": -3}.get(choices.axis, -1)
    y = reference.qk_norm(x.swapaxes(axis, -1), None, norm=norm)[0].swapaxes(axis, -1)
    # x / (rms + eps) = y / (1 + eps / rms), with y = x / rms
    return y / (1 + choices.eps * y / x) if choices.eps_outside else y
