"""Every head size, and Gemma's forms, beside a copy of inputs that are past the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from ..._kernels.cpu import kernel
from . import ours
from .forms import GEMMAS, SWEEP
from .grid import LIMIT, PAST_CACHE_BYTES, Mode, case_of
from .inputs import Inputs, Memory
from .pairs import Entry, Pairing, time_pairings
from .targets import Row, Target


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    selected = [kernel.selected_isa()]
    on_x86 = [name for name in kernel.supported_isas() if name in ("avx2", "avx512")]
    for dtype in ("float32", "bfloat16"):
        yield from _beside_a_copy(list(SWEEP), dtype, "out", on_x86 or selected, rounds)
    modes: tuple[Mode, ...] = ("out", "train")
    for dtype, mode in product(("float32", "bfloat16", "float16"), modes):
        yield from _beside_a_copy(GEMMAS, dtype, mode, selected, rounds)


def _beside_a_copy(
    models: Sequence[str], dtype: str, mode: Mode, instruction_sets: list[str], rounds: int
) -> Iterator[Row]:
    cases = [case_of(model, PAST_CACHE_BYTES, dtype, (mode,)) for model in models]
    memory, pairings = Memory(cases), []
    for case in cases:
        inputs = Inputs(case, memory=memory)
        contenders = {LIMIT: next(c for c in ours.limit(inputs) if c.mode == mode)}
        for name in instruction_sets:
            setting = partial(ours.on_instruction_set, name)
            contenders[name] = replace(ours.passes(inputs)[mode], setting=setting)
            inputs.check_last_tokens(contenders[name])
        entries = {name: Entry(contender, inputs.bytes) for name, contender in contenders.items()}
        pairings.append(Pairing(case.fields(mode), entries))
    return time_pairings(pairings, rounds)


def targets(rows: list[Row]) -> Iterator[Target]:
    sweep = [row for row in rows if row["model"] in SWEEP]
    for name in dict.fromkeys(name for row in sweep for name in row["ratios"]):
        for label, wide, bound in (("float32", True, 2), ("16 bits", False, 3.5)):
            ratios = [r["ratios"][name] for r in sweep if (r["dtype"] == "float32") == wide]
            yield Target(f"every d, time over a copy, {name}, {label}", ratios, max, "<=", bound)
    for mode, label in (("out", "out="), ("train", "forward plus backward")):
        chosen = [row for row in rows if row["model"] in GEMMAS and row["mode"] == mode]
        ratios = [ratio for row in chosen for ratio in row["ratios"].values()]
        yield Target(f"Gemma's forms, time over a copy, {label}", ratios, max, "<=", 1.1)
