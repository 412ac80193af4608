"""The layers that a Gemma 3 `config.json` describes."""

import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from .._spec.description import Description
from .._spec.layer_keys import GLOBAL, LOCAL, Config, Layer
from .._spec.model_config import read_model
from .._spec.settings import LayerConfig
from .._util.texts import read_json, section
from .._util.values import file_path

_MAX_BYTES = 4 << 20
# What transformers takes for a key that is left out, and is no part of the stage.
_DEFAULTS = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_DEFAULTS |= {"sliding_window": 4096, "sliding_window_pattern": 6}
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
    with config_in(file_path("path", path)) as config:
        _honour(config)
        if not looks_like_gemma(config):
            raise ValueError("it has none of Gemma 3's settings, such as hidden_size")
        model = read_model(config, "gemma3")
        model = replace(model, values=_DEFAULTS | dict(model.values))
        layers, listed = model.layer_count(), Layer(model.values).listed("layer_types")
        if len(listed) not in (0, layers) or not layers:
            raise ValueError(
                f"layer_types must list num_hidden_layers = {layers} types, but got {len(listed)}"
            )
        return tuple(_layer(Description(model, index)) for index in range(layers))


@contextmanager
def config_in(path: Path) -> Iterator[Config]:
    """Of a file or its folder. An error about a setting then names the file."""
    file = path / "config.json" if path.is_dir() else path
    config = read_json(file, _MAX_BYTES)
    try:
        yield config
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def looks_like_gemma(config: Config) -> bool:
    text, usual = section(config, "text_config") or config, read_model({}, "gemma3").values
    return text.get("model_type") == "gemma3_text" or bool(text.keys() & {*_DEFAULTS, *usual})


def _layer(stage: Description) -> LayerConfig:
    layer, rope, cap = stage.layer, stage.rope_parameters, "attn_logit_softcapping"
    assert rope
    _honour(layer.values)
    _honour({"layer_types": layer.entry("layer_types")}, {"layer_types": (GLOBAL, LOCAL)})
    _honour(rope.values, {"rope_type": ("default", "linear")} | _FIXED, f"{rope.name}.")
    if rope.values["rope_type"] != "linear" and rope.values.get("factor") not in (None, 1):
        raise ValueError(f"{rope.name}.factor would have no effect, as rope_type is not 'linear'")
    return replace(
        stage.layer_config(),
        embed_dim=layer.count("hidden_size"),
        hidden_dim=layer.count("intermediate_size"),
        window=layer.count("sliding_window") if layer.local else None,
        soft_cap=None if layer.get(cap) is None else layer.number(cap),
        block_eps=stage.eps,
    )


def _honour(values: Config, fixed: Config = _FIXED, within: str = "") -> None:
    for key, allowed in fixed.items():
        if values.get(key) not in (None, *allowed):
            raise ValueError(
                f"{within}{key} is {reprlib.repr(values[key])}, but the layers can honour only "
                f"{' or '.join(map(repr, allowed))}"
            )
