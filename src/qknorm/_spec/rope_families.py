"""What a family's modeling code in transformers knows about its RoPE, and its config may not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each turns the leading channels of a head.

    Attributes:
        defaults: transformers' values for keys that a file leaves out.
        renamed: The family's own older keys and RoPE types, and the usual names for them.
        partial: Unscaled RoPE follows `partial_rotary_factor` too.
        scaled: Its default is not plain RoPE, so the config must have the parameters.
        local_base: The older key for sliding layers' base. `rope_scaling` leaves them alone.
        turns_global_layers: Whether a config's full-attention layers have RoPE.
        sections: The default `mrope_section`, whose three axes take the pairs in turn.
        alpha: Dynamic RoPE with an `alpha` has a fixed base.
        reads_rotary_dim: That key stands in for `partial_rotary_factor`.
    """

    defaults: Mapping[str, Any] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    interleaved: bool = False
    partial: bool = False
    scaled: bool = False
    local_base: str | None = None
    turns_global_layers: Callable[[Mapping[str, Any]], bool] = lambda config: True
    sections: tuple[int, ...] = ()
    alpha: bool = False
    reads_rotary_dim: bool = False


def _families(
    names: str,
    base: float = 1e4,
    head_dim: int | None = None,
    share: float | None = None,
    more: Mapping[str, Any] | None = None,
    **traits: Any,
) -> dict[str, Family]:
    defaults = {"rope_theta": base, "head_dim": head_dim, "partial_rotary_factor": share}
    traits.setdefault("partial", share is not None)
    family = Family(defaults={**defaults, **(more or {})}, **traits)
    return dict.fromkeys(names.split(), family)


def _never(config: Mapping[str, Any]) -> bool:
    return False


def _without_a_window(config: Mapping[str, Any]) -> bool:
    return config.get("sliding_window", True) is None


# By `model_type`, less any `_text`.
FAMILIES = {
    **_families("arcee chameleon doge dots1 falcon_h1 granite granitemoe llama ministral mistral"),
    **_families("olmo olmo2 olmoe qwen2 qwen2_moe qwen3_moe starcoder2"),
    **_families("bitnet flex_olmo mllama_text_model", 5e5),
    **_families("lfm2 lfm2_moe mixtral", 1e6),
    **_families("qwen3 seed_oss", head_dim=128),
    **_families("hy_v3", 11_158_840, 128),
    **_families("gemma gemma2 vaultgemma", head_dim=256),
    **_families("hunyuan_v1_dense hunyuan_v1_moe", alpha=True),
    **_families("apertus", 1.2e7, scaled=True),
    **_families("gpt_oss", 1.5e5, 64, scaled=True),
    **_families("ministral3", head_dim=128, scaled=True),
    # Part of a head.
    **_families("glm4_moe nemotron persimmon phi", share=0.5),
    **_families("stablelm", share=0.25),
    **_families("qwen3_next", head_dim=256, share=0.25),
    **_families("minimax_m2", 5e6, 128, partial=True, reads_rotary_dim=True),
    **_families(
        "gpt_neox",
        share=0.25,
        renamed={"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    ),
    **_families(
        "phi3",
        partial=True,
        more={"original_max_position_embeddings": 4096},
        renamed={"su": "longrope", "yarn": "longrope"},
    ),
    # Neighbouring channels.
    **_families("cohere ernie4_5_moe", 5e5, interleaved=True),
    **_families("ernie4_5", 5e5, 128, interleaved=True),
    **_families("helium", 1e5, 128, interleaved=True),
    **_families("glm glm4", head_dim=128, share=0.5, interleaved=True),
    # Layers of several kinds.
    **_families(
        "gemma3 gemma3n",
        1e6,
        256,
        more={"rope_local_base_freq": 1e4},
        local_base="rope_local_base_freq",
    ),
    **_families("gemma4", head_dim=256, more={"global_head_dim": 512}, scaled=True),
    **_families("olmo3", 5e5, local_base="rope_theta"),
    **_families("afmoe", head_dim=128, turns_global_layers=_never),
    **_families("cohere2", interleaved=True, turns_global_layers=_never),
    **_families("llama4", 5e5, 128, interleaved=True, turns_global_layers=_never),
    **_families("exaone4 exaone_moe", turns_global_layers=_without_a_window),
    # Several axes.
    **_families("qwen3_vl", 5e5, 128, sections=(24, 20, 20)),
    **_families("qwen3_vl_moe", 5e5, sections=(24, 20, 20)),
    **_families("qwen3_5 qwen3_5_moe", head_dim=256, share=0.25, sections=(11, 11, 10)),
}
