"""The rules in the table of families that are too long for a row. Each is asked of one layer."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.texts import section
from .layer_keys import GLOBAL, HEADS, KV_HEADS, LAYERS, LOCAL, Config, Layer
from .rope_scaling import Fields, Parameters, unscaled


def every(
    period: int, key: str = "", others: str = LOCAL, last: str = GLOBAL
) -> Callable[[Layer], str]:
    """The type of a layer, in runs of `period` or of what `key` gives: a number, or as LLLG."""

    def layer_type(layer: Layer) -> str:
        run = len(given) if isinstance(given := layer.get(key), str) else layer.count(key, period)
        return others if (layer.index + 1) % (run or period) else last

    return layer_type


def cycle(*types: str) -> Callable[[Layer], str]:
    return lambda layer: types[layer.index % len(types)]


def from_the_end(layer: Layer) -> int:
    return layer.get(LAYERS, 0) - 1 - layer.index


def norm(switch: str = "", **fields: Any) -> Callable[[Layer], Config | None]:
    """A `Norm` with these fields, if the key `switch` does not disable it."""
    return lambda layer: fields if not switch or layer.get(switch) else None


def local_or_no_window(layer: Layer) -> bool:
    return layer.local or layer.values.get("sliding_window", True) is None


def pre_attn_scalar(layer: Layer) -> float:
    key = "query_pre_attn_scalar"
    return (layer.number(key) if key in layer.values else layer.head_dim) ** -0.5


def local_base(layer: Layer) -> Config:
    key = "rope_local_base_freq"
    return {"rope_theta": layer.get(key) and layer.number(key)} if layer.local else {}


def _width_per_head(gguf: Layer) -> int:
    return gguf.count("embedding_length") // gguf.count("attention.head_count")


def gemma3_gguf(layer: Layer) -> Config:
    """The file has no query scale, so llama.cpp knows the 27B model by its depth."""
    deep = layer.get("block_count") == 62
    return {"query_pre_attn_scalar": _width_per_head(layer)} if deep else {}


def gemma4(layer: Layer) -> Config:
    if layer.local or layer.get("per_layer_config") is not None:
        return {}
    heads = layer.get("attention_k_eq_v") and layer.get("num_global_key_value_heads")
    return {KV_HEADS: heads or layer.get(KV_HEADS), "head_dim": layer.get("global_head_dim")}


def llama4_rotates(layer: Layer) -> bool:
    if layer.index < 0:
        return layer.type != GLOBAL
    return bool(layer.entry("no_rope_layers", every(4, "no_rope_layer_interval")(layer) != GLOBAL))


def llama4(layer: Layer) -> Config:
    """A layer without RoPE is described up to `floor_scale`, where its scale starts to rise."""
    steady = llama4_rotates(layer) or not layer.get("attn_temperature_tuning", True)
    return {} if steady else {"max_position_embeddings": layer.count("floor_scale", 8192) - 1}


def llama4_gguf(layer: Layer) -> Config:
    chunked = layer.get("attention.sliding_window") != 0
    keys = {"attention.sliding_window": chunked, "use_qk_norm": layer.get("expert_count") != 128}
    return keys | {"no_rope_layer_interval": 4 if chunked else layer.get("block_count")}


def minimax(layer: Layer) -> Config:
    share = layer.count("rotary_dim", layer.head_dim) / layer.head_dim
    return {"partial_rotary_factor": layer.get("partial_rotary_factor", share)}


def inkling_type(layer: Layer) -> str:
    given = layer.get("local_layer_ids")
    local = (layer.index + 1) % 6 if given is None else layer.index in given
    return "hybrid_sliding" if local else "hybrid"


def inkling(layer: Layer) -> Config:
    sizes = {HEADS: 64, KV_HEADS: 16, "head_dim": 128}
    return {key: layer.get(f"swa_{key}", n) for key, n in sizes.items() if layer.local}


def kolibri(layer: Layer) -> Config:
    """Each fifth layer reads the keys of one of its like."""
    usual = [0, 0, 0, 3, 4, 5, 5, 5, 5, 0]
    full = [i for i, x in enumerate(layer.listed("layer_types")) if x != LOCAL] or range(4, 50, 5)
    source = dict(zip(full, (full[i] for i in usual), strict=False)).get(layer.index)
    return {"key_layer": layer.entry("kv_source_layers", source)}


def laguna(layer: Layer) -> Config:
    """A share outside the layer types counts only where the global layers' RoPE is scaled."""
    full = section(section(layer.values, "rope_parameters"), GLOBAL)
    plain = full.get("rope_type", full.get("type", "default")) == "default"
    own = {HEADS: layer.entry(f"{HEADS}_per_layer", layer.get(HEADS))}
    return own | {"partial_rotary_factor": None} if plain else own


