"""What a model's family and settings say about its QK-norm. Nothing here is guessed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..._util.texts import count_in, section
from ..._util.values import count, number

MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Family:
    """Each has an RMS norm before RoPE, which pairs channel `i` with `i + rotary_dim / 2`."""

    offset: float = 0.0
    extent: Literal["head", "projection"] = "head"
    hybrid: bool = False  # some layers have no attention
    partial: bool = False  # RoPE follows partial_rotary_factor
    query_scale: float | None = None  # None is head_dim ** -0.5
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for absent keys


_QWEN3_NEXT = Family(1.0, hybrid=True, partial=True, defaults={"partial_rotary_factor": 0.25})
_OLMO = Family(extent="projection")
FAMILIES = {
    "gemma3": Family(1.0, defaults={"query_pre_attn_scalar": 256}),
    "gemma3n": Family(query_scale=1.0, defaults={"num_kv_shared_layers": 15}),
    "gemma4": Family(query_scale=1.0, defaults={"num_kv_shared_layers": 0}),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), Family()),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN3_NEXT),
    **dict.fromkeys(("olmo2", "olmo3", "olmoe", "flex_olmo"), _OLMO),
    **dict.fromkeys(("apertus", "dots1", "exaone4"), Family()),
    "glm4_moe": Family(partial=True, defaults={"partial_rotary_factor": 0.5, "use_qk_norm": False}),
    "lfm2": Family(hybrid=True),
    "minimax_m2": replace(_OLMO, partial=True, defaults={"head_dim": 128}),
}
_GGUF_NAMES = {"qwen3moe": "qwen3_moe"} | {n: n for n in ("gemma3", "qwen3", "olmo2", "olmoe")}
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
}
_PLAIN_ROPE = ("default", "none", "linear", "dynamic", "llama3", "proportional", "mrope")


class NoBoundError(Exception):
    """The reason why a layer's bound cannot be known."""


@dataclass(frozen=True)
class Architecture:
    """`settings` has the keys of a config.json. `offset` is `None` if it is not known."""

    name: str | None
    family: Family | None
    offset: float | None
    settings: Mapping[str, Any]

    def count(self, key: str) -> int:
        if self.settings.get(key) is None:
            raise NoBoundError(f"the settings lack {key}")
        return count_in(self.settings, key)

    def known_family(self) -> Family:
        if self.name is None:
            raise NoBoundError("no config.json beside the weights gives the model_type")
        if self.family is None:
            raise NoBoundError(f"the norm and query scale of {self.name:.80} are not known")
        return self.family

    def layer_count(self) -> int:
        """0 if it is not known."""
        given = self.family and self.settings.get("num_hidden_layers") is not None
        if (layers := self.count("num_hidden_layers") if given else 0) > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is {layers}, but the limit is {MAX_LAYERS}")
        return layers

    def head_dim(self) -> int:
        if self.settings.get("head_dim") is not None:
            return self.count("head_dim")
        return count("head_dim", self.count("hidden_size") // self.count("num_attention_heads"))

    def query_scale(self, head_dim: int) -> float:
        family, key = self.known_family(), "query_pre_attn_scalar"
        if key in family.defaults:
            return number(key, self.settings[key], "positive") ** -0.5
        return family.query_scale or head_dim**-0.5

    def key_layer(self, layer: int) -> int | None:
        """The layer whose keys `layer` reads, or `None` if it is an earlier one, but unknown."""
        key = "num_kv_shared_layers"
        if not self.family or key not in self.family.defaults or not self.settings[key]:
            return layer
        own = self.layer_count() - self.count(key)
        if layer < own:
            return layer
        kind = self._layer_type(layer)
        return max((i for i in range(own) if kind and self._layer_type(i) == kind), default=None)

    def rotation(self, layer: int, head_dim: int) -> tuple[int, int, float]:
        """How many channels RoPE pairs, how many of the pairs turn, and how much it stretches."""
        rope = self._rope(layer)
        share = 1.0
        if self.known_family().partial:
            key, dim = "partial_rotary_factor", self.settings.get("rotary_dim")
            default = 1 if dim is None else self.count("rotary_dim") / head_dim
            share = number(key, rope.get(key, self.settings.get(key, default)), "positive")
        rotary_dim = int(head_dim * share)
        if rotary_dim % 2 or rotary_dim > head_dim:
            raise NoBoundError(f"RoPE cannot turn {rotary_dim} of {head_dim} channels")
        turning = rotary_dim // 2
        if rope.get("rope_type") == "proportional":  # the other pairs have a frequency of zero
            share = number(
                "partial_rotary_factor", rope.get("partial_rotary_factor", 1), "positive"
            )
            turning = int(min(share, 1) * head_dim // 2)
        return rotary_dim, turning, _attention_factor(rope)

    def _layer_type(self, layer: int) -> str | None:
        kinds = self.settings.get("layer_types")
        return str(kinds[layer]) if isinstance(kinds, list) and layer < len(kinds) else None

    def _rope(self, layer: int) -> Mapping[str, Any]:
        """If the layer's type is not given, the global layers' settings give the safer bound."""
        kind = self._layer_type(layer) or "full_attention"
        older, current = (section(self.settings, k) for k in ("rope_scaling", "rope_parameters"))
        if any(isinstance(part, dict) for part in current.values()):
            current = section(current, kind)
        global_only = kind != "full_attention" and str(self.name).startswith(("gemma3", "olmo3"))
        return current if global_only else {**current, **older}


def from_config(config: Mapping[str, Any]) -> Architecture:
    text = section(config, "text_config")
    name = text.get("model_type") or config.get("model_type")
    name = None if name is None else str(name).removesuffix("_text")
    family = FAMILIES.get(name or "")
    if family is None:
        return Architecture(name, None, None, {})
    return Architecture(name, family, family.offset, {**family.defaults, **(text or config)})


def from_gguf(metadata: Mapping[str, Any]) -> Architecture:
    """llama.cpp multiplies by the stored weight, so its converter adds any offset."""
    name = str(metadata.get("general.architecture", "an unnamed architecture"))
    if name not in _GGUF_NAMES:
        return Architecture(name, None, 0.0, {})
    settings = {ours: metadata.get(f"{name}.{theirs}") for ours, theirs in _GGUF_KEYS.items()}
    # No factor is passed on, so a RoPE that stretches leaves the bound unknown.
    settings["rope_scaling"] = {"rope_type": metadata.get(f"{name}.rope.scaling.type", "none")}
    found = Architecture(_GGUF_NAMES[name], FAMILIES[_GGUF_NAMES[name]], 0.0, settings)
    if name == "gemma3" and found.layer_count() == 62:  # the file has no scale: llama.cpp's rule
        heads = found.count("num_attention_heads")
        settings["query_pre_attn_scalar"] = found.count("hidden_size") // heads
    elif name == "gemma3":
        settings["query_pre_attn_scalar"] = found.head_dim()
    return found


def _attention_factor(rope: Mapping[str, Any]) -> float:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in _PLAIN_ROPE:
        return 1.0
    if kind in ("yarn", "longrope") and rope.get("attention_factor") is not None:
        return number("attention_factor", rope["attention_factor"], "non-negative")
    if kind == "yarn" and rope.get("factor") is not None and not rope.get("mscale"):
        return 1 + 0.1 * math.log(max(number("factor", rope["factor"], "positive"), 1))
    raise NoBoundError(f"RoPE of type {kind!r:.80} may scale the logits by an unknown factor")
