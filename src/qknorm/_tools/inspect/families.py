"""What llama.cpp's and MLX's converters make of each family."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..._layers.architecture import Architecture, architecture_of
from ..._layers.families import FAMILIES, Family
from ..._spec import rope_families
from ..._spec.rope_config import GLOBAL, LOCAL
from .tensors import Tensor

# llama.cpp has no flex_olmo, and calls olmo3 olmo2.
_GGUF_NAMES = {name.replace("_", ""): name for name in FAMILIES if name != "flex_olmo"}
_GGUF_NAMES |= {"gemma-embedding": "gemma3", "minimax-m2": "minimax_m2"}
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window_pattern": "attention.sliding_window_pattern",
}
_GGUF_SCALING_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_GGUF_BASE = 10_000.0  # what llama.cpp takes for a base that is left out
# The families whose local layers are never scaled, and their base if it is not the global one.
_UNSCALED_LOCAL_LAYERS = {"gemma3": 1e4, "gemma3n": 1e4, "gemma4": 1e4, "olmo3": None}


def from_safetensors(config: Mapping[str, Any], tensors: Sequence[Tensor]) -> Architecture:
    """MLX adds the hybrid Qwens' 1 to their weights, as it moves their convolutions' axes."""
    found = architecture_of(config)
    shapes = (t.shape for t in tensors if t.name.endswith("conv1d.weight") and len(t.shape) == 3)
    if found.family and found.family.hybrid and any(s[2] == 1 and s[1] > 1 for s in shapes):
        return replace(found, offset=0.0)
    return found


def from_gguf(metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> Architecture:
    """llama.cpp multiplies by the stored weight, so its converter adds any offset."""
    theirs = str(metadata.get("general.architecture", "an unnamed architecture"))
    keys = {key.removeprefix(f"{theirs}."): value for key, value in metadata.items()}
    name = _GGUF_NAMES.get(theirs, theirs)
    if name == "olmo2" and keys.get("attention.sliding_window"):
        name = "olmo3"
    family = FAMILIES[name] if theirs in _GGUF_NAMES else None
    settings = _gguf_settings(keys, family)
    settings["use_qk_norm"] = any(t.name.endswith("attn_q_norm.weight") for t in tensors)
    found = Architecture(name, family, 0.0, settings, has_base="rope.freq_base" in keys)
    if settings["num_nextn_predict_layers"]:  # the count of blocks includes the draft head's
        drafts = found.count("num_nextn_predict_layers")
        settings["num_hidden_layers"] = found.count("num_hidden_layers") - drafts or None
    if theirs == "gemma3" and found.layer_count() == 62:  # the file has no scale: llama.cpp's rule
        heads = found.count("num_attention_heads")
        settings["query_pre_attn_scalar"] = found.count("hidden_size") // heads
    elif name == "gemma3":
        settings["query_pre_attn_scalar"] = found.head_dim()
    settings["rope_parameters"] = _gguf_rope(found, keys, tensors)
    return found


def _gguf_settings(keys: Mapping[str, Any], family: Family | None) -> dict[str, Any]:
    """All but RoPE's, by the keys of a config.json."""
    settings = {ours: keys.get(key) for ours, key in _GGUF_KEYS.items()}
    if isinstance(pattern := settings["sliding_window_pattern"], np.ndarray):
        settings["layer_types"] = [LOCAL if local else GLOBAL for local in pattern]
    elif pattern is None and family and settings["sliding_window"]:
        settings["sliding_window_pattern"] = family.defaults.get("sliding_window_pattern")
    # Any other value for each layer says nothing of the model as a whole.
    return {key: None if isinstance(x, np.ndarray) else x for key, x in settings.items()}


def _gguf_rope(
    found: Architecture, keys: Mapping[str, Any], tensors: Sequence[Tensor]
) -> dict[str, Any]:
    """As `rope_parameters`."""
    name = str(found.name)
    plain = {"rope_theta": keys.get("rope.freq_base", _GGUF_BASE)}
    if not found.family or rope_families.FAMILIES[name].partial:
        with suppress(KeyError, TypeError, ValueError):  # then the family's own share holds
            plain["partial_rotary_factor"] = keys["rope.dimension_count"] / found.head_dim()
    scaled = plain | _gguf_scaling(keys, tensors)
    if name not in _UNSCALED_LOCAL_LAYERS:
        return scaled
    local_base = _UNSCALED_LOCAL_LAYERS[name] or plain["rope_theta"]
    return {GLOBAL: scaled, LOCAL: {"rope_theta": keys.get("rope.freq_base_swa", local_base)}}


def _gguf_scaling(keys: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Any]:
    found = {ours: keys.get(f"rope.scaling.{key}") for ours, key in _GGUF_SCALING_KEYS.items()}
    found = {key: value for key, value in found.items() if value is not None}
    kind = str(keys.get("rope.scaling.type", "linear"))  # as llama.cpp takes it
    scales = kind != "none" and (kind != "linear" or "factor" in found)
    divisors = next((t.values().tolist() for t in tensors if t.name == "rope_freqs.weight"), None)
    if divisors is None:
        return found | {"rope_type": kind} if scales else {}
    # Llama 3's and proportional RoPE are stored in longrope's form: a divisor for each pair.
    return {
        "rope_type": f"{kind} with rope_freqs" if scales else "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "attention_factor": 1,
    }
