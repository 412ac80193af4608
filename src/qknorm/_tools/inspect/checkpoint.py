"""Reading a checkpoint's QK-norm weights, and nothing else of its tensors."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._spec.description import Description
from ..._spec.layer_keys import MAX_LAYERS, UnknownSettingError
from ..._spec.model_config import Model
from ..._spec.settings import Array
from .gguf_settings import from_gguf
from .names import Norms, Stack, main_stack, model_for, stacks_in
from .shards import read_header, shards_of
from .stores import json_in, locate
from .tensors import Tensor

Progress: TypeAlias = Callable[[Sequence[str]], Iterable[str]]

_MAX_BYTES = 64 << 20  # of all norm weights
_REQUESTS_AT_ONCE = 8


class Weight(NamedTuple):
    stored: Array
    rounding: Array | None = None  # None if the layer has no weight, and this stands in for one


class Checkpoint(NamedTuple):
    source: str
    model: Model
    offset: float | None  # what is added to a stored weight, if that is known
    layers: list[int]  # those that have or should have a QK-norm
    without_norm: set[int]  # the other layers of attention
    weights: dict[tuple[int, str], Weight]  # by layer, and "q", "k", "q bias" or "k bias"
    stack: Stack | None  # which those are
    other_stacks: dict[Stack, Norms]  # not read until they are compared
    notes: list[tuple[str, str]]  # the `kind` and the message of each finding

    def multiplier(self, layer: int, side: str) -> Array | None:
        """Added in float32, as the models do. The stored weight, if the offset is not known."""
        weight, offset = self.weights.get((layer, side)), self.offset if side in "qk" else 0
        with np.errstate(invalid="ignore"):
            return weight and weight.stored + np.float32(offset or 0)

    def has_keys(self, layer: int) -> bool:
        with suppress(UnknownSettingError):
            return Description(self.model, layer).key_layer == layer
        return False


@contextmanager
def errors_naming(source: str) -> Iterator[None]:
    """Make the error about a setting say whose setting it is."""
    try:
        yield
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"{source} has a bad setting: {error}") from None


def read_checkpoint(argument: str, source: Any, progress: Progress = iter) -> Checkpoint:
    if (nn := sys.modules.get("torch.nn")) and isinstance(source, nn.Module):
        from .live import read_live

        return _checkpoint(type(source).__name__, *read_live(source), [], progress)
    store, name, note = locate(argument, source)
    headers = _read_all(read_header, shards_of(store, name), progress)
    tensors, metadata = [t for header in headers for t in header.tensors], headers[0].metadata
    has_config = metadata is None and store.size("config.json") is not None
    config, stacks = json_in(store, "config.json") if has_config else {}, stacks_in(tensors)
    with errors_naming(str(source)):
        model = model_for(config, stacks) if metadata is None else from_gguf(metadata, tensors)
    offset = model.family.offset if model.family.norm else None
    sign = model.family.mlx and re.compile(model.family.mlx)
    if metadata is not None or (sign and any(sign.search(f"{t.name} {t.shape}") for t in tensors)):
        offset = 0.0
    notes = [("cached", note)] if note else []
    return _checkpoint(str(source), model, offset, stacks, notes, progress)


def _checkpoint(
    source: str,
    model: Model,
    offset: float | None,
    stacks: dict[Stack, Norms],
    notes: list[tuple[str, str]],
    progress: Progress,
) -> Checkpoint:
    every = [tensor for norms in stacks.values() for tensor in norms.values()]
    if len(every) > 4 * MAX_LAYERS or sum(t.end - t.start for t in every) > _MAX_BYTES:
        raise ValueError(
            f"{source} is over the limit of {MAX_LAYERS:,} layers or {_MAX_BYTES >> 20} MiB of "
            "QK-norm weights"
        )
    chosen, ones, layers, without_norm = main_stack(stacks, model), {}, set[int](), set[int]()
    wanted = stacks.pop(chosen) if chosen else {}
    notes += [("left_out", f"Left out the QK-norm weights under {stack}") for stack in stacks]
    with errors_naming(source):
        count = model.layer_count()
        for index in range(count if model.family.norm else 0):
            with suppress(UnknownSettingError):
                if (stage := Description(model, index)).layer.attends:
                    (layers if stage.norm else without_norm).add(index)
                if index in layers and stage.family.weights == "none":
                    wide = stage.norm and stage.norm.extent == "projection"
                    heads = (stage.heads, stage.kv_heads) if wide else (1, 1)
                    for side, n in zip("qk", heads, strict=True):
                        one = np.full(n * stage.layer.head_dim, 1 - (offset or 0), np.float32)
                        ones[index, side] = Weight(one)
    # Layers that predict further tokens may be numbered on from the model's own.
    if model.values.get("num_nextn_predict_layers") and any(0 < count <= key[0] for key in wanted):
        notes.append(("left_out", f"Left out the draft head, from layer {count} on"))
        wanted = {key: tensor for key, tensor in wanted.items() if key[0] < count}
    if any(key[0] in without_norm for key in wanted):
        notes.append(("left_out", "Left out the weights of norms that the settings switch off"))
        wanted = {key: tensor for key, tensor in wanted.items() if key[0] not in without_norm}
    weights = ones | read_weights(wanted, progress)
    found = sorted(layers | {layer for layer, _ in weights})
    return Checkpoint(source, model, offset, found, without_norm, weights, chosen, stacks, notes)


def read_weights(norms: Norms, progress: Progress = iter) -> dict[tuple[int, str], Weight]:
    """Where each head has a tensor of its own, they are joined."""
    values = dict(zip(norms, _read_all(Tensor.values, [*norms.values()], progress), strict=True))
    weights = {}
    for key, heads in groupby(sorted(norms), lambda key: key[:2]):
        stored = np.concatenate([values[last := head] for head in heads])
        weights[key] = Weight(stored, norms[last].rounding(stored))
    return weights


def _read_all(read: Callable[[Any], Any], items: Sequence[Any], progress: Progress) -> list[Any]:
    """On the hub each read waits for a round trip, so several run at once."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        results = pool.map(read, items)
        return [next(results) for _ in progress([item.name for item in items])]
