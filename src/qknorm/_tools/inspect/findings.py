"""What looks wrong in one checkpoint, and what differs between two."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ..._spec.settings import Array
from .checkpoint import Checkpoint

LayerFinding: TypeAlias = tuple[str, str, int]  # a kind, a message and a layer

_EPSILONS = {"BF16": 2.0**-7, "F16": 2.0**-10}


@dataclass(frozen=True)
class Finding:
    """`kind` is for programs, and stays the same between releases."""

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
        layers.setdefault((kind, message), set()).add(layer)
    return tuple(Finding(*said, tuple(sorted(where))) for said, where in layers.items())


def warnings(checkpoint: Checkpoint) -> Iterator[LayerFinding]:
    offset = checkpoint.architecture.offset
    for layer in checkpoint.layers:
        valid = []
        for side in "qk" if checkpoint.architecture.key_layer(layer) == layer else "q":
            weight, name = checkpoint.weights.get((layer, side)), f"the {side} weight"
            if weight is None:
                yield "missing", f"{name} is missing", layer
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


def differences(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    if None in (first.architecture.offset, second.architecture.offset):
        first, second = _as_stored(first), _as_stored(second)
        what, cause = "stored weights", "which is right only if one format includes the offset"
        more = less = cause
    else:
        what = "multipliers"
        more = "so 1 was added twice in it, or not at all in the first"
        less = "so 1 was not added in it, or added twice in the first"

    for layer, side in sorted(first.weights.keys() | second.weights.keys()):
        a, b = first.multiplier(layer, side), second.multiplier(layer, side)
        if a is None or b is None:
            lacking = "first" if a is None else "second"
            yield "missing", f"the {lacking} checkpoint lacks the {side} weight", layer
            continue
        dtypes = (c.weights[layer, side].dtype for c in (first, second))
        epsilon = max(_EPSILONS.get(dtype, 2.0**-22) for dtype in dtypes)
        other = "k" if side == "q" else "q"
        opposite = first.multiplier(layer, other)
        if _close(a, b, epsilon):
            continue
        if a.shape != b.shape:
            yield "shape", f"the {side} weights have {len(a)} and {len(b)} channels", layer
        elif _close(a + 1, b, epsilon):
            yield "plus_one", f"the second checkpoint's {what} are larger by 1, {more}", layer
        elif _close(a, b + 1, epsilon):
            yield "minus_one", f"the second checkpoint's {what} are smaller by 1, {less}", layer
        elif opposite is not None and _close(opposite, b, epsilon):
            message = f"the second checkpoint's {side} weight is the first's {other} weight"
            yield "swapped", message, layer
        else:
            yield "values", f"the {side} {what} differ by up to {np.abs(a - b).max():.3g}", layer


def _as_stored(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint._replace(architecture=replace(checkpoint.architecture, offset=None))


def _close(a: Array, b: Array, epsilon: float) -> bool:
    """Within a rounding of the weight, which is at most 1 from the multiplier."""
    return a.shape == b.shape and np.allclose(a, b, rtol=epsilon, atol=epsilon / 2, equal_nan=True)
