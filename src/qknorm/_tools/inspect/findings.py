"""Findings, and what looks wrong in one checkpoint."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from .checkpoint import Checkpoint

LayerFinding: TypeAlias = tuple[str, str, int | None]  # as in `Finding`, for one layer or none


@dataclass(frozen=True)
class Finding:
    """`kind` names it for programs, and stays the same between releases."""

    kind: str
    message: str
    layers: tuple[int, ...]

    def __str__(self) -> str:
        held = set(self.layers)
        starts, ends = ([i for i in self.layers if i + step not in held] for step in (-1, 1))
        runs = (f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
        where = f"layer{'s' * (len(held) > 1)} {', '.join(runs)}: " if held else ""
        return where + self.message


def by_message(remarks: Iterable[LayerFinding]) -> tuple[Finding, ...]:
    """One finding for each thing that is said, of however many layers."""
    layers: dict[tuple[str, str], set[int]] = {}
    for kind, message, layer in remarks:
        layers.setdefault((kind, message), set()).update(() if layer is None else [layer])
    return tuple(Finding(*said, tuple(sorted(where))) for said, where in layers.items())


def warnings(checkpoint: Checkpoint) -> Iterator[LayerFinding]:
    offset = checkpoint.offset
    for layer in checkpoint.layers:
        valid = []
        for side in "qk" if checkpoint.has_keys(layer) else "q":
            weight, name = checkpoint.weights.get((layer, side)), f"the {side} weight"
            if weight is None:
                yield "missing", f"{name} is missing", layer
            elif weight.rounding is None:
                continue
            elif not np.isfinite(weight.stored).all():
                yield "non_finite", f"{name} holds NaN or infinity", layer
            elif offset is not None and not np.any(checkpoint.multiplier(layer, side)):
                yield "zero", f"the {side} multiplier is all zero, and so is every logit", layer
            elif not weight.stored.any():
                yield "zero", f"{name} is all zero: it was never trained, or was lost", layer
            else:
                valid.append(weight.stored)
        if len(valid) == 2 and np.array_equal(*valid):
            message = "the q and k weights are equal: they are tied, or were never trained"
            yield "tied", message, layer
