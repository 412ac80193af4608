"""Finding the QK-norm weights among a checkpoint's tensors, by any library's names."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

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
    rf"(?<![^._])(?:{_SIDE}_{_KIND}|{_KIND}_(?:added_)?{_SIDE})\.(?:weight|scale|gamma)$"
)
_TEXT_MODEL = re.compile(r"(model\.|language_model\.)*layers\.|blk\.")
_WRAPPED_TEXT_MODEL = re.compile(r"(?!.*(vis|audio|mtp|draft)).*\.(language_)?model\.layers\.")
_ATTENTION = ("self_attn.", "attn_k.", "attn_output.")


class Stack(NamedTuple):
    """One QK-norm in each of a list of layers: a text model's, a vision tower's, one stream's."""

    prefix: str  # of the layer's number
    norm: str  # the rest of the name, with a * for q or k

    def __str__(self) -> str:
        return f"{self.prefix}*.{self.norm}"


Norms: TypeAlias = dict[tuple[int, str], Tensor]  # by layer, and "q" or "k"


def stacks_in(tensors: Iterable[Tensor]) -> dict[Stack, Norms]:
    stacks: dict[Stack, Norms] = {}
    for tensor in sorted(tensors, key=lambda tensor: len(tensor.name)):
        prefix, layer, rest = _split(tensor.name)
        if norm := _NORM.search(rest):
            start, end = norm.span(1 if norm[1] else 2)
            key, stack = (layer, rest[start]), Stack(prefix, f"{rest[:start]}*{rest[end:]}")
            if other := stacks.get(stack, {}).get(key):
                if other.name == tensor.name:
                    raise ValueError(f"{tensor.name} is in both {other.file} and {tensor.file}")
                stack = Stack(prefix, f"{stack.norm} in a wrapper")  # a second copy of the model
            stacks.setdefault(stack, {})[key] = tensor
    return stacks


def main_stack(stacks: Mapping[Stack, Norms], text_only: bool) -> Stack | None:
    """The text model's, or else the largest."""
    usable = (
        [stack for stack in stacks if _TEXT_MODEL.fullmatch(stack.prefix)]
        or [stack for stack in stacks if _WRAPPED_TEXT_MODEL.fullmatch(stack.prefix)]
        or ([] if text_only else list(stacks))
    )
    return min(usable, key=lambda s: (-len(stacks[s]), len(s.norm), s), default=None)


def attention_layers(tensors: Iterable[Tensor]) -> set[int]:
    """Of the text model."""
    parts = (_split(tensor.name) for tensor in tensors)
    return {
        layer
        for prefix, layer, rest in parts
        if rest.startswith(_ATTENTION) and _TEXT_MODEL.fullmatch(prefix)
    }


def _split(name: str) -> tuple[str, int, str]:
    """Around the layer's number. A name with none counts as layer 0."""
    name = _WRAPPER.sub("", name[:256])
    part = _LAYER.fullmatch(name) or _FLAX_LAYER.fullmatch(name)
    return (part[1], int(part[2]), part[3]) if part else ("", 0, name)
