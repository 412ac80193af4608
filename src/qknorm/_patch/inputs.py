"""Arguments for the replica of an attention layer, chosen by their names."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .families import CONTEXT_ARGUMENTS, TABLES_ARGUMENT
from .replica import is_linear, random, replica

_BATCH, _TOKENS = 2, 5
_POSITION_SHAPES = (
    (_BATCH, _TOKENS),
    *((axes, _BATCH, _TOKENS) for axes in (2, 3, 4)),  # text among images and video
    *((*batch, _TOKENS, axes) for batch in ((), (_BATCH,)) for axes in (2, 3)),  # image patches
)


def candidate_arguments(layer: Any, rotaries: Sequence[nn.Module]) -> Iterator[dict[str, Any]]:
    """Guesses, of which the layer may refuse some."""
    parameters = inspect.signature(layer.forward).parameters
    projections = {name: m for name, m in layer.named_modules() if is_linear(m)}
    query = projections[min(projections, key=lambda name: not name.startswith("q"))]
    batch = () if "cu_seqlens" in parameters else (_BATCH,)
    x = random(*batch, _TOKENS, query.in_features).requires_grad_()
    context = random(*batch, _TOKENS + 1, projections.get("k_proj", query).in_features)

    def shared_keys_and_values() -> tuple[Tensor, ...]:
        heads = query.out_features // layer.head_dim // layer.num_key_value_groups
        return tuple(random(2, _BATCH, heads, _TOKENS, layer.head_dim))

    known = dict.fromkeys(CONTEXT_ARGUMENTS, context.requires_grad_()) | {
        next(iter(parameters)): x,
        "position_ids": torch.randperm(_BATCH * _TOKENS).view(_BATCH, _TOKENS),
        "cu_seqlens": torch.tensor([0, _TOKENS]),
        "shared_kv_states": defaultdict(shared_keys_and_values),
    }
    arguments = {
        name: known.get(name)
        for name, p in parameters.items()
        if name in known
        or (p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    }
    if TABLES_ARGUMENT not in parameters or not rotaries:
        yield arguments
        return
    for rotary in rotaries:
        for tables in _tables(replica(rotary), x):
            yield arguments | {TABLES_ARGUMENT: tables}


def _tables(rotary: Any, x: Tensor) -> list[Any]:
    """The fused step reads half of each table, so only the model's own tables can verify it."""
    found = []
    by_type = "layer_type" in inspect.signature(rotary.forward).parameters
    kinds = getattr(rotary, "layer_types", [None]) if by_type else [None]
    for kind in kinds:
        for shape in _POSITION_SHAPES:
            with suppress(Exception), torch.no_grad():
                options = {} if kind is None else {"layer_type": kind}
                found.append(rotary.forward(x, torch.randint(1000, shape), **options))
    return found


def at_other_positions(arguments: dict[str, Any]) -> dict[str, Any]:
    moved = dict(arguments)
    if (tables := arguments.get(TABLES_ARGUMENT)) is not None:
        one = torch.is_tensor(tables)
        moved[TABLES_ARGUMENT] = tables.flip(-2) if one else tuple(t.flip(-2) for t in tables)
    if "position_ids" in arguments:
        moved["position_ids"] = arguments["position_ids"].flip(-1)
    return moved
