"""A whole transformers model, patched and unpatched."""

import copy
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from ..._frontends.torch import fallback, private
from ..._patch import patch
from ..._spec.presets import preset
from ..timing import one_call, take_turns
from . import allocator
from .report import Report, new_report
from .targets import judge, model_targets

PRESET = "gemma3-270m"
VOCABULARY = 262_144
DECODE_STEPS = 8  # in each turn

_SPEED_UPS = {"prefill": 1.10, "decode": 1.10, "train": 1.15}  # in bfloat16; float32 needs 1
_SAVING = 0.25


class Case(NamedTuple):
    dtype: str
    part: str  # "whole", or "layers" for all that lies between the embedding and the output layer
    step: str
    tokens: int  # for decode, those already in the cache

    def __str__(self) -> str:
        return f"{self.dtype} {self.part} {self.step}"


CASES = tuple(
    Case(dtype, part, step, tokens)
    for dtype in ("bfloat16", "float32")
    for part in ("whole", "layers")
    for step, tokens in (("prefill", 512), ("decode", 128), ("train", 256))
)


def has_bfloat16_products() -> bool:
    """Without oneDNN's, PyTorch takes minutes over one bfloat16 backward pass of this model."""
    return torch.backends.mkldnn.is_available() and private.is_mkldnn_bf16_supported()


def gemma_config() -> Any:
    layers = preset(PRESET)
    options: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": layers[0].embed_dim,
        "intermediate_size": layers[0].hidden_dim,
        "num_hidden_layers": len(layers),
        "num_attention_heads": layers[0].num_heads,
        "num_key_value_heads": layers[0].num_kv_heads,
        "head_dim": layers[0].head_dim,
        "sliding_window": layers[0].window,
    }
    return Gemma3TextConfig(**options)


def run(config: Any, cases: Iterable[Case], rounds: int, device: torch.device) -> Report:
    report = new_report("qknorm-bench-model", rounds, allocator_pinned=allocator.pin_thresholds())
    torch.manual_seed(0)
    with device:
        own = AutoModelForCausalLM.from_config(config)
    patched = copy.deepcopy(own, {id(p): p for p in own.parameters()})  # one set of weights
    if (outcome := patch(patched)).skipped:
        raise ValueError(f"this release of transformers cannot be measured. {outcome}")
    with fallback.forbidden():
        rows = [_measure({"unpatched": own, "patched": patched}, case, rounds) for case in cases]
    sizes = {"device": str(device), "parameters": own.num_parameters()}
    return report | sizes | {"rows": rows, "targets": judge(model_targets(rows))}


def _measure(models: dict[str, Any], case: Case, rounds: int) -> dict[str, Any]:
    own = models["unpatched"]
    for weight in own.parameters():  # as `from_pretrained` does, this leaves RoPE's frequencies
        weight.data = weight.data.to(getattr(torch, case.dtype))
    ids = torch.randint(own.config.vocab_size, (1, case.tokens), device=own.device)
    for model in models.values():
        model.train(case.step == "train")
    finish = partial(torch.get_device_module(own.device).synchronize, own.device)
    with torch.set_grad_enabled(case.step == "train"):
        steps = _steps(models, case, ids)
        turns = take_turns(steps, 1 + rounds, clock=lambda f: one_call(lambda: (f(), finish())))
    turns = {name: times[1:] for name, times in turns.items()}  # the first round warms up
    ratios = sorted(a / b for a, b in zip(turns["unpatched"], turns["patched"], strict=True))
    calls = DECODE_STEPS if case.step == "decode" else 1
    row = case._asdict() | {
        "seconds": {name: statistics.median(times) / calls for name, times in turns.items()},
        "speed_up": statistics.median(ratios),
        "speed_up_range": [ratios[0], ratios[-1]],
        "target": _SPEED_UPS[case.step] if case.dtype == "bfloat16" else 1.0,
    }
    if case.step == "train":
        saved = {name: saved_bytes(model, case.part, ids) for name, model in models.items()}
        row |= {
            "saved_bytes": saved,
            "saving": 1 - saved["patched"] / saved["unpatched"],
            "saving_target": _SAVING if case.dtype == "bfloat16" else 0.0,
        }
    return row


def _loss(model: Any, part: str, ids: Tensor) -> Tensor:
    if part == "whole":
        return model(ids, labels=ids, use_cache=False).loss
    x = model.get_input_embeddings()(ids).detach()
    return model.model(inputs_embeds=x, use_cache=False).last_hidden_state.mean()


def _steps(models: dict[str, Any], case: Case, ids: Tensor) -> dict[str, Callable[[], object]]:
    optimizer = torch.optim.AdamW(models["unpatched"].parameters(), lr=1e-5, fused=True)

    def read(model: Any, ids: Tensor, **options: Any) -> Any:
        if case.part == "whole":
            return model(ids, use_cache=True, logits_to_keep=1, **options)
        return model.model(ids, use_cache=True, **options)

    def prefill(model: Any) -> Callable[[], Any]:
        return lambda: read(model, ids)

    def decode(model: Any) -> Callable[[], object]:
        name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        cache = {name: getattr(read(model, ids), name)}
        return lambda: [read(model, ids[:, :1], **cache) for _ in range(DECODE_STEPS)]

    def train(model: Any) -> Callable[[], object]:
        def run_step() -> None:
            _loss(model, case.part, ids).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run_step

    make = {"prefill": prefill, "decode": decode, "train": train}[case.step]
    return {name: make(model) for name, model in models.items()}


def saved_bytes(model: Any, part: str, ids: Tensor) -> int:
    """The size of the storages that autograd keeps for the backward pass, weights aside."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(x: Tensor) -> None:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        _loss(model, part, ids)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)
