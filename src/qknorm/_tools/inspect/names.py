"""Finding the QK-norm weights among a checkpoint's tensors, by any library's names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..._spec.model_config import Model, part_with_qk_norm, read_model
from .tensors import Tensor

# What torch.compile, DDP, FSDP, activation checkpointing and PEFT put into a name.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|base_model\.model"
    r"|modules_to_save\.\w+)\.",
    re.ASCII,
)
_LAYER = re.compile(r"((?:\w+\.)*?)(\d{1,9})\.(.+)", re.ASCII)
_FLAX_LAYER = re.compile(r"(.*?_)(\d{1,9})\.(.+)", re.ASCII)  # as layer_0
_SIDE, _KIND = r"(q|k|query|key)", r"(?:(?:layer|rms)_?)?(?:norm|ln)"
_NORM = re.compile(  # as q_norm, query_layernorm, attn_q_norm, norm_q, norm_added_q or ln_q
    rf"(?<![^._])(?:{_SIDE}_{_KIND}|{_KIND}_(?:added_)?{_SIDE})"
    r"(?:\.norms\.(\d{1,9}))?\.(weight|scale|gamma|bias)$"  # StableLM has a norm for each head
)
_SCALE = re.compile(r"\.(weight_scale(_inv)?|scale_weight)$")
_TEXT_MODEL = re.compile(r"(model\.|language_model\.)*layers\.|blk\.")
_OTHER_PART = "vis|audio|mtp|draft|perceiver"
_WRAPPED_TEXT_MODEL = re.compile(rf"(?!.*({_OTHER_PART})).*\.(language_)?model\.layers\.")


class Stack(NamedTuple):
    """One QK-norm in each of a list of layers: a text model's, a vision tower's, one stream's."""

    prefix: str  # of the layer's number
    norm: str  # the rest of the name, with a * for q or k

    def __str__(self) -> str:
        return f"{self.prefix}*.{self.norm}"


Norms: TypeAlias = dict[tuple[int, str, int], Tensor]  # by layer, "q", "k" or "q bias", and head


def stacks_in(tensors: Iterable[Tensor]) -> dict[Stack, Norms]:
    stacks: dict[Stack, Norms] = {}
    every = sorted(tensors, key=lambda tensor: len(tensor.name))
    scales = {_SCALE.sub(".weight", t.name): t for t in every if _SCALE.search(t.name)}
    for tensor in every:
        prefix, layer, rest = _split(tensor.name)
        if norm := _NORM.search(rest):
            (start, end), bias = norm.span(1 if norm[1] else 2), norm[4] == "bias"
            key = layer, rest[start] + " bias" * bias, int(norm[3] or 0)
            ending = re.sub(r"\.norms\.\d+", "", rest[end:]).replace(".bias", ".weight")
            stack = Stack(prefix, f"{rest[:start]}*{ending}")
            if other := stacks.get(stack, {}).get(key):
                if other.name == tensor.name:
                    raise ValueError(f"{tensor.name} is in both {other.file!s} and {tensor.file!s}")
                stack = Stack(prefix, f"{stack.norm} in a wrapper")  # a second copy of the model
            stacks.setdefault(stack, {})[key] = tensor._replace(scale=scales.get(tensor.name))
    return stacks


def _text_stacks(stacks: Iterable[Stack]) -> list[Stack]:
    plain = [stack for stack in stacks if _TEXT_MODEL.fullmatch(stack.prefix)]
    return plain or [stack for stack in stacks if _WRAPPED_TEXT_MODEL.fullmatch(stack.prefix)]


def model_for(config: Any, stacks: Iterable[Stack]) -> Model:
    """The language model, unless the QK-norms are all another part's."""
    model = read_model(config)
    return model if _text_stacks(stacks) else part_with_qk_norm(config, model)


def main_stack(stacks: Mapping[Stack, Norms], model: Model) -> Stack | None:
    """The text model's, or else the largest that may be the model's."""
    # A section of a config and its weights' names begin alike, as vision_config and visual do.
    pattern = model.part[:3] or (f"^(?!.*({_OTHER_PART}))" if model.family.norm else "")
    usable = _text_stacks(stacks) or [stack for stack in stacks if re.search(pattern, stack.prefix)]
    return min(
        usable, key=lambda s: ("att" not in s.norm, -len(stacks[s]), len(s.norm), s), default=None
    )


def _split(name: str) -> tuple[str, int, str]:
    """Around the layer's number. A name with none counts as layer 0."""
    name = _WRAPPER.sub("", name[:256])
    part = _LAYER.fullmatch(name) or _FLAX_LAYER.fullmatch(name)
    return (part[1], int(part[2]), part[3]) if part else ("", 0, name)
