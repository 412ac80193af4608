"""Reading a checkpoint's QK-norm weights, and nothing else of its tensors."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._spec.settings import Array
from .families import MAX_LAYERS, Architecture, NoBoundError, from_config, from_gguf
from .shards import read_header, shards_of
from .stores import json_in, locate
from .tensors import Tensor

Progress: TypeAlias = Callable[[Sequence[str]], Iterable[str]]

_LAYER = re.compile(r"((?:\w+\.)*?)(\d{1,9})\.(.+)", re.ASCII)
_NORM = re.compile(r"(?:\w+\.)*(?:attn_)?(q|k|query|key)_(?:layer_?)?norm\.weight", re.ASCII)
_TEXT_STACK = re.compile(r"(model\.|language_model\.)*layers\.|blk\.")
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
    notes: list[str]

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
    except (TypeError, ValueError, NoBoundError) as error:
        raise ValueError(f"{source} has a bad setting: {error}") from None


def read_checkpoint(argument: str, source: Any, progress: Progress = iter) -> Checkpoint:
    store, name = locate(argument, source)
    files = shards_of(store, name)
    headers = _read_all(read_header, files, progress)
    metadata = headers[0].metadata
    config = json_in(store, "config.json") if metadata is None and store.size("config.json") else {}

    # A model may have several stacks of layers, such as a vision tower's and the text model's.
    norms: dict[tuple[str, int, str], Tensor] = {}
    attention = set()
    for tensor in (tensor for header in headers for tensor in header.tensors):
        if part := _LAYER.fullmatch(tensor.name[:256]):
            stack, layer, rest = part[1], int(part[2]), part[3]
            if norm := _NORM.fullmatch(rest):
                side = norm[1][0]
                if (other := norms.setdefault((stack, layer, side), tensor)) is not tensor:
                    norms[f"{stack}*.{rest}", layer, side] = tensor
                    if other.name == tensor.name:
                        raise ValueError(f"{tensor.name} is in both {other.file} and {tensor.file}")
            if rest.startswith("self_attn.") and _TEXT_STACK.fullmatch(stack):
                attention.add(layer)
    stacks = Counter(stack for stack, _, _ in norms)
    with errors_naming(str(source)):
        architecture = from_config(config) if metadata is None else from_gguf(metadata)
        family, layers = architecture.family, set(range(architecture.layer_count()))
    usable = [s for s in stacks if _TEXT_STACK.fullmatch(s)] or ([] if family else list(stacks))
    chosen = max(usable, key=stacks.__getitem__, default=None)
    notes = [f"Left out the QK-norm weights under {s}" for s in stacks if s != chosen]

    wanted = {(layer, side): t for (stack, layer, side), t in norms.items() if stack == chosen}
    if len(wanted) > 2 * MAX_LAYERS or sum(t.end - t.start for t in wanted.values()) > _MAX_BYTES:
        raise ValueError(
            f"{source} is over the limit of {MAX_LAYERS:,} layers or {_MAX_BYTES >> 20} MiB of "
            "QK-norm weights"
        )
    values = _read_all(Tensor.values, list(wanted.values()), progress)
    weights = {key: Weight(x, t.dtype) for (key, t), x in zip(wanted.items(), values, strict=True)}
    if family and family.hybrid:
        layers &= attention
    if family and "use_qk_norm" in family.defaults and not architecture.settings["use_qk_norm"]:
        layers, weights = set(), {}
    layers |= {layer for layer, _ in weights}
    return Checkpoint(str(source), architecture, sorted(layers), weights, notes)


def _read_all(read: Callable[[Any], Any], items: Sequence[Any], progress: Progress) -> list[Any]:
    """On the hub each read waits for a round trip, so several run at once."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        results = pool.map(read, items)
        return [next(results) for _ in progress([item.name for item in items])]
