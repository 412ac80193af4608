"""What llama.cpp runs, given a GGUF file's header. A key that its code does not read is dropped."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._spec.families import FAMILIES, Family, Gguf
from ..._spec.family_rules import alternating
from ..._spec.layer_keys import GLOBAL, HEADS, KV_HEADS, LAYERS, LOCAL, Config, Layer
from ..._spec.model_config import UNKNOWN_FAMILY, Model
from ..._spec.rope_scaling import Fields, Parameters
from .tensors import Tensor

_KNOWN = {arch.name: (name, arch) for name in reversed(FAMILIES) for arch in FAMILIES[name].gguf}
_PATTERN, _SHARED = "attention.sliding_window_pattern", "attention.shared_kv_layers"
_KV_COUNT, _SECTIONS = "attention.head_count_kv", "rope.dimension_sections"
_KEY_LENGTH, _CHANNELS = "attention.key_length", "rope.dimension_count"
_FREQS, _ALPHA = "rope_freqs.weight", "rope.scaling.alpha"
_BETAS = {key: f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow")}
_READ_BY_SOME = ("rope_freqs", "attention.rope_pattern", _SHARED, _ALPHA, *_BETAS.values())


def from_gguf(metadata: Config, tensors: Sequence[Tensor]) -> Model:
    """llama.cpp multiplies by the stored weight, so its converter adds any offset."""
    theirs = str(metadata.get("general.architecture", "an unnamed architecture"))
    name, arch = _KNOWN.get(theirs, (theirs, Gguf(theirs, reads=_READ_BY_SOME)))
    family = FAMILIES[name] if theirs in _KNOWN else UNKNOWN_FAMILY
    keys = {k.removeprefix(f"{theirs}."): x for k, x in metadata.items() if k.startswith(theirs)}
    keys |= {t.name.removesuffix(".weight"): t.values() for t in tensors if t.name == _FREQS}
    keys = {key: x for key, x in keys.items() if key in arch.reads or key not in _READ_BY_SOME}
    drafts = keys["num_nextn_predict_layers"] = keys.get("nextn_predict_layers", 0)
    keys[LAYERS] = keys.get("block_count", drafts) - drafts or None
    normed = any(tensor.name.endswith("attn_q_norm.weight") for tensor in tensors)
    keys |= {"use_qk_norm": normed, "qk_layernorm": normed, **arch.fixed(Layer(keys))}
    if arch.needs_window and not keys.get("attention.sliding_window"):
        arch, keys["sliding_window"] = arch._replace(period=0), None
    alternate = family.layout is alternating
    rules: dict[str, Any] = {"offset": 0.0, "partial": True, "scales_global": False, "defaults": {}}
    rules |= {"layer_type": partial(_layer_type, arch.period, family), "ends_global": False}
    rules |= {"own": partial(_own_keys, arch), "layout": partial(_layout, alternate)}
    rules["eps"] = f"attention.layer_norm{'_rms' * (family.eps != 'layer_norm_eps')}_epsilon"
    if "attention.rope_pattern" in keys:
        rules["rotates"] = lambda layer: layer.entry("attention.rope_pattern")
    # llama.cpp loads no file that lacks its sections, or its grouped queries' number of key heads.
    needed = {"kv_heads": _KV_COUNT}
    if alternate and _SECTIONS not in keys:
        needed |= {"rope_axes": _SECTIONS, "rotary_dim": _CHANNELS}
    unknown = tuple(setting for setting, key in needed.items() if key not in keys)
    if not alternate and _SECTIONS not in arch.reads:
        keys.pop(_SECTIONS, None)
    name = "olmo3" if name == "olmo2" and arch.period else name
    return Model(name, replace(family, **rules), keys, unknown=unknown)


def _one(layer: Layer, key: str) -> Any:
    """A key holds one value for all layers, or one for each."""
    return layer.entry(key) if isinstance(layer.get(key), list) else layer.get(key)


def _layer_type(period: int, family: Family, layer: Layer) -> str:
    if (recurrent := _one(layer, "attention.recurrent_layers")) or _one(layer, _KV_COUNT) == 0:
        return "linear_attention"
    if not period:
        usual = family.layer_type(layer)
        return GLOBAL if usual == LOCAL or recurrent is not None else usual
    if isinstance(run := layer.get(_PATTERN, abs(period)), list):
        return LOCAL if layer.entry(_PATTERN) else GLOBAL
    return LOCAL if not run or (layer.index + (period > 0)) % run else GLOBAL


def _own_keys(arch: Gguf, layer: Layer) -> Config:
    """The layer's settings, by the keys of a config.json."""
    if (heads := _one(layer, "attention.head_count")) == 0:
        return {}
    own = {HEADS: heads, KV_HEADS: _one(layer, _KV_COUNT)}
    own |= {"hidden_size": layer.get("embedding_length"), "head_dim": layer.get(_KEY_LENGTH)}
    d, base = Layer(own).head_dim, layer.get("rope.freq_base", 1e4)
    channels, local = layer.get(_CHANNELS, d), arch.local if layer.local else "same"
    if layer.local:
        d, channels = layer.get(f"{_KEY_LENGTH}_swa", d), layer.get(f"{_CHANNELS}_swa", channels)
        if local == "own" or "rope.freq_base_swa" in arch.reads:
            base = layer.get("rope.freq_base_swa", 1e4 if local == "own" else base)
    base *= (layer.get(_ALPHA) or 1) ** (d / max(d - 2, 1))
    # The share is rounded up, since the channels are found from it by rounding down.
    rope = {"rope_theta": base, "partial_rotary_factor": (channels + (channels < d) / 1e6) / d}
    rope["attn_factor"] = None if local == "plain" else layer.get("rope.scaling.attn_factor")
    own |= {"head_dim": d, "rope_parameters": rope | (_scaling(layer) if local == "same" else {})}
    if (shared := layer.get(_SHARED)) and layer.index >= layer.count("block_count") - shared:
        own["key_layer"] = layer.count("block_count") - shared - 1 - layer.local
    return own | {"max_position_embeddings": layer.get("context_length")}


