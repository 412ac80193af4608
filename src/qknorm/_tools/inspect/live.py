"""A PyTorch model in memory, whose norms can be asked what they compute."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ..._spec.families import Family
from ..._spec.layer_keys import GLOBAL, Config, Layer
from ..._spec.model_config import Model
from ...torch import Attention, QKNorm, norm_of
from .names import Norms, Stack, main_stack, model_for, stacks_in
from .tensors import DTYPES, Tensor

_CODES = {f"torch.{dtype}": code for code, dtype in DTYPES.items()}


def read_live(root: torch.nn.Module) -> tuple[Model, float | None, dict[Stack, Norms]]:
    """Its description, what its norms add to their weights, and the weights."""
    held: dict[str, Any] = dict(root.named_parameters(remove_duplicate=False))
    modules: dict[str, Any] = dict(root.named_modules(remove_duplicate=False))
    normed = [n for n, x in modules.items() if isinstance(x, QKNorm | Attention) and x.config.norm]
    ours = {f"{n}.{side}_norm.weight".lstrip("."): modules[n] for n in normed for side in "qk"}
    stacks = stacks_in(Tensor(b"", name, "", (), 0, 0) for name in held | ours)
    configs = (x.config for x in modules.values() if hasattr(getattr(x, "config", 0), "to_dict"))
    model = model_for(next((config.to_dict() for config in configs), {}), stacks)
    chosen = main_stack(stacks, model)
    names = {t.name: key[0] for key, t in stacks[chosen].items()} if chosen else {}
    for name in (t.name for found in stacks.values() for t in found.values() if t.name in held):
        held[name] = _gathered(name, held[name])
    if names and names.keys() <= ours.keys():
        model = _own_model({names[name]: ours[name] for name in names}, names.keys() <= held.keys())
        norms = {name: ours[name].config.norm for name in names}
    else:
        norms = {name: norm_of(modules[name.rpartition(".")[0]]) for name in names}
        if len(eps := {norm.eps for norm in norms.values()}) == 1:
            model = replace(model, family=replace(model.family, eps=eps.pop()))
    if len(offsets := {norm.weight_offset for norm in norms.values()}) > 1:
        held |= {n: held[n].double() + norms[n].weight_offset for n in norms.keys() & held.keys()}
    for stack, found in stacks.items():
        stacks[stack] = {k: _copy(t.name, held[t.name]) for k, t in found.items() if t.name in held}
    return model, offsets.pop() if len(offsets) == 1 else 0.0, stacks


def _own_model(modules: dict[int, Any], have_weights: bool) -> Model:
    def own(layer: Layer) -> Config:
        config = (module := modules[layer.index]).config
        keys = {"num_attention_heads": config.num_heads, "num_key_value_heads": config.num_kv_heads}
        keys |= {"rope_theta": config.rope and config.rope.base, "rms_norm_eps": config.norm.eps}
        return asdict(config) | keys | {"takes_any_table": isinstance(module, QKNorm)}

    family = Family(
        layer_type=lambda layer: GLOBAL if layer.index in modules else "linear_attention",
        own=lambda layer: own(layer) if layer.index in modules else {},
        norm=lambda layer: layer.get("norm"),
        weights="shared" if have_weights else "none",
        rotates=lambda layer: layer.get("rope"),
        layout=lambda parameters, fields: parameters.layer.get("rope"),
        query_scale=lambda layer: layer.get("query_scale"),
    )
    return Model("QKNorm", family, {"num_hidden_layers": max(modules) + 1})


def _gathered(name: str, x: Any) -> torch.Tensor:
    x = x.full_tensor() if hasattr(x, "full_tensor") else x
    if x.is_meta or not x.untyped_storage().nbytes():
        raise ValueError(f"{name} holds no values: load or gather the model's weights first")
    return x.detach().cpu()


def _copy(name: str, x: torch.Tensor) -> Tensor:
    data = x.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return Tensor(data, name, _CODES.get(str(x.dtype), str(x.dtype)), x.shape, 0, len(data))
