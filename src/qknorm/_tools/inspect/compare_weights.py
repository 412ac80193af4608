"""How the QK-norm weights of two checkpoints differ."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from ..._spec.model_config import read_model
from ..._spec.settings import Array
from .checkpoint import Checkpoint, read_weights
from .findings import LayerFinding
from .names import Stack


def weight_differences(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    """In the two main stacks, and in any other that both have by one name."""
    stacks = [{c.stack, *c.other_stacks} for c in (first, second)]
    shared = sorted(stack for stack in stacks[0] & stacks[1] if stack)
    if not (first.weights or second.weights or shared):
        raise ValueError(
            f"nothing was compared: neither {first.source} nor {second.source} has QK-norm "
            "weights under a name that is known"
        )
    if first.stack == second.stack or not {first.stack, second.stack} & set(shared):
        yield from _differences(first, second)
    for stack in shared:
        if not stack == first.stack == second.stack:
            for kind, message, layer in _differences(_of(first, stack), _of(second, stack)):
                yield kind, f"under {stack}, {message}", layer


def _of(checkpoint: Checkpoint, stack: Stack) -> Checkpoint:
    if stack == checkpoint.stack:
        return checkpoint
    # The text model's settings say nothing of another stack's layers.
    weights = read_weights(checkpoint.other_stacks[stack])
    return checkpoint._replace(model=read_model({}), weights=weights)


def _differences(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    if None in (first.offset, second.offset):
        first, second = first._replace(offset=None), second._replace(offset=None)
        what, cause = "stored weights", "which is right only if one format includes the offset"
        more = less = cause
    else:
        what = "multipliers"
        more = "so 1 was added twice in it, or not at all in the first"
        less = "so 1 was not added in it, or added twice in the first"

    for layer, side in sorted(first.weights.keys() | second.weights.keys()):
        if side == "k" and not (first.has_keys(layer) or second.has_keys(layer)):
            continue  # such a weight is never used, and some converters drop it
        a, b = first.multiplier(layer, side), second.multiplier(layer, side)
        if a is None or b is None:
            lacking = "first" if a is None else "second"
            yield "missing", f"the {lacking} checkpoint lacks the {side} weight", layer
            continue
        roundings = (c.weights[layer, side].rounding for c in (first, second))
        allowed = [x for x in roundings if x is not None]
        other = "k" if side == "q" else "q"
        opposite = first.multiplier(layer, other)
        if a.shape != b.shape:
            yield "shape", f"the {side} weights have {len(a)} and {len(b)} channels", layer
        elif _close(a, b, allowed):
            continue
        elif _close(a + 1, b, allowed):
            yield "plus_one", f"the second checkpoint's {what} are larger by 1, {more}", layer
        elif _close(a, b + 1, allowed):
            yield "minus_one", f"the second checkpoint's {what} are smaller by 1, {less}", layer
        elif opposite is not None and _close(opposite, b, allowed):
            message = f"the second checkpoint's {side} weight is the first's {other} weight"
            yield "swapped", message, layer
        else:
            yield "values", f"the {side} {what} differ by up to {np.abs(a - b).max():.3g}", layer


def _close(a: Array, b: Array, roundings: list[Array]) -> bool:
    allowed = reduce(np.fmax, roundings, 0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=allowed, equal_nan=True)
