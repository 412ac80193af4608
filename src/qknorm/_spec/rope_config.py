"""Finding a layer's RoPE in a transformers config, in the older spelling or the current one."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from .._util.texts import section
from .._util.values import choice, count, number, type_name
from .rope_families import FAMILIES, Family
from .rope_scaling import ROPE_TYPES, Fields, Parameters, ntk_alpha

Config: TypeAlias = Mapping[str, Any]

GLOBAL, LOCAL = "full_attention", "sliding_attention"
_ATTENTION = (GLOBAL, LOCAL, "chunked_attention")
_LOCAL_BASE, _SHARE = "rope_local_base_freq", "partial_rotary_factor"
_USUAL_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", _LOCAL_BASE, _SHARE)
_OWN_TABLES = "give the model's own tables to RopeTable.from_full"


def rope_fields(config: object, layer_type: str | None, length: int | None) -> Fields:
    """The arguments of the `Rope` that `Rope.from_config` returns."""
    parameters, family = rope_parameters(config, layer_type, length)
    name, values = parameters.name, parameters.values
    rope_type = choice(f"{name}.rope_type", values["rope_type"], tuple(ROPE_TYPES))
    if rope_type == "default" and parameters.share != 1 and not family.partial:
        raise ValueError(
            f"partial_rotary_factor is {parameters.share}, but this model_type turns the whole "
            "head all the same: remove one of the two"
        )
    fixed = family.alpha and rope_type == "dynamic" and values.get("alpha")
    try:
        fields = (ntk_alpha if fixed else ROPE_TYPES[rope_type])(parameters)
    except ArithmeticError as error:
        raise ValueError(f"{name} gives no {rope_type} frequencies: {error}") from None
    if family.sections:
        sizes = values.get("mrope_section", family.sections)
        if not isinstance(sizes, (list, tuple)) or [type(n) for n in sizes] != [int] * 3:
            raise ValueError(f"mrope_section must be 3 integers, but got {reprlib.repr(sizes)}")
        pairs = range(len(fields.get("frequencies", ())) or parameters.rotary_dim // 2)
        fields["axes"] = [i % 3 if i < 3 * sizes[i % 3] else 0 for i in pairs]
    return fields | {"interleaved": family.interleaved}


def rope_parameters(
    config: object, layer_type: str | None, length: int | None
) -> tuple[Parameters, Family]:
    """What the config says of one kind of layer, before any frequency is worked out."""
    length = None if length is None else count("length", length)
    text, family = _text_config(config)
    kind = _layer_type(text, family, layer_type)
    return _parameters(_for_layers(text, kind), family, kind, length), family


def _text_config(config: Any) -> tuple[Config, Family]:
    """The language model's settings, with its family's defaults and under the usual keys."""
    whole = config.to_dict() if (complete := hasattr(config, "to_dict")) else config
    if not isinstance(whole, Mapping):
        raise TypeError(
            f"config must be a transformers config or its dict, but got {type_name(config)}"
        )
    text = section(whole, "text_config") or whole
    family = _family(text.get("model_type") or whole.get("model_type"), text)
    text = {family.renamed.get(key, key): value for key, value in text.items()}
    return text if complete else {**family.defaults, **text}, family


def _family(model_type: object, config: Config) -> Family:
    if model_type:
        if family := FAMILIES.get(str(model_type).removesuffix("_text")):
            return family
        raise ValueError(
            f"the RoPE of model_type {reprlib.repr(model_type)} is not known: if it turns heads "
            "as Llama does, pass a dict of the config without model_type; if not, build a Rope "
            "or a RopeTable as its modeling code does"
        )
    strange = [key for key in config if re.search("rope|rotary|^factor$", str(key))]
    strange = [key for key in strange if key not in _USUAL_KEYS and config[key] is not None]
    for name in ("rope_parameters", "rope_scaling"):
        strange += [key for key in section(config, name) if re.search("mrope|^alpha$", str(key))]
    if strange:
        raise ValueError(
            f"the config has {reprlib.repr(strange[0])}, but no model_type to say what it means: "
            "pass a model's whole config"
        )
    return Family(partial=True, local_base=_LOCAL_BASE if _LOCAL_BASE in config else None)


def _is_by_layer_type(config: Config, family: Family) -> bool:
    parts = section(config, "rope_parameters").values()
    return bool(family.local_base) or any(isinstance(part, Mapping) for part in parts)


def _listed_types(config: Config) -> list[Any]:
    listed = config.get("layer_types") or []
    if not isinstance(listed, (list, tuple)):
        raise TypeError(f"layer_types must be a list, but got {type_name(listed)}")
    return list(listed)


def _layer_type(config: Config, family: Family, given: str | None) -> str:
    listed = [kind for kind in _ATTENTION if kind in _listed_types(config)]
    by_type, turns_global = _is_by_layer_type(config, family), family.turns_global_layers(config)
    if given is None:
        if len(listed) != 1 and (by_type or not turns_global):
            raise ValueError(
                "the config has several kinds of layer, each with its own RoPE: pass layer_type, "
                f"such as {' or '.join(map(repr, listed or (GLOBAL, LOCAL)))}"
            )
        given = listed[0] if listed else GLOBAL
    kind = choice("layer_type", given, (GLOBAL, LOCAL) if by_type else tuple(listed or _ATTENTION))
    lacking = by_type and not family.local_base and not section(config["rope_parameters"], kind)
    if lacking or (kind == GLOBAL and not turns_global):
        raise ValueError(f"the config gives its {kind} layers no RoPE: use rope=None for them")
    return kind


def _for_layers(config: Config, kind: str) -> Config:
    """The config with what the layers of this kind have of their own, such as a head size."""
    if config.get("per_layer_config") is None:
        wider = kind == GLOBAL and config.get("global_head_dim")
        return {**config, "head_dim": wider} if wider else config
    layers, kinds = section(config, "per_layer_config"), _listed_types(config)
    own = {str(index).lstrip("0") or "0": section(layers, index) for index in layers}
    found = [own.get(str(i), {}) for i, listed in enumerate(kinds) if listed == kind]
    if own and (not found or any(other != found[0] for other in found)):
        raise ValueError(f"per_layer_config must give one set of settings for the {kind} layers")
    return {**config, **found[0]} if own else config


def sections_of(config: Config, family: Family, kind: str) -> dict[str, Config]:
    """The objects that hold this kind of layer's parameters, by name. A later one overrides."""
    current, older = section(config, "rope_parameters"), section(config, "rope_scaling")
    if not _is_by_layer_type(config, family):
        if current and older and current != older:
            raise ValueError("the config's rope_parameters and rope_scaling differ: keep only one")
        if family.scaled and not (current or older):
            raise ValueError("the config has no rope_parameters, which this model_type needs")
        return {"rope_scaling": older} if older else {"rope_parameters": current}
    for key, value in current.items():
        # Beside the layer types, transformers 5.16 saves two keys that say nothing.
        if not isinstance(value, Mapping | None) and (key, value) != ("rope_type", "default"):
            raise ValueError(
                f"a key of rope_parameters is {reprlib.repr(key)}, but must be a layer type, "
                f"such as {GLOBAL!r}"
            )
    sections = {f"rope_parameters.{kind}": section(current, kind)}
    if older and older != current:
        if not family.local_base:
            raise ValueError("rope_scaling names no layer type: move it into rope_parameters")
        if kind == GLOBAL:
            sections["rope_scaling"] = older
    return sections


