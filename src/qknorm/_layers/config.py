"""The layers that a Gemma 3 `config.json` describes."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._spec import rope_families
from .._spec.rope_config import GLOBAL, LOCAL, sections_of
from .._spec.settings import LayerConfig, Norm, Rope
from .._util.texts import count_in, read_json, section
from .._util.values import file_path, number, type_name
from .families import FAMILIES, layer_count_in

_MAX_BYTES = 4 << 20
_ROPE = rope_families.FAMILIES["gemma3"]

# What transformers takes for a key that is left out.
_DEFAULTS = {
    **{key: value for key, value in _ROPE.defaults.items() if value is not None},
    **FAMILIES["gemma3"].defaults,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
}
# Settings that the layers have no choice in, and the values that agree with them.
_FIXED = {
    "model_type": ("gemma3_text", "gemma3"),
    "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
    "attention_bias": (False,),
    "attention_dropout": (0,),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
}


def load_config(path: str | os.PathLike[str]) -> tuple[LayerConfig, ...]:
    """The layers of a Gemma 3 model, from its `config.json` or the folder that holds it.

    Raises:
        ValueError: The file is not such a config, or has a setting that the layers cannot honour.
        OSError: The file cannot be read.
    """
    config, file = read_config(file_path("path", path))
    try:
        _check_fixed(config)
        if not looks_like_gemma(config):
            raise ValueError(
                "it has none of Gemma 3's settings, such as hidden_size or text_config"
            )
        return _layers(section(config, "text_config") or config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def read_config(path: Path) -> tuple[dict[str, Any], Path]:
    """And the file that held it, since `path` may be its folder."""
    file = path / "config.json" if path.is_dir() else path
    return read_json(file, _MAX_BYTES), file


def looks_like_gemma(config: Mapping[str, Any]) -> bool:
    text = section(config, "text_config") or config
    return text.get("model_type") == "gemma3_text" or bool(text.keys() & _DEFAULTS.keys())


def _layers(given: Mapping[str, Any]) -> tuple[LayerConfig, ...]:
    _check_fixed(given)
    config = {**_DEFAULTS, **given}
    eps = number("rms_norm_eps", config["rms_norm_eps"], "non-negative")
    scalar = number("query_pre_attn_scalar", config["query_pre_attn_scalar"], "positive")
    cap = config.get("attn_logit_softcapping")

    def layer(kind: str) -> LayerConfig:
        return LayerConfig(
            embed_dim=count_in(config, "hidden_size"),
            hidden_dim=count_in(config, "intermediate_size"),
            num_heads=count_in(config, "num_attention_heads"),
            num_kv_heads=count_in(config, "num_key_value_heads"),
            head_dim=count_in(config, "head_dim"),
            query_scale=scalar**-0.5,
            rope=_rope(config, kind),
            window=count_in(config, "sliding_window") if kind == LOCAL else None,
            soft_cap=None if cap is None else number("attn_logit_softcapping", cap, "positive"),
            norm=Norm(eps=eps),
            block_eps=eps,
        )

    kinds = _layer_types(config)
    layers = {kind: layer(kind) for kind in sorted(set(kinds))}
    return tuple(layers[kind] for kind in kinds)


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    layers, kinds = layer_count_in(config), config.get("layer_types")
    if kinds is None:
        pattern = count_in(config, "sliding_window_pattern")
        return [LOCAL if (i + 1) % pattern else GLOBAL for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        got = f"{len(kinds)} entries" if isinstance(kinds, list) else type_name(kinds)
        raise ValueError(f"layer_types must list num_hidden_layers = {layers} kinds, but got {got}")
    for kind in kinds:
        _honour("layer_types", kind, (GLOBAL, LOCAL))
    return kinds


def _rope(config: Mapping[str, Any], kind: str) -> Rope:
    rope_type = "default"
    for name, part in sections_of(config, _ROPE, kind).items():
        _check_fixed(part)
        rope_type = part.get("rope_type", part.get("type", rope_type))
        _honour(f"{name}.rope_type", rope_type, ("default", "linear"))
        if rope_type != "linear" and part.get("factor") not in (None, 1):
            raise ValueError(f"{name}.factor would have no effect, since rope_type is not 'linear'")
    return Rope.from_config({**config, "model_type": "gemma3"}, kind)


def _check_fixed(config: Mapping[str, Any]) -> None:
    for key, allowed in _FIXED.items():
        if config.get(key) is not None:
            _honour(key, config[key], allowed)


def _honour(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(
            f"{name} is {reprlib.repr(value)}, but the layers can honour only "
            f"{' or '.join(map(repr, allowed))}"
        )
