"""A whole transformers model, patched and unpatched."""

from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from ..._frontends.torch import fallback
from ..._spec.presets import preset
from .patched import new_model_report, savings, set_dtype, timings, with_twin
from .report import Report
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
    report = new_model_report(rounds, device)
    torch.manual_seed(0)
    with device:
        models = with_twin(AutoModelForCausalLM.from_config(config))
    with fallback.forbidden():
        rows = [_measure(models, case, rounds) for case in cases]
    parameters = models["unpatched"].num_parameters()
    return report | {"parameters": parameters, "rows": rows, "targets": judge(model_targets(rows))}


def _measure(models: dict[str, Any], case: Case, rounds: int) -> dict[str, Any]:
    own = models["unpatched"]
    set_dtype(own, case.dtype)
    ids = torch.randint(own.config.vocab_size, (1, case.tokens), device=own.device)
    for model in models.values():
        model.train(case.step == "train")
    calls = DECODE_STEPS if case.step == "decode" else 1
    with torch.set_grad_enabled(case.step == "train"):
        row = case._asdict() | timings(_steps(models, case, ids), rounds, own.device, calls)
    row["target"] = _SPEED_UPS[case.step] if case.dtype == "bfloat16" else 1.0
    if case.step == "train":
        row |= savings(models, lambda model: _loss(model, case.part, ids))
        row["saving_target"] = _SAVING if case.dtype == "bfloat16" else 0.0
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
