"""A transformers config: its family, and the keys that hold for each of its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .._util.texts import section
from .._util.values import type_name
from .families import FAMILIES, Family
from .layer_keys import GLOBAL, LAYERS, MAX_LAYERS, Config, Layer

_EVERY_TYPE = 12  # so many layers show each type, where their number is not known
UNKNOWN_FAMILY = Family(partial=True, renamed={"norm_eps": "rms_norm_eps"})


@dataclass(frozen=True)
class Model:
    name: str | None
    family: Family
    values: Config
    part: str = ""  # the key of the config's section that it is, if that is no language model
    unknown: tuple[str, ...] = ()  # settings for which what it says only stands in

    def layer_count(self) -> int:
        """0 if it is not known."""
        whole = Layer(self.values)
        if whole.get(LAYERS) is None:
            return len((whole.listed("layer_types") or whole.listed("no_rope_layers"))[:MAX_LAYERS])
        if (layers := whole.count(LAYERS)) > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is {layers}, but the limit is {MAX_LAYERS}")
        return layers

    def layer_type(self, index: int) -> str:
        if self.family.ends_global and index == self.layer_count() - 1:
            return GLOBAL
        layer = Layer(self.values, index)
        return str(layer.entry("layer_types") or self.family.layer_type(layer))

    def layer(self, index: int = -1, layer_type: str | None = None) -> Layer:
        layer = Layer(self.values, index, layer_type or self.layer_type(index))
        own = {**self.family.own(layer), **self._per_layer.get(str(index).lstrip("0"), {})}
        return replace(layer, values={**self.values, **own})

    def attention_layers(self) -> list[Layer]:
        return [x for x in map(self.layer, range(self.layer_count() or _EVERY_TYPE)) if x.attends]

    @cached_property
    def _per_layer(self) -> dict[str, Config]:
        layers = section(self.values, "per_layer_config")
        return {str(index).lstrip("0"): section(layers, index) for index in layers}


def read_model(config: Any, name: str | None = None) -> Model:
    """The language model of a config or its dict. `name` is for one without a `model_type`."""
    text = config.to_dict() if (complete := hasattr(config, "to_dict")) else config
    if not isinstance(text, Mapping):
        raise TypeError(
            f"config must be a transformers config or its dict, but got {type_name(config)}"
        )
    names = [text.get("model_type")]
    decoder = ["decoder"] if names == ["t5gemma2"] else []
    for key in ("thinker_config", "text_config", *decoder):
        if inner := section(text, key):
            text = inner
            names.append(text.get("model_type"))
    # An outer class that is known fixes its language model's, whatever that calls itself.
    names = [str(given).removesuffix("_text") for given in names if given] or [name]
    name = next((given for given in names if given in FAMILIES), names[-1])
    family = FAMILIES.get(str(name), UNKNOWN_FAMILY)
    # Only a key that is left out takes its default: a null says that there is no such setting.
    values = {**family.defaults, **text}
    values |= {new: text[old] for old, new in family.renamed.items() if text.get(old)}
    if not text.get("rope_parameters") and "rope_parameters" in family.defaults:
        given = complete or text.get("rope_scaling")
        values["rope_parameters"] = None if given else family.defaults["rope_parameters"]
    return Model(name, family, values, "".join(decoder))


def part_with_qk_norm(config: Config, model: Model) -> Model:
    """Its language `model`, or else the first section known to have one, such as a vision tower."""
    sections = sorted(config.items(), reverse=True)  # an encoder before a decoder
    for key, x in () if model.family.norm else sections:
        if isinstance(x, Mapping) and "model_type" in x and (part := read_model(x)).family.norm:
            return replace(part, part=key)
    return model
