"""What a step has shown so far. Calls, micro-batches and ranks all merge in the same way."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .records import Heads

# A layer's name; its number of heads, which may differ from call to call; and which of its heads
# these are, under tensor parallelism.
_Place = tuple[str, int, int]


class Tally:
    """It holds the totals that `measure` gives."""

    def __init__(self, *notes: str) -> None:
        self.left_out: dict[str, str] = {}  # modules' names, and why
        self.notes = set(notes)  # what else the user must be told
        self._on_devices: list[tuple[_Place, Tensor]] = []
        self._totals: dict[_Place, NDArray[np.float64]] = {}

    def add(self, name: str, shard: int, totals: Tensor) -> None:
        self._on_devices.append(((name, totals.shape[1], shard), totals))

    def merge(self, other: "Tally") -> Self:
        self._on_devices += other._on_devices
        self._pool(other._totals.items())
        self.left_out |= other.left_out
        self.notes |= other.notes
        return self

    def fetch(self) -> Self:
        """The step's one wait."""
        calls, self._on_devices = self._on_devices, []
        if parts := [totals.to(calls[0][1].device) for _, totals in calls]:
            fetched = torch.cat(parts, 1).cpu().double().split([x.shape[1] for x in parts], 1)
            self._pool((place, x.numpy()) for (place, _), x in zip(calls, fetched, strict=True))
        return self

    def _pool(self, parts: Iterable[tuple[_Place, NDArray[np.float64]]]) -> None:
        for place, totals in parts:
            if (known := self._totals.get(place)) is not None:
                totals = np.vstack([np.maximum(known[0], totals[0]), known[1:] + totals[1:]])
            self._totals[place] = totals

    @np.errstate(invalid="ignore")  # a mask may hide everything from one head
    def layers(self) -> dict[str, Heads]:
        """A layer that was left out of one pass or rank has no figures: they would be a part's."""
        shards: dict[tuple[str, int], dict[int, NDArray[np.float64]]] = {}
        for (name, heads, shard), totals in self._totals.items():
            if name not in self.left_out and totals[3].any():
                shards.setdefault((name, heads), {})[shard] = totals
        calls, layers = Counter(name for name, _ in shards), {}
        for (name, _), parts in shards.items():
            top, entropy, q2, queries, k2, keys = np.hstack([parts[i] for i in sorted(parts)])
            whole = Heads(top, entropy / queries, np.sqrt(q2 / queries), np.sqrt(k2 / keys))
            layers[name if calls[name] == 1 else f"{name} ({len(top)} heads)"] = whole
        return layers
