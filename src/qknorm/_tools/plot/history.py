"""A log of any length, cut down to what a picture can show. Every extreme is kept."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._monitor import log

_MOST_POINTS = 512
_MOST_LAYERS = 1024


@dataclass
class Layer:
    """What is known exactly of one layer."""

    peak: tuple[float, int] | None = None  # the largest finite logit, and its first step
    least_entropy: float = math.inf
    first_past: int | None = None  # the first step past the threshold
    first_not_finite: int | None = None


class Curves(NamedTuple):
    """`[layers, points]`, of the most extreme head. NaN is no figure, and infinity a broken one."""

    steps: NDArray[np.int64]
    max_logit: NDArray[np.float64]
    entropy: NDArray[np.float64]

    @property
    def known(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.max_logit)


class History:
    """Steps share a point once there are too many. A step that was logged twice has one."""

    def __init__(self, path: Path, threshold: float) -> None:
        self.layers: dict[str, Layer] = {}
        self.records = 0
        self._threshold, self._steps_per_point = threshold, 1
        # By point: its first step, and for each layer the logit and the negated entropy.
        self._points: dict[int, tuple[int, NDArray[np.float64]]] = {}
        self.last_step = -(2**63)
        for step, layers in log.read(path):
            self._add(step, layers)
            if len(self.layers) > _MOST_LAYERS:
                raise ValueError(f"{path} has more layers than the limit of {_MOST_LAYERS:,}")
        if not self.records:
            raise ValueError(f"{path} holds no record of qknorm.monitor yet")

    def curves(self) -> Curves:
        points = sorted(self._points.values(), key=lambda point: point[0])
        values = np.stack([_widened(row, len(self.layers)) for _, row in points], -1)
        return Curves(np.array([step for step, _ in points]), values[:, 0], -values[:, 1])

    def _add(self, step: int, layers: log.Layers) -> None:
        self.records += 1
        self.last_step = max(self.last_step, step)
        found = {name: self._extremes(name, step, figures) for name, figures in layers.items()}
        self._merge(step, np.array([found.get(name, (np.nan, np.nan)) for name in self.layers]))
        while len(self._points) > _MOST_POINTS:
            self._steps_per_point *= 2
            points, self._points = self._points, {}
            for point in points.values():
                self._merge(*point)

    def _extremes(
        self, name: str, step: int, figures: dict[str, list[float | None]]
    ) -> tuple[float, float]:
        layer = self.layers.get(name) or self.layers.setdefault(name, Layer())
        logits, entropies = _finite(figures["max_logit"]), _finite(figures["entropy"])
        logit, entropy = max(logits, default=-math.inf), min(entropies, default=math.nan)
        if logits and (layer.peak is None or (logit, -step) > (layer.peak[0], -layer.peak[1])):
            layer.peak = logit, step
        if entropy < layer.least_entropy:
            layer.least_entropy = entropy
        if logit > self._threshold:
            layer.first_past = _earlier(layer.first_past, step)
        if len(logits) < len(figures["max_logit"]):
            layer.first_not_finite, logit = _earlier(layer.first_not_finite, step), math.inf
        return logit, -entropy

    def _merge(self, step: int, row: NDArray[np.float64]) -> None:
        key = step // self._steps_per_point
        if (known := self._points.get(key)) is not None:
            layers = max(len(row), len(known[1]))
            step = min(step, known[0])
            row = np.fmax(_widened(row, layers), _widened(known[1], layers))
        self._points[key] = step, row


def _finite(values: list[float | None]) -> list[float]:
    return [x for x in values if x is not None and -1e300 < x < 1e300]


def _earlier(known: int | None, step: int) -> int:
    return step if known is None else min(known, step)


def _widened(row: NDArray[np.float64], layers: int) -> NDArray[np.float64]:
    """With places for the layers that the log named only later."""
    missing = layers - len(row)
    return np.pad(row, ((0, missing), (0, 0)), constant_values=np.nan) if missing else row
