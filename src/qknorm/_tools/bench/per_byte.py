"""Each form's time per byte over that of Gemma's at `d = 128`, in and past the cache."""

from collections.abc import Iterator
from itertools import product

import torch

from . import ours
from .forms import OTHERS, YARDSTICK
from .grid import OURS, PAST_CACHE_BYTES, Mode, case_of
from .inputs import Inputs, Memory
from .pairs import Entry, Pairing, time_pairings
from .targets import Row, Target

_SIZES = {"in the cache": 3_000_000, "past the cache": PAST_CACHE_BYTES}
_MODELS = ("gemma3-4b", *OTHERS)
_MODES: tuple[Mode, ...] = ("out", "train")


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    for (place, size), dtype in product(_SIZES.items(), ("float32", "bfloat16")):
        cases = [case_of(model, size, dtype, _MODES) for model in (YARDSTICK, *_MODELS)]
        memory = Memory(cases)
        gemma, *others = (Inputs(case, memory=memory) for case in cases)
        for mode in _MODES:
            yardstick = _entry(gemma, mode)
            pairings = [
                Pairing(
                    inputs.case.fields(mode) | {"place": place},
                    {YARDSTICK: yardstick, OURS: _entry(inputs, mode)},
                )
                for inputs in others
            ]
            yield from time_pairings(pairings, rounds)


def _entry(inputs: Inputs, mode: Mode) -> Entry:
    inputs.check_last_tokens(contender := ours.passes(inputs)[mode])
    return Entry(contender, inputs.bytes)


def targets(rows: list[Row]) -> Iterator[Target]:
    for (label, even, bound), place in product(
        [("a multiple of 32", True, 1.3), ("another multiple of 8", False, 1.8)], _SIZES
    ):
        chosen = [r for r in rows if r["place"] == place and (r["head_dim"] % 32 == 0) == even]
        measure = f"time per byte over Gemma's form, {place}, d {label}"
        yield Target(measure, [row["ratios"][OURS] for row in chosen], max, "<=", bound)