def _scaling(layer: Layer) -> Fields:
    rope_type, divisors = layer.get("rope.scaling.type", "linear"), layer.get("rope_freqs")
    factor = layer.get("rope.scaling.factor", layer.get("rope.scale_linear")) or 1
    if rope_type == "none" or (factor == 1 and rope_type in ("linear", "yarn")):
        return {"divisors": divisors}
    found = {"rope_type": rope_type, "factor": factor, "divisors": divisors}
    length = layer.get("rope.scaling.original_context_length") or None
    yarn = {key: layer.get(theirs) for key, theirs in _BETAS.items()}
    return found | yarn | {"original_max_position_embeddings": length}


def _layout(alternate: bool, p: Parameters, fields: Fields) -> Fields:
    found: Fields = {"magnitude": fields.get("magnitude", 1) * p.positive("attn_factor", 1)}
    frequencies = p.frequencies(fields)
    if (divisors := p.values.get("divisors")) is not None:  # as for Llama 3's and proportional RoPE
        found["frequencies"] = frequencies / divisors[: len(frequencies)]
    if (sizes := np.broadcast_to(np.array(p.layer.get(_SECTIONS, 0), int), 4)).any():
        place = np.arange(len(frequencies)) % sizes.sum()
        # What is left over gets a fourth position. No file spares Qwen3-VL's last pairs that.
        rest = 0 if sizes[:3].sum() == len(frequencies) else 3
        axes = np.where(place < 3 * sizes[place % 3], place % 3, rest)
        axes = axes if alternate else np.searchsorted(sizes.cumsum(), place, "right")
        backwards = p.layer.get("rope.section_order") == "zyxt"
        found["axes"] = np.take([3, 1, 2, 0], axes) if backwards else axes
    return found
