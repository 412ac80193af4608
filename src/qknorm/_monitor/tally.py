"""What a step has shown so far. Calls, micro-batches and ranks all merge in the same way."""

from collections import Counter
from typing import NamedTuple, Self

import numpy as np

from .measure import Totals
from .records import Heads


class _Place(NamedTuple):
    name: str
    heads: int  # one module may make calls with different numbers of heads
    shard: int  # which of the layer's heads these are, under tensor parallelism


class Tally:
    def __init__(self) -> None:
        self.left_out: dict[str, str] = {}  # modules' names, and why
        self.notes: set[str] = set()  # what else the user must know to trust the figures
        self._totals: dict[_Place, Totals] = {}

    def add(self, name: str, shard: int, totals: Totals) -> None:
        place = _Place(name, len(totals.max_logit), shard)
        known = self._totals.get(place)
        self._totals[place] = totals if known is None else known.pooled(totals)

    def merge(self, other: "Tally") -> Self:
        for place, totals in other._totals.items():
            self.add(place.name, place.shard, totals)
        self.left_out |= other.left_out
        self.notes |= other.notes
        return self

    def layers(self) -> dict[str, Heads]:
        shards: dict[tuple[str, int], dict[int, Heads]] = {}
        for (name, heads, shard), totals in self._totals.items():
            shards.setdefault((name, heads), {})[shard] = totals.heads()
        kinds, layers = Counter(name for name, _ in shards), {}
        for (name, _), parts in shards.items():
            whole = Heads(*np.concatenate([parts[shard] for shard in sorted(parts)], axis=1))
            layers[name if kinds[name] == 1 else f"{name} ({len(whole.entropy)} heads)"] = whole
        return layers
