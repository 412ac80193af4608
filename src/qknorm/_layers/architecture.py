"""What a model's family and settings say about its query/key stage. Nothing here is guessed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._spec import rope_families
from .._spec.rope_config import GLOBAL, LOCAL, rope_parameters
from .._spec.settings import Array, Rope, rotated_channels
from .._util.texts import count_in, section
from .._util.values import count, number
from .families import FAMILIES, Family, layer_count_in

_ROPE_KEYS = (
    *("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"),
    *("partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings"),
)
_STILL = 1e-20  # GGUF stops a pair by dividing its frequency by 1e30


class UnknownSettingError(ValueError):
    """Says why something cannot be known of a model."""


@dataclass(frozen=True, eq=False)
class Architecture:
    """
    Attributes:
        offset: What is added to a stored norm weight, or `None` if that is not known.
        settings: By the keys of a config.json.
        has_base: False if RoPE's base in `settings` only stands in for one that a file lacks.
    """

    name: str | None
    family: Family | None
    offset: float | None
    settings: Mapping[str, Any]
    has_base: bool = True

    def count(self, key: str) -> int:
        if self.settings.get(key) is None:
            raise UnknownSettingError(f"the settings lack {key}")
        return count_in(self.settings, key)

    def known_family(self) -> Family:
        if self.name is None:
            raise UnknownSettingError("no config.json beside the weights gives the model_type")
        if self.family is None:
            raise UnknownSettingError(f"the norm and query scale of {self.name:.80} are not known")
        return self.family

    def has_qk_norm(self) -> bool:
        optional = self.family and "use_qk_norm" in self.family.defaults
        return not optional or bool(self.settings["use_qk_norm"])

    def layer_count(self) -> int:
        """0 if it is not known."""
        given = self.family and self.settings.get("num_hidden_layers") is not None
        return layer_count_in(self.settings) if given else 0

    def layer_type(self, layer: int) -> str | None:
        """As `layer_types` names it, or `None` if the settings do not say."""
        settings, defaults = self.settings, self.family.defaults if self.family else {}
        if isinstance(kinds := settings.get("layer_types"), list):
            return str(kinds[layer]) if layer < len(kinds) else None
        if isinstance(indices := settings.get("full_attn_idxs"), list):
            return GLOBAL if layer in indices else "conv"
        if self.name == "gemma4" and layer == self.layer_count() - 1:
            return GLOBAL
        for key, other in ("sliding_window_pattern", LOCAL), ("full_attention_interval", "linear"):
            if key in defaults and (pattern := settings.get(key)):
                period = len(pattern) if isinstance(pattern, str) else self.count(key)  # as LLLG
                return other if (layer + 1) % period else GLOBAL
        return None

    def of_layer(self, layer: int) -> "Architecture":
        """With the sizes that this layer has of its own."""
        settings, own = self.settings, {}
        if by_layer := section(settings, "per_layer_config"):
            key = next((k for k in by_layer if k.lstrip("0") == str(layer).lstrip("0")), "")
            own = dict(section(by_layer, key))
        elif settings.get("global_head_dim") and self.layer_type(layer) == GLOBAL:
            own = {"head_dim": settings["global_head_dim"]}
            if settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads"):
                own["num_key_value_heads"] = settings["num_global_key_value_heads"]
        return replace(self, settings={**settings, **own})

    def key_layer(self, layer: int) -> int | None:
        """The layer whose keys `layer` reads, or `None` if it is an earlier one, but unknown."""
        key = "num_kv_shared_layers"
        if not self.family or key not in self.family.defaults or not self.settings[key]:
            return layer
        own = self.layer_count() - self.count(key)
        if layer < own:
            return layer
        kind = self.layer_type(layer)
        return next((i for i in reversed(range(own)) if kind and self.layer_type(i) == kind), None)

    def head_dim(self) -> int:
        if self.settings.get("head_dim") is not None:
            return self.count("head_dim")
        return count("head_dim", self.count("hidden_size") // self.count("num_attention_heads"))

    def eps(self) -> float:
        for key in ("norm_eps", "rms_norm_eps"):  # the first is LFM2's name
            if self.settings.get(key) is not None:
                return number(key, self.settings[key], "non-negative")
        raise UnknownSettingError("the settings lack rms_norm_eps")

    def query_scale(self, head_dim: int) -> float:
        family, key = self.known_family(), "query_pre_attn_scalar"
        if key in family.defaults:
            return number(key, self.settings[key], "positive") ** -0.5
        return family.query_scale or head_dim**-0.5

    def has_rope(self, layer_type: str | None) -> bool:
        if not self.family or layer_type == LOCAL:
            return True
        return rope_families.FAMILIES[str(self.name)].turns_global_layers(self.settings)

    def rope(self, layer_type: str | None, head_dim: int) -> Rope | None:
        """At the model's full length. A layer of unknown type gets the global layers' RoPE."""
        if layer_type and not self.has_rope(layer_type):
            return None
        try:
            rope = Rope.from_config(*self._rope_arguments(layer_type, head_dim))
            rotated_channels(rope, head_dim)
        except (TypeError, ValueError) as error:
            raise UnknownSettingError(f"its RoPE is not known: {error}") from None
        return rope

    def rope_parameters(self, layer_type: str, head_dim: int) -> Mapping[str, Any]:
        """Those that `rope` is made from, in the current spelling."""
        return rope_parameters(*self._rope_arguments(layer_type, head_dim))[0].values

    def with_base(self, base: float, layer_type: str, head_dim: int) -> "Architecture":
        """A model whose layers all have that type's RoPE, but for its base."""
        parameters = {**self.rope_parameters(layer_type, head_dim), "rope_theta": base}
        rope = {"rope_parameters": dict.fromkeys((GLOBAL, LOCAL), parameters), "rope_scaling": None}
        return replace(self, settings={**self.settings, **rope})

    def _rope_arguments(
        self, layer_type: str | None, head_dim: int
    ) -> tuple[dict[str, Any], str, int | None]:
        """Of `Rope.from_config`. Of an unknown family, only the keys that all share are read."""
        keys = (*_ROPE_KEYS, "rotary_dim", "sliding_window") if self.family else _ROPE_KEYS
        config = {key: self.settings[key] for key in keys if key in self.settings}
        config["model_type"] = self.family and self.name
        config["head_dim"] = config["global_head_dim"] = head_dim
        length = config.get(key := "max_position_embeddings") and self.count(key)
        return config, LOCAL if layer_type == LOCAL else GLOBAL, length or None


def frequencies_of(rope: Rope | None, head_dim: int) -> Array:
    """Each pair's angle per position."""
    if rope is None:
        return np.zeros(0)
    pairs = rotated_channels(rope, head_dim) // 2
    found = np.array(rope.frequencies or rope.base ** -(np.arange(pairs) / pairs)) / rope.factor
    return np.where(found < _STILL, 0, found)


def architecture_of(config: Mapping[str, Any], default_type: str | None = None) -> Architecture:
    text = section(config, "text_config")
    name = text.get("model_type") or config.get("model_type") or default_type
    name = None if name is None else str(name).removesuffix("_text")
    given = dict(text or config)
    if name not in FAMILIES:
        return Architecture(name, None, None, given)
    family = FAMILIES[name]
    # Only a key that is left out takes its default: a null says that there is no such setting.
    defaults = {**rope_families.FAMILIES[name].defaults, **family.defaults}
    if "rope_scaling" in given:
        defaults.pop("rope_parameters", None)
    return Architecture(name, family, family.offset, defaults | given)
