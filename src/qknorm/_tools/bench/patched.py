"""Measuring a module beside its patched twin."""

import copy
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._frontends.torch import private
from ..._patch import patch
from ..timing import one_call, take_turns
from . import allocator
from .report import Report, new_report


def new_model_report(rounds: int, device: torch.device) -> Report:
    """`parameters` and `rows` are the whole model's."""
    fields = {"device": str(device), "parameters": 0, "blocks": []}
    return new_report(
        "qknorm-bench-model", rounds, allocator_pinned=allocator.pin_thresholds(), **fields
    )


def has_bfloat16_products() -> bool:
    """Without oneDNN's, PyTorch takes minutes over one bfloat16 backward pass of a small model."""
    return torch.backends.mkldnn.is_available() and private.is_mkldnn_bf16_supported()


def with_twin(own: Any) -> dict[str, Any]:
    """The two share one set of weights."""
    patched = copy.deepcopy(own, {id(p): p for p in own.parameters()})
    report = patch(patched)
    if report.skipped or report.norm_only:
        raise ValueError(f"this release's {type(own).__name__} cannot be measured. {report}")
    return {"unpatched": own, "patched": patched}


def set_dtype(module: nn.Module, dtype: str) -> None:
    """As `from_pretrained` does, this leaves RoPE's frequencies."""
    for weight in module.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))


def timings(
    steps: Mapping[str, Callable[[], object]], rounds: int, device: torch.device, calls: int = 1
) -> dict[str, Any]:
    """From paired turns, in each of which a step does its work `calls` times."""
    finish = torch.get_device_module(device).synchronize
    turns = take_turns(steps, 1 + rounds, clock=lambda f: one_call(lambda: (f(), finish(device))))
    turns = {name: times[1:] for name, times in turns.items()}  # the first round warms up
    ratios = sorted(a / b for a, b in zip(turns["unpatched"], turns["patched"], strict=True))
    return {
        "seconds": {name: statistics.median(times) / calls for name, times in turns.items()},
        "speed_up": statistics.median(ratios),
        "speed_up_range": [ratios[0], ratios[-1]],
    }


def savings(models: Mapping[str, nn.Module], run: Callable[[Any], object]) -> dict[str, Any]:
    saved = {name: _saved_bytes(model, run) for name, model in models.items()}
    return {"saved_bytes": saved, "saving": 1 - saved["patched"] / saved["unpatched"]}


def _saved_bytes(model: nn.Module, run: Callable[[Any], object]) -> int:
    """The size of the storages that autograd keeps for the backward pass, weights aside."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(x: Tensor) -> None:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        run(model)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)
