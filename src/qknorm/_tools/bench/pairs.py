"""Timing many cases of the op, each beside its yardstick and without peers."""

import statistics
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..timing import take_turns
from .grid import Contender
from .targets import Row

_TURN_SECONDS, _NEEDS_NO_WARM_UP = 0.003, 0.02


class Entry(NamedTuple):
    contender: Contender
    bytes: int


class Pairing(NamedTuple):
    """The first entry is the yardstick. `fields` start the row."""

    fields: Row
    entries: Mapping[str, Entry]


def time_pairings(pairings: Sequence[Pairing], rounds: int) -> Iterator[Row]:
    """A row's `ratios` are times per byte over the yardstick's: the median of the rounds' ratios.

    Its entries run back to back, so that they meet the same noise, and its rounds lie far apart.
    """
    contenders = {
        (i, name): entry.contender
        for i, pairing in enumerate(pairings)
        for name, entry in pairing.entries.items()
    }
    turns = take_turns(
        {key: contender.run for key, contender in contenders.items()},
        rounds,
        lambda key: contenders[key].setting(),
        _short_turn,
        one_pool=True,
    )
    for i, (fields, entries) in enumerate(pairings):
        first, *others = per_byte = {
            name: [time / entry.bytes for time in turns[i, name]] for name, entry in entries.items()
        }
        yield fields | {
            "bytes": {name: entry.bytes for name, entry in entries.items()},
            "seconds": {name: statistics.median(turns[i, name]) for name in entries},
            "ratios": {
                name: statistics.median(
                    a / b for a, b in zip(per_byte[name], per_byte[first], strict=True)
                )
                for name in others
            },
        }


def _short_turn(function: Callable[[], object]) -> float:
    if (warm_up := timeit.timeit(function, number=1)) > _NEEDS_NO_WARM_UP:
        return warm_up
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        times += timeit.repeat(function, number=1, repeat=max(1, len(times)))
    return statistics.median(times)
