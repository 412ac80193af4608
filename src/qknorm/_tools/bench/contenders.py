"""Timing a case: its contenders are gathered and checked, and then take turns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..._frontends.torch import fallback
from ..timing import Clock, Setting, interleaved
from . import ours, torch_peers
from .grid import COMPILED, EAGER, EMPTY, LIMIT, OURS, Contender, Unavailable
from .inputs import Inputs

Sources = Mapping[str, Callable[[Inputs], Iterable[Contender]]]

ON_ANY_DEVICE: Sources = {
    OURS: ours.qknorm,
    LIMIT: ours.limit,
    EAGER: torch_peers.transformers_eager,
    COMPILED: torch_peers.transformers_compiled,
    torch_peers.PLAIN: torch_peers.plain_compiled,
    torch_peers.FUNCTIONAL: torch_peers.functional,
}


def time_case(
    sources: Sources,
    inputs: Inputs,
    rounds: int,
    skipped: dict[str, str],
    *,
    excused: type[Exception],
    setting: Setting[Contender],
    clocks: Mapping[str, Clock | None],
) -> list[dict[str, Any]]:
    """A row for each mode, with each clock's seconds. Raises if plain code would run as ours."""
    case = inputs.case
    rows: dict[str, dict[str, Any]] = {}
    fields = {n: getattr(case, n) for n in ("framework", "op", "model", "batch", "tokens", "dtype")}
    fields |= {"bytes": inputs.bytes, "largest_bytes": inputs.xs[0].nbytes}
    with fallback.forbidden():
        functions = {c: c.run for c in _checked(sources, inputs, skipped, excused)}
        for key, clock in clocks.items():
            for c, time in interleaved(functions, rounds, setting, clock).items():
                best = rows.setdefault(c.mode, fields | {"mode": c.mode}).setdefault(key, {})
                best[c.name] = min(time / c.calls, best.get(c.name, time))
    return list(rows.values())


def _checked(
    sources: Sources, inputs: Inputs, skipped: dict[str, str], excused: type[Exception]
) -> list[Contender]:
    """A peer that is unavailable, or that fails with an `excused` error, goes into `skipped`."""
    torch.compiler.reset()  # so that no call walks past the guards of earlier cases
    contenders = []
    for name, source in sources.items():
        try:
            found = [c for c in source(inputs) if c.mode in inputs.case.modes]
            for contender in found:
                if contender.name not in (LIMIT, EMPTY):
                    inputs.check(contender)
            contenders += found
        except Unavailable as reason:
            skipped[name] = str(reason)
        except excused as error:
            if name in (OURS, LIMIT):
                raise
            skipped[f"{name} on {inputs.case}"] = repr(error)[:200]
    return contenders