def molmo2(layer: Layer) -> Config:
    if layer.get(key := "rope_scaling_layers") is None or layer.index in layer.listed(key):
        return {}
    given = section(layer.values, "rope_scaling") or section(layer.values, "rope_parameters")
    return {"rope_scaling": None, "rope_parameters": {**given, "rope_type": "default"}}


def step3(layer: Layer) -> Config:
    """Where a list has an entry for each layer, the first layer of a type stands for them all."""
    types = layer.listed("layer_types")
    first = replace(layer, index=types.index(layer.type) if layer.type in types else 0)
    heads = section(layer.values, "attention_other_setting").get(HEADS)
    own = {
        "query_pre_attn_scalar": layer.get("query_pre_attn_scalar", layer.head_dim),
        "rope_theta": isinstance(layer.get("rope_theta"), list) and first.entry("rope_theta"),
        "partial_rotary_factor": first.entry("partial_rotary_factors"),
        HEADS: layer.local and layer.get("num_sliding_attention_heads", heads),
    }
    return {key: value for key, value in own.items() if value}


def step3_gguf(layer: Layer) -> Config:
    """Its global layers rotate half of what the file says."""
    d = layer.get("attention.key_length") or _width_per_head(layer)
    whole = layer.count(key := "rope.dimension_count", d)
    return {key: whole // 2, f"{key}_swa": layer.get(f"{key}_swa", whole)}


# How a family lays its RoPE over a head. Each gives the fields of a `Rope` that it changes.


def _sections(p: Parameters, total: int = 0) -> list[int]:
    """How many pairs each of a token's positions has."""
    shown = reprlib.repr(sizes := p.values["mrope_section"])
    valid = isinstance(sizes, (list, tuple)) and len(sizes) >= 3
    if not valid or not all(isinstance(n, int | float) and n >= 0 and n % 1 == 0 for n in sizes):
        raise ValueError(f"mrope_section must be 3 or more counts, but got {shown}")
    if total and sum(sizes) != total:
        raise ValueError(f"mrope_section is {shown}, but must add up to {total} pairs")
    return [int(n) for n in sizes]


def blocks(p: Parameters, fields: Fields) -> Fields:
    """Time, height and width each have a block of pairs."""
    sizes = _sections(p, len(p.frequencies(fields)))
    return {"axes": np.repeat(np.arange(len(sizes)) % 3, sizes)}


def alternating(p: Parameters, fields: Fields) -> Fields:
    """They alternate until height and width have their share, and time has the rest."""
    sizes, pairs = _sections(p), len(p.frequencies(fields))
    return {"axes": [i % 3 if i < 3 * sizes[i % 3] else 0 for i in range(pairs)]}


def ernie(p: Parameters, fields: Fields) -> Fields:
    height, *rest = _sections(p, p.rotary_dim // 2)
    if rest[:-1] != [height] or not rest[-1] or p.values["rope_type"] != "default":
        raise ValueError("mrope_section must be [n, n, m] for this model_type, with no scaling")
    return {"axes": [1, 2] * height + [0] * rest[-1]}


def hunyuan(p: Parameters, fields: Fields) -> Fields:
    """Its sections are blocks of channels, so only a lone one keeps the pairs together."""
    if np.count_nonzero(sizes := _sections(p, p.rotary_dim // 2)) > 1:
        raise ValueError(
            f"mrope_section {reprlib.repr(sizes)} gives the two channels of a pair different "
            "positions, which no Rope does: give the model's own tables to RopeTable.from_full"
        )
    return {"axes": np.repeat(range(len(sizes)), sizes)}


def rows_and_columns(p: Parameters, fields: Fields) -> Fields:
    return {"axes": np.arange(len(p.frequencies(fields))) % 2}


def axial(p: Parameters, fields: Fields) -> Fields:
    """An image's rows have the first half of the pairs, and its columns the second."""
    half = unscaled(p.base, p.rotary_dim // 2)
    return {"frequencies": np.tile(half, 2), "axes": np.repeat([0, 1], len(half))}
