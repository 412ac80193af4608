"""The forms of the op that are timed: real models' heads, norms and RoPE."""

from dataclasses import dataclass, replace

from ..._spec.presets import PRESET_NAMES, preset
from ..._spec.settings import GEMMA_NORM, Norm, Rope


@dataclass(frozen=True)
class Form:
    """`table` passes the RoPE as a `RopeTable`. `per_head` gives each head its own weight."""

    heads: int
    kv_heads: int
    head_dim: int
    norm: Norm
    rope: Rope | None
    table: bool = False
    per_head: bool = False
    biases: bool = False
    query_scale: float = 1.0


def _gemma(name: str) -> Form:
    c = preset(name)[0]
    return Form(
        c.num_heads, c.num_kv_heads, c.head_dim, GEMMA_NORM, c.rope, query_scale=c.query_scale
    )


_RMS, _LAYER = Norm(weight_offset=0), Norm(kind="layer", weight_offset=0)
_WIDE_RMS, _WIDE_LAYER = (replace(norm, extent="projection") for norm in (_RMS, _LAYER))
_NEIGHBOURS = Rope(interleaved=True)
_PROPORTIONAL = Rope(frequencies=tuple(1e6 ** (-i / 256) * (i < 64) for i in range(256)))

YARDSTICK = "gemma3-27b"
GEMMAS = ("gemma3-1b", "gemma3-4b", YARDSTICK)
OTHERS = {
    "vit-b": Form(12, 12, 64, _LAYER, None, biases=True),
    "lfm2": Form(32, 8, 64, _RMS, Rope()),
    "lumina-next": Form(
        32, 8, 72, _WIDE_LAYER, _NEIGHBOURS, table=True, per_head=True, biases=True
    ),
    "phi-2": Form(32, 32, 80, _LAYER, Rope(rotary_dim=32), biases=True),
    "lumina-2": Form(24, 8, 96, _RMS, _NEIGHBOURS, table=True),
    "vit-e": Form(16, 16, 112, _RMS, None),
    "flux": Form(24, 24, 128, _RMS, _NEIGHBOURS, table=True),
    "wan": Form(12, 12, 128, _WIDE_RMS, _NEIGHBOURS, table=True, per_head=True),
    "glm-4.5": Form(96, 8, 128, _RMS, Rope(rotary_dim=64)),
    "hunyuan": Form(32, 8, 128, replace(_RMS, after_rope=True), Rope(), table=True),
    "command-r-plus": Form(96, 8, 128, _LAYER, _NEIGHBOURS, per_head=True),
    "stablelm-2": Form(32, 8, 160, _LAYER, Rope(rotary_dim=40), per_head=True),
    "qwen3.5": Form(16, 4, 256, GEMMA_NORM, Rope(rotary_dim=64)),
    "gemma4": Form(32, 4, 512, _RMS, _PROPORTIONAL),
}
SWEEP = {f"d{d}": Form(32, 8, d, GEMMA_NORM, Rope()) for d in range(32, 513, 8)}
FORMS = {name: _gemma(name) for name in PRESET_NAMES} | OTHERS | SWEEP
# Qwen3's heads under Gemma's norm, which the GPU's peers have.
FORMS["qwen3-8b"] = replace(FORMS[YARDSTICK], kv_heads=8, query_scale=128**-0.5)
