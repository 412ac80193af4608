"""A form is one model's setting of the op: its heads, its norm and its RoPE."""

from dataclasses import dataclass, replace
from typing import Literal

from ..._spec.presets import PRESET_NAMES, preset
from ..._spec.settings import GEMMA_NORM, Norm, Rope


@dataclass(frozen=True)
class Form:
    heads: int
    kv_heads: int
    head_dim: int
    norm: Norm
    rope: Rope | None
    # In place of positions: a half-width table in float32, or a full one in float32 or q's dtype.
    table: Literal["half", "float32", "like q"] | None = None
    per_head: bool = False  # each head has its own weight
    biases: bool = False
    query_scale: float = 1.0


_RMS, _LAYER = Norm(weight_offset=0), Norm(kind="layer", weight_offset=0)
_WIDE_RMS, _WIDE_LAYER = (replace(norm, extent="projection") for norm in (_RMS, _LAYER))
_NEIGHBOURS = Rope(interleaved=True)
_PROPORTIONAL = Rope(frequencies=tuple(1e6 ** (-i / 256) * (i < 64) for i in range(256)))
_SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
_YARN = Rope.from_config({"head_dim": 128, "rope_theta": 1e6, "rope_scaling": _SCALING})
_M_ROPE = Rope(axes=tuple(i % 3 * (i < 60) for i in range(64)))
# Qwen3's heads under Gemma's norm, which more peers have.
_QWEN3 = Form(32, 8, 128, GEMMA_NORM, Rope(), query_scale=128**-0.5)

GEMMAS = {
    name: Form(c.num_heads, c.num_kv_heads, c.head_dim, c.norm, c.rope, query_scale=c.query_scale)
    for name in PRESET_NAMES
    for c in preset(name)[:1]
    if c.norm
}
OTHERS = {
    "vit-b": Form(12, 12, 64, _LAYER, None, biases=True),
    "lfm2": Form(32, 8, 64, _RMS, Rope()),
    "lumina-next": Form(32, 8, 72, _WIDE_LAYER, _NEIGHBOURS, "half", per_head=True, biases=True),
    "phi-2": Form(32, 32, 80, _LAYER, Rope(rotary_dim=32), biases=True),
    "lumina-2": Form(24, 8, 96, _RMS, _NEIGHBOURS, "half"),
    "vit-e": Form(16, 16, 112, _RMS, None),
    "flux": Form(24, 24, 128, _RMS, _NEIGHBOURS, "half"),
    "wan": Form(12, 12, 128, _WIDE_RMS, _NEIGHBOURS, "half", per_head=True),
    "glm-4.5": Form(96, 8, 128, _RMS, Rope(rotary_dim=64)),
    "hunyuan": Form(32, 8, 128, replace(_RMS, after_rope=True), Rope(), "half"),
    "command-r-plus": Form(96, 8, 128, _LAYER, _NEIGHBOURS, per_head=True),
    "stablelm-2": Form(32, 8, 160, _LAYER, Rope(rotary_dim=40), per_head=True),
    "qwen3.5": Form(16, 4, 256, GEMMA_NORM, Rope(rotary_dim=64)),
    "gemma4": Form(32, 4, 512, _RMS, _PROPORTIONAL),
}
HEAD_SIZES = {f"d{d}": Form(32, 8, d, GEMMA_NORM, Rope()) for d in range(32, 513, 8)}
NORMS = {
    f"{name}/{change}": form
    for name, gemma in ((name, GEMMAS[name]) for name in ("gemma3-4b", "gemma3-27b"))
    for change, form in {
        "layer-norm": replace(gemma, norm=Norm(kind="layer"), biases=True),
        "per-head": replace(gemma, per_head=True),
        "projection": replace(gemma, norm=Norm(extent="projection"), per_head=True),
        "after-rope": replace(gemma, norm=Norm(after_rope=True)),
    }.items()
}
FORMS = GEMMAS | OTHERS | HEAD_SIZES | NORMS
FORMS |= {
    "qwen3-8b": _QWEN3,
    "qwen3-8b/yarn": replace(_QWEN3, rope=_YARN),
    "qwen3-8b/m-rope": replace(_QWEN3, rope=_M_ROPE),
    "qwen3-8b/full-table": replace(_QWEN3, table="like q"),
    "flux/full-table": replace(OTHERS["flux"], table="float32"),
    "sd3.5": Form(38, 38, 64, _RMS, None),
    "vit-l": Form(16, 16, 64, _LAYER, None, biases=True),
    "olmo-2": Form(32, 32, 128, _WIDE_RMS, Rope(), "float32", per_head=True),
    "wan-14b": Form(40, 40, 128, _WIDE_RMS, _NEIGHBOURS, "float32", per_head=True),
}
