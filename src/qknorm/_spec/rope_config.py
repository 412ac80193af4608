"""Finding a layer's RoPE in a transformers config, in the older spelling or the current one."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace

from .._util.texts import section
from .._util.values import choice, count
from .families import FAMILIES, Family
from .layer_keys import CHUNKED, CROSS, GLOBAL, LAYERS, LOCAL, Config, Layer
from .model_config import UNKNOWN_FAMILY, Model, read_model
from .rope_scaling import ROPE_TYPES, Fields, Parameters, stretched_base

_LOCAL_BASE, _SHARE = "rope_local_base_freq", "partial_rotary_factor"
_USUAL_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", _LOCAL_BASE, _SHARE)


def rope_fields(config: object, layer_type: str | int | None, length: int | None) -> Fields:
    """The arguments of the `Rope` that `Rope.from_config` returns."""
    length = None if length is None else count("length", length)
    model = read_model(config)
    if model.family is UNKNOWN_FAMILY:
        model = _without_a_family(model)
    layers = _chosen_layers(model, layer_type)
    found = [rope_parameters(model.family, layer, length) for layer in layers]
    if len({repr(p and (p.values, p.layer.get("head_dim"))) for p in found}) > 1:
        types = " or ".join(map(repr, sorted({layer.type for layer in layers})))
        advice = f"such as {types}" if " or " in types else "as the number of a layer"
        raise ValueError(f"the config's layers differ in their RoPE: pass layer_type, {advice}")
    if found[0] is None:
        which = f"layer {layer_type}" if type(layer_type) is int else f"{layers[0].type} layers"
        raise ValueError(f"the config gives its {which} no RoPE: use rope=None there")
    return fields_of(model.family, found[0])


def _without_a_family(model: Model) -> Model:
    if model.name:
        raise ValueError(
            f"the RoPE of model_type {reprlib.repr(model.name)} is not known: if it rotates heads "
            "as Llama does, pass a dict of the config without model_type; if not, build a Rope "
            "or a RopeTable as its modeling code does"
        )
    config = model.values
    strange = [key for key in config if re.search("rope|rotary|^factor$", str(key))]
    strange = [key for key in strange if key not in _USUAL_KEYS and config[key] is not None]
    for name in _USUAL_KEYS[:2]:  # and in their sections for each layer type
        strange += re.findall(r"'(\w*rope_(?:section|inter)\w*|alpha)':", repr(config.get(name)))
    if strange:
        raise ValueError(
            f"the config has {reprlib.repr(strange[0])}, but no model_type to say what it means: "
            "pass a model's whole config"
        )
    gemma = FAMILIES["gemma3"]
    older: Fields = {"own": gemma.own, "scales_global": True} if _LOCAL_BASE in config else {}
    family = replace(UNKNOWN_FAMILY, layer_type=gemma.layer_type, **older)
    return replace(model, family=family, values={**config, LAYERS: None})


def _chosen_layers(model: Model, given: str | int | None) -> list[Layer]:
    if type(given) is int:
        if count("layer_type", given, least=0) >= (model.layer_count() or given + 1):
            raise ValueError(f"layer_type is {given}, but there are {model.layer_count()} layers")
        return [model.layer(given)]
    layers = [layer for layer in model.attention_layers() if layer.type != CROSS]
    if given is not None:
        types = {GLOBAL, LOCAL, CHUNKED, *(layer.type for layer in layers)}
        given = choice("layer_type", given, tuple(sorted(types)))
    return [x for x in layers if given in (None, x.type)] or [model.layer(-1, given or GLOBAL)]


def rope_parameters(family: Family, layer: Layer, length: int | None) -> Parameters | None:
    """What the config says of a layer's RoPE, before any frequency is worked out."""
    if not (sections := _sections(family, layer)) or not family.rotates(layer):
        return None
    values: Fields = {"rope_type": "default", "mrope_section": family.sections}
    values |= {key: layer.get(key) and layer.number(key) for key in ("rope_theta", _SHARE)}
    for part in sections.values():
        rope_type = part.get("rope_type") or part.get("type") or values["rope_type"]
        values |= {family.renamed.get(key, key): value for key, value in part.items()}
        values["rope_type"] = family.renamed.get(str(rope_type), rope_type)
    if values["rope_theta"] is None:
        raise ValueError(f"the config gives no rope_theta for its {layer.type} layers")
    p = Parameters(list(sections)[-1], values, layer, length)
    if f"rope_parameters.{layer.type}" not in sections:
        if trained_length := layer.get(key := "original_max_position_embeddings"):
            values[key] = trained_length
    elif values["rope_type"] == "yarn" and values.get("truncate") is False:
        raise ValueError(
            f"{p.name}.truncate is false, which transformers 5 ignores for a layer type: remove "
            "it, or give the model's own tables to RopeTable.from_full"
        )
    if family.alpha and values["rope_type"] == "dynamic" and values.get("alpha"):
        values |= {"rope_type": "default", "rope_theta": stretched_base(p, p.positive("alpha"))}
    return p


def _sections(family: Family, layer: Layer) -> dict[str, Config]:
    """The objects that hold the layer's parameters, by name. A later one overrides."""
    current, older = (section(layer.values, key) for key in _USUAL_KEYS[:2])
    nested, usually_nested = (
        any(isinstance(part, Mapping | None) and "_attention" in key for key, part in x.items())
        for x in (current, section(family.defaults, "rope_parameters"))
    )
    if not (nested or usually_nested or family.scales_global):
        if current and older and current != older:
            raise ValueError("the config's rope_parameters and rope_scaling differ: keep only one")
        return {"rope_scaling": older} if older else {"rope_parameters": current}
    # transformers reads no key that stands beside the layer types.
    if not nested and (keys := [key for key in current if current[key] not in (None, "default")]):
        raise ValueError(
            f"a key of rope_parameters is {reprlib.repr(keys[0])}, but must be a layer type, "
            f"such as {GLOBAL!r}"
        )
    sections = {f"rope_parameters.{layer.type}": section(current, layer.type)}
    if older and older != current:
        if not family.scales_global:
            raise ValueError("rope_scaling names no layer type: move it into rope_parameters")
        sections |= {} if layer.local else {"rope_scaling": older}
    return sections if family.scales_global or current.get(layer.type) is not None else {}


def fields_of(family: Family, p: Parameters) -> Fields:
    rope_type = choice(f"{p.name}.rope_type", p.values["rope_type"], tuple(ROPE_TYPES))
    if rope_type == "default" and p.share != 1 and not family.partial:
        raise ValueError(
            f"partial_rotary_factor is {p.share}, but this model_type rotates the whole head all "
            "the same: remove one of the two"
        )
    try:
        fields = {"base": p.base, "interleaved": family.interleaved} | ROPE_TYPES[rope_type](p)
        fields |= family.layout(p, fields)
    except ArithmeticError as error:
        raise ValueError(f"{p.name} gives no {rope_type} frequencies: {error}") from None
    if fields.get("frequencies") is None:
        return {"rotary_dim": None if p.share == 1 else p.rotary_dim} | fields
    return {key: x for key, x in fields.items() if key != "base"}
