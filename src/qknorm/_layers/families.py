"""The families whose whole query/key stage is known, by `model_type`, for `check` and `inspect`.

What their RoPE is, and their `head_dim`, is in `_spec/rope_families.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .._spec.rope_config import GLOBAL, LOCAL
from .._util.texts import count_in

MAX_LAYERS = 10_000


def layer_count_in(config: Mapping[str, Any]) -> int:
    if (layers := count_in(config, "num_hidden_layers")) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {layers}, but the limit is {MAX_LAYERS}")
    return layers


@dataclass(frozen=True)
class Family:
    """Each has an RMS norm before RoPE, which pairs channel `i` with `i + rotary_dim / 2`."""

    defaults: Mapping[str, Any]  # transformers', for keys that a config.json leaves out
    offset: float = 0.0
    extent: Literal["head", "projection"] = "head"
    query_scale: float | None = None  # None is head_dim ** -0.5
    hybrid: bool = False  # some layers have no attention


def _defaults(eps: float, context: int, **others: Any) -> dict[str, Any]:
    return {"rms_norm_eps": eps, "max_position_embeddings": context, **others}


def _gemma(context: int, pattern: int, **others: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return _defaults(1e-6, context, sliding_window_pattern=pattern, **heads | others)


_GEMMA4_ROPE = {
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    LOCAL: {"rope_theta": 1e4},
}
_APERTUS_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}

FAMILIES = {
    "gemma3": Family(_gemma(131_072, 6, query_pre_attn_scalar=256), offset=1.0),
    "gemma3n": Family(
        _gemma(32_768, 5, num_key_value_heads=2, num_kv_shared_layers=15), query_scale=1.0
    ),
    "gemma4": Family(
        _gemma(131_072, 6, num_kv_shared_layers=0, rope_parameters=_GEMMA4_ROPE), query_scale=1.0
    ),
    **dict.fromkeys(("qwen3", "qwen3_moe"), Family(_defaults(1e-6, 32_768))),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Family(_defaults(1e-6, 128_000))),
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_moe"),
        Family(_defaults(1e-6, 32_768, full_attention_interval=4), offset=1.0, hybrid=True),
    ),
    "olmo2": Family(_defaults(1e-5, 2048), extent="projection"),
    "olmo3": Family(_defaults(1e-5, 2048, sliding_window_pattern=4), extent="projection"),
    "olmoe": Family(_defaults(1e-5, 4096), extent="projection"),
    "flex_olmo": Family(_defaults(1e-6, 4096), extent="projection"),
    "minimax_m2": Family(_defaults(1e-6, 196_608), extent="projection"),
    "apertus": Family(_defaults(1e-5, 65_536, rope_parameters=_APERTUS_ROPE)),
    "dots1": Family(_defaults(1e-6, 2048)),
    "exaone4": Family(_defaults(1e-5, 2048, sliding_window_pattern=4)),
    "glm4_moe": Family(_defaults(1e-5, 131_072, use_qk_norm=False)),
    "lfm2": Family(_defaults(1e-5, 128_000), hybrid=True),
}
