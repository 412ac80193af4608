"""Reading a checkpoint's QK-norm weights, and nothing else of its tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._layers.architecture import Architecture
from ..._layers.families import MAX_LAYERS
from ..._spec.settings import Array
from .families import from_gguf, from_safetensors
from .names import Norms, Stack, attention_layers, main_stack, stacks_in
from .shards import read_header, shards_of
from .stores import json_in, locate
from .tensors import Tensor

Progress: TypeAlias = Callable[[Sequence[str]], Iterable[str]]

_MAX_BYTES = 64 << 20  # of all norm weights
_REQUESTS_AT_ONCE = 8


class Weight(NamedTuple):
    stored: Array
    dtype: str


class Checkpoint(NamedTuple):
    source: str
    architecture: Architecture
    layers: list[int]  # those that have or should have a QK-norm
    weights: dict[tuple[int, str], Weight]  # by layer, and "q" or "k"
    stack: Stack | None  # which those are
    other_stacks: dict[Stack, Norms]  # not read until they are compared
    notes: list[tuple[str, str]]  # kinds and messages

    def multiplier(self, layer: int, side: str) -> Array | None:
        """Added in float32, as the models do. The stored weight, if the offset is not known."""
        weight = self.weights.get((layer, side))
        with np.errstate(invalid="ignore"):
            return weight and weight.stored + np.float32(self.architecture.offset or 0)


@contextmanager
def errors_naming(source: str) -> Iterator[None]:
    """Make the error about a setting say whose setting it is."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} has a bad setting: {error}") from None


def read_checkpoint(argument: str, source: Any, progress: Progress = iter) -> Checkpoint:
    store, name, note = locate(argument, source)
    headers = _read_all(read_header, shards_of(store, name), progress)
    tensors, metadata = [t for header in headers for t in header.tensors], headers[0].metadata
    has_config = metadata is None and store.size("config.json") is not None
    config = json_in(store, "config.json") if has_config else {}
    with errors_naming(str(source)):
        found = (
            from_safetensors(config, tensors) if metadata is None else from_gguf(metadata, tensors)
        )
        layers, first_draft = set(range(found.layer_count())), _first_draft_layer(found)

    stacks = stacks_in(tensors)
    every = [tensor for norms in stacks.values() for tensor in norms.values()]
    if len(every) > 2 * MAX_LAYERS or sum(t.end - t.start for t in every) > _MAX_BYTES:
        raise ValueError(
            f"{source} is over the limit of {MAX_LAYERS:,} layers or {_MAX_BYTES >> 20} MiB of "
            "QK-norm weights"
        )
    chosen = main_stack(stacks, text_only=found.family is not None)
    wanted = stacks.pop(chosen) if chosen else {}
    notes = [("cached", note)] if note else []
    notes += [("left_out", f"Left out the QK-norm weights under {stack}") for stack in stacks]
    if any(layer >= first_draft for layer, _ in wanted):
        notes.append(("left_out", f"Left out the draft head, from layer {first_draft} on"))
        wanted = {key: tensor for key, tensor in wanted.items() if key[0] < first_draft}

    if found.family and found.family.hybrid:
        layers &= attention_layers(tensors)
    if not found.has_qk_norm():
        layers, wanted = set(), {}
    layers |= {layer for layer, _ in wanted}
    weights = read_weights(wanted, progress)
    return Checkpoint(str(source), found, sorted(layers), weights, chosen, stacks, notes)


def read_weights(norms: Norms, progress: Progress = iter) -> dict[tuple[int, str], Weight]:
    values = _read_all(Tensor.values, list(norms.values()), progress)
    return {key: Weight(x, t.dtype) for (key, t), x in zip(norms.items(), values, strict=True)}


def _first_draft_layer(architecture: Architecture) -> float:
    """Layers that predict further tokens may be numbered on from the model's own."""
    settings = architecture.settings
    if settings.get("num_nextn_predict_layers") and settings.get("num_hidden_layers"):
        return architecture.count("num_hidden_layers")
    return math.inf


def _read_all(read: Callable[[Any], Any], items: Sequence[Any], progress: Progress) -> list[Any]:
    """On the hub each read waits for a round trip, so several run at once."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        results = pool.map(read, items)
        return [next(results) for _ in progress([item.name for item in items])]