def _parameters(config: Config, family: Family, kind: str, length: int | None) -> Parameters:
    base_key = family.local_base if family.local_base and kind == LOCAL else "rope_theta"
    if (base := config.get(base_key)) is not None:
        number(base_key, base, "positive")
    values = {"rope_type": "default", "rope_theta": base, _SHARE: config.get(_SHARE)}
    sections = sections_of(config, family, kind)
    for part in sections.values():
        rope_type = part.get("rope_type") or part.get("type") or values["rope_type"]
        values |= {**part, "rope_type": family.renamed.get(str(rope_type), rope_type)}
    if values["rope_theta"] is None:
        raise ValueError(f"the config gives no rope_theta for its {kind} layers")
    parameters = Parameters(list(sections)[-1], values, config, length)
    if family.reads_rotary_dim and values[_SHARE] is None and config.get("rotary_dim"):
        values[_SHARE] = parameters.count("rotary_dim") / parameters.head_dim
    if _is_by_layer_type(config, family):
        if values["rope_type"] == "yarn" and values.get("truncate") is False:
            raise ValueError(
                f"{parameters.name}.truncate is false, which transformers 5 ignores for a layer "
                f"type: remove it, or {_OWN_TABLES}"
            )
    elif trained_length := config.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = trained_length
    return parameters
