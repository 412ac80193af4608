"""The table of families: what each one's code does to queries and keys, and its config omits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import family_rules as rules
from .family_rules import cycle, every, from_the_end, norm
from .layer_keys import CHUNKED, CROSS, GLOBAL, HEADS, KV_HEADS, LAYERS, LOCAL, Config, Layer
from .rope_scaling import Fields, Parameters


class Gguf(NamedTuple):
    """One of llama.cpp's architectures, and which keys it reads beside those that all do."""

    name: str
    period: int = 0  # the default of `sliding_window_pattern`; 0 if it has no local layers.
    # A negative one counts from its global layer
    # Local layers have the global RoPE, or that without scaling and `attn_factor`, or their own:
    # no scaling, and a base of `freq_base_swa` or 10,000.
    local: Literal["same", "plain", "own"] = "same"
    needs_window: bool = False  # without `sliding_window`, every layer is global
    reads: tuple[str, ...] = ()
    fixed: Callable[[Layer], Config] = lambda model: {}  # what its code sets, whatever the file


@dataclass(frozen=True, kw_only=True)
class Family:
    defaults: Config = field(default_factory=dict)  # transformers', for keys that are left out
    renamed: Mapping[str, str] = field(default_factory=dict)  # its own keys and RoPE types
    layer_type: Callable[[Layer], str] = lambda layer: GLOBAL  # without `layer_types`
    ends_global: bool = False  # whatever `layer_types` says
    own: Callable[[Layer], Config] = lambda layer: {}  # the keys that differ for a layer
    # Without a `norm`, only its RoPE is known.
    norm: Callable[[Layer], Config | None] | None = None
    eps: str | float = "rms_norm_eps"  # its key, or its value where the code has it as a constant
    offset: float = 0.0
    weights: Literal["shared", "for each head", "none"] = "shared"
    rotates: Callable[[Layer], object] = lambda layer: True
    interleaved: bool = False
    layout: Callable[[Parameters, Fields], Fields] = lambda p, fields: {}  # changes to its `Rope`
    sections: tuple[int, ...] | None = None  # the default of `mrope_section`
    partial: bool = False  # unscaled RoPE follows `partial_rotary_factor` too
    scales_global: bool = False  # `rope_scaling` is for the global layers alone
    alpha: bool = False  # dynamic RoPE with an `alpha` has a fixed base
    query_scale: Callable[[Layer], float] = lambda layer: layer.head_dim**-0.5
    extra_step: str = ""  # a key that gives global layers a step that the op lacks
    gguf: tuple[Gguf, ...] = ()
    mlx: str = ""  # matches a tensor's "name shape" only if MLX has added the offset


FAMILIES: dict[str, Family] = {}
"""By `model_type`, less any `_text`."""
_ROWS: dict[str, Fields] = {"": {"rope_theta": 1e4}}
_COLUMNS = ("rope_theta", "head_dim", "norm's eps", "max_position_embeddings", KV_HEADS)


def _row(names: str, *columns: float | Gguf | None, like: str = "", **keywords: Any) -> None:
    """A keyword is a field of `Family`, or else the default of a key. An eps gives it a norm.

    A row that is `like` an earlier one starts from all of that one but its `Gguf`s.
    """
    gguf = tuple(x for x in columns if isinstance(x, Gguf))
    given = dict(zip(_COLUMNS, columns[: len(columns) - len(gguf)], strict=False)) | keywords
    keys = dict(_ROWS.setdefault(names.split()[0], _ROWS[like] | given))
    traits = {key: keys.pop(key) for key in keys.keys() & Family.__dataclass_fields__}
    traits.setdefault("partial", "partial_rotary_factor" in keys)
    if eps := keys.pop("norm's eps", None):
        keys[traits.get("eps", Family.eps)] = eps
        traits.setdefault("norm", norm())
    FAMILIES.update(dict.fromkeys(names.split(), Family(defaults=keys, gguf=gguf, **traits)))


def _by_type(local: Config | None, full: Config | None) -> Fields:
    return {"rope_parameters": {LOCAL: local, GLOBAL: full}}


def _scaling(rope_type: str, factor: int, length: int, **more: Any) -> Config:
    sizes = {"factor": factor, "original_max_position_embeddings": length}
    return {"rope_parameters": {"rope_type": rope_type, **sizes, **more}}


_LINEAR, _CONV, _INDEXED = "linear_attention", "conv", "indexed_attention"
_PATTERN, _INTERVAL = "sliding_window_pattern", "full_attention_interval"
_FREQS, _SHARED = ("rope_freqs",), ("attention.shared_kv_layers",)
_LOCAL_BASE, _SECTIONS = ("rope.freq_base_swa",), ("rope.dimension_sections",)
_BASE, _PROPORTIONAL = {"rope_theta": 1e4}, {"rope_type": "proportional", "rope_theta": 1e6}
_MLX_CONV = r"conv1d\.weight \(\d+, \d+, 1\)"
_WIDE = norm(extent="projection")

# fmt: off
# The columns are the defaults of: rope_theta, head_dim, the eps, the context and the kv heads.
_row("gemma3", 1e6, 256, 1e-6, 131_072, 4,
     Gguf("gemma3", 6, "own", needs_window=True, fixed=rules.gemma3_gguf),
     Gguf("gemma-embedding", 6, "own"), layer_type=every(6, _PATTERN), offset=1.0,
     query_scale=rules.pre_attn_scalar, query_pre_attn_scalar=256, num_attention_heads=8,
     own=rules.local_base, rope_local_base_freq=1e4, scales_global=True)
_row("t5gemma2 t5gemma2_decoder", like="gemma3")
_row("gemma3n", 1e6, 256, 1e-6, 32_768, 2, Gguf("gemma3n", 5, "own",
     fixed=lambda x: {"attention.shared_kv_layers": max(x.count("block_count") - 20, 0)}),
     like="gemma3", layer_type=every(5), offset=0.0, query_scale=lambda x: 1.0,
     num_kv_shared_layers=15)
_row("diffusion_gemma", 1e4, 256, 1e-6, 131_072, 4, layer_type=every(6), ends_global=True,
     own=rules.gemma4, global_head_dim=512, num_attention_heads=8, query_scale=lambda x: 1.0,
     attention_k_eq_v=True, **_by_type(_BASE, _PROPORTIONAL | {"partial_rotary_factor": 0.25}))
_row("gemma4", Gguf("gemma4", 6, "own", reads=_FREQS + _SHARED), like="diffusion_gemma",
     attention_k_eq_v=False, num_kv_shared_layers=0)
_row("gemma4_unified", like="gemma4", max_position_embeddings=262_144)
_row("embedding_gemma2", 1e4, 256, 1e-6, 262_144, 2, Gguf("gemma-embedding2", 6, "own"),
     like="diffusion_gemma", num_global_key_value_heads=1, num_attention_heads=4,
     layer_type=every(6, _PATTERN), **_by_type(_BASE, {"rope_theta": 1e6}))
_row("qwen3", 1e4, 128, 1e-6, 32_768, 32, Gguf("qwen3"))
_row("qwen3_moe", 1e4, None, 1e-6, 32_768, 4, Gguf("qwen3moe"))
_row("qwen3_vl", 5e5, 128, 1e-6, 128_000, 32, Gguf("qwen3vl"), layout=rules.alternating,
     sections=(24, 20, 20))
_row("qwen3_vl_moe", 5e5, None, 1e-6, 128_000, 16, Gguf("qwen3vlmoe"), like="qwen3_vl")
_row("qwen3_omni_moe", 1e6, None, 1e-6, 32_768, 4, like="qwen3_vl")
_row("qwen3_omni_moe_talker", 1e4, None, 1e-6, 32_768, 2, like="qwen3_vl")
_row("qwen3_omni_moe_talker_code_predictor", 1e4, 128, 1e-6, 32_768, 8)
_row("qwen3_next", 1e4, 256, 1e-6, 32_768, 2, Gguf("qwen3next"), offset=1.0, mlx=_MLX_CONV,
     partial_rotary_factor=0.25, layer_type=every(4, _INTERVAL, _LINEAR))
_row("qwen3_5", 1e4, 256, 1e-6, 32_768, 4, Gguf("qwen35"), like="qwen3_next",
     layout=rules.alternating, sections=(11, 11, 10))
_row("qwen3_5_moe", 1e4, 256, 1e-6, 32_768, 2, Gguf("qwen35moe"), like="qwen3_5")
_row("qwen4 qwen4_moe", like="qwen3_5_moe", partial_rotary_factor=None, mlx="",
     layer_type=every(4, _INTERVAL, _LINEAR, _INDEXED))
_row("qwen4_exp", Gguf("qwen4exp"), like="qwen4", mlx=rf"^model\.layers.*{_MLX_CONV}")
_row("olmo2", 1e4, None, 1e-5, 2048, Gguf("olmo2", 4, "plain", True), norm=_WIDE)
_row("olmo3", 5e5, None, 1e-5, 2048, layer_type=every(4), scales_global=True, norm=_WIDE)
_row("olmoe", 1e4, None, 1e-5, 4096, Gguf("olmoe"), extra_step="clip_qkv", norm=_WIDE)
_row("flex_olmo", 5e5, None, 1e-6, 4096, norm=_WIDE)
_row("olmo_hybrid", 1e4, None, 1e-6, 65_536, layer_type=every(4, "", _LINEAR), norm=_WIDE,
     rotates=lambda x: x.get("rope_parameters", {}).get("rope_theta", x.get("rope_theta")))
_row("molmo3", 5e6, 128, 1e-6, 16_384, 8, renamed={"layer_norm_eps": "rms_norm_eps"},
     norm=lambda x: _WIDE(x) if x.get("qk_norm_type") == "olmo" else {})
_row("molmo2", 1e4, 128, 1e-6, 36_864, 8, like="molmo3", own=rules.molmo2)
_row("minimax_m2", 5e6, 128, 1e-6, 196_608, 8, Gguf("minimax-m2"), partial=True, norm=_WIDE,
     own=rules.minimax)
_row("minimax_m3_vl", 5e6, 128, 1e-6, 524_288, 4, Gguf("minimax-m3"), offset=1.0, partial=True)
_row("step3p5 step3p7", 1e4, 128, 1e-5, 128_000, 8,
     Gguf("step35", 1, "own", reads=_FREQS, fixed=rules.step3_gguf), offset=1.0, partial=True,
     renamed={"num_attention_groups": KV_HEADS}, scales_global=True, own=rules.step3,
     query_scale=rules.pre_attn_scalar, mlx=r"\.switch_mlp\.")
_row("llama4", 5e5, 128, 1e-5, 131_072, 8,
     Gguf("llama4", 4, needs_window=True, reads=_FREQS + _LOCAL_BASE, fixed=rules.llama4_gguf),
     use_qk_norm=True, weights="none", interleaved=True, rotates=rules.llama4_rotates,
     norm=lambda x: norm("use_qk_norm", after_rope=True)(x) if rules.llama4_rotates(x) else None,
     layer_type=lambda x: CHUNKED if x.get("attention_chunk_size") and rules.llama4_rotates(x)
     else GLOBAL, own=rules.llama4, attention_chunk_size=8192)
_row("apertus apertus1p5", 1.2e7, None, 1e-5, 65_536, Gguf("apertus", reads=_FREQS),
     **_scaling("llama3", 8, 8192, low_freq_factor=1, high_freq_factor=4, rope_theta=1.2e7))
_row("afmoe", 1e4, 128, 1e-5, 16_384, Gguf("afmoe", 4, needs_window=True, fixed=lambda x:
     {"attention.rope_pattern": [(i + 1) % 4 for i in range(x.count("block_count"))]},
     reads=_LOCAL_BASE),
     layer_type=every(4, "global_attn_every_n_layers"), rotates=lambda x: x.local)
_row("exaone4 exaone4_5", 1e4, None, 1e-5, 2048, 32, Gguf("exaone4", 4, needs_window=True,
     reads=_FREQS, fixed=lambda x: {"attention.sliding_window": x.get("block_count") == 64}),
     layer_type=every(4, _PATTERN), rotates=rules.local_or_no_window)
_row("exaone_moe", Gguf("exaone-moe", 4, reads=_FREQS), like="exaone4")
_row("kolibri1", 1e4, 128, 1e-6, 262_144, 4, Gguf("kolibri1", 5), like="exaone4",
     layer_type=every(5))
_row("kolibri1_1", like="kolibri1", layer_type=every(5, last=_INDEXED), rotates=lambda x: x.local,
     own=rules.kolibri)
_row("flint", 1e4, 128, 1e-6, 262_144, 4, Gguf("flint", 4, reads=("attention.rope_pattern",)),
     rotates=lambda x: x.local,
     layer_type=lambda x: LOCAL if x.index % 4 != 1 and x.index and from_the_end(x) else GLOBAL)
_row("beam", 1e4, 128, 1e-6, 8192, 8, extra_step="attention_scaling", attention_scaling=True,
     **_by_type(_BASE, None), layer_type=lambda x: every(6)(x) if from_the_end(x) else GLOBAL)
_row("ergo", 1e6, None, 1e-12, 524_288, 8, layer_type=every(4, "global_attention_every_n_layers"),
     rotates=lambda x: x.local or GLOBAL in x.get("rope_parameters", ()),
     extra_step="global_attention_scale", interleaved=True)
_row("laguna", 1e4, 128, 1e-6, 131_072, 8, Gguf("laguna", -4, "plain", needs_window=True,
     reads=(*_LOCAL_BASE, "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")),
     **_by_type(_BASE, {"rope_theta": 5e5, "partial_rotary_factor": 0.5}), partial=True,
     own=rules.laguna)
_row("mellum", 1e4, 128, 1e-6, 131_072, 4, Gguf("mellum", 4, "plain", True, _LOCAL_BASE),
     **_by_type(_BASE, {"rope_theta": 5e5}))
_row("lara_mini", 1e4, 128, 1e-6, 131_072, 4, rotates=lambda x: x.local,
     layer_type=cycle(_LINEAR, LOCAL, _LINEAR, GLOBAL, LOCAL))
_row("lfm2", 1e6, None, 1e-5, 128_000, 8, Gguf("lfm2"), eps="norm_eps",
     layer_type=lambda x: GLOBAL if x.index in x.get("full_attn_idxs", [x.index]) else _CONV)
_row("lfm2_moe", 1e6, None, 1e-5, 128_000, 8, Gguf("lfm2moe"), eps="norm_eps")
_row("lfm3", 1e6, 128, 1e-5, 128_000, 4, Gguf("lfm3", 1, "own", reads=_FREQS),
     eps="norm_eps", renamed={"rms_norm_eps": "norm_eps"},
     layer_type=lambda x: cycle(LOCAL, _CONV, GLOBAL, _CONV)(x) if x.index else _CONV,
     **_by_type(_BASE, _PROPORTIONAL | {"partial_rotary_factor": 0.5}))
_row("hunyuan_v1_dense", 1e4, None, 1e-5, 2048,
     Gguf("hunyuan-dense", reads=("rope.scaling.alpha",)), alpha=True, norm=norm(after_rope=True))
_row("hunyuan_v1_moe", Gguf("hunyuan-moe"), like="hunyuan_v1_dense")
_row("hunyuan_vl", like="hunyuan_v1_dense", layout=rules.hunyuan, renamed={"xdrope": "dynamic",
     "xdrope_section": "mrope_section", "attention_head_dim": "head_dim"})
_row("hy_v3", 11_158_840, 128, 1e-5, 131_072, 8, Gguf("hy_v3"))
_row("dots1", 1e4, None, 1e-6, 2048, 32, Gguf("dots1"))
_row("doge", 1e4, None, 1e-6, 2048)
_row("glm4_moe", 1e4, None, 1e-5, 131_072, 8, Gguf("glm4moe", reads=_SECTIONS),
     norm=norm("use_qk_norm"), partial_rotary_factor=0.5)
_row("muse_glimmer", 1e4, 128, 1e-5, 131_072, 2, qk_scale_factor=3.87, num_hidden_layers=52,
     query_scale=lambda x: x.number("qk_scale_factor") * x.head_dim**-0.5, weights="none",
     layer_type=lambda x: LOCAL if from_the_end(x) % 4 else GLOBAL,
     rotates=lambda x: x.entry("layer_rope_theta", from_the_end(x) % 4))
_row("muse_spark", 1e4, 64, 1e-5, 1_048_576, 16, qk_scale_factor=5.4730064863875,
     num_hidden_layers=62, rope_parameters={"rope_theta": 5e5}, like="muse_glimmer")
_row("muse_glimmer_assistant", 5e5, 128, 1e-5, 131_072, 8, layer_type=cycle(LOCAL))
_row("nanochat", 1e4, None, 1e-6, 2048, norm=norm(after_rope=True), weights="none",
     layout=lambda p, fields: {"frequencies": -p.frequencies(fields)})  # it rotates backwards
_row("neomme", None, 64, 1e-6, 16_384, 4, eps="norm_eps", weights="none", scales_global=True,
     layer_type=lambda x: every(6)(x) if from_the_end(x) else GLOBAL, partial=True,
     own=lambda x: {"rope_theta": x.get("rope_theta", 1e4 if x.local else 1e6),
                    "partial_rotary_factor": 1 if x.local else 0.25}, layout=rules.rows_and_columns)
_row("inkling", 1e4, 128, 1e-6, 131_072, 8, own=rules.inkling, query_scale=lambda x: 1 / x.head_dim,
     layer_type=rules.inkling_type, renamed={"model_max_length": "max_position_embeddings"},
     extra_step="log_scaling_n_floor", rotates=lambda x: False)
_row("mllama mllama_text_model", 5e5, None, 1e-5, 131_072, 8, rotates=lambda x: x.type != CROSS,
     layer_type=lambda x: CROSS if x.index in x.get("cross_attention_layers", range(3, 40, 5))
     else GLOBAL, norm=lambda x: {} if x.type == CROSS else None)
# Its cross-attention layers are a shorter list of their own, and are the ones described.
_row("idefics", 1e4, None, 1e-6, 2048, norm=norm("qk_layer_norms"), num_hidden_layers=32,
     rotates=lambda x: x.type != CROSS, layer_type=lambda x: CROSS
     if x.index < x.count("num_hidden_layers") // x.count("cross_layer_interval", 1) else _CONV)
# With a LayerNorm.
_row("cohere", 5e5, None, 1e-5, 8192, Gguf("command-r", fixed=lambda x: {"use_qk_norm":
     x.count("block_count") >= 64}), interleaved=True, weights="for each head",
     eps="layer_norm_eps", norm=norm("use_qk_norm", kind="layer"))
_row("chameleon", 1e4, None, None, 4096, 32, eps=1e-5, norm=norm(kind="layer"),
     weights="for each head")
_row("phi", 1e4, None, 1e-5, 2048, partial_rotary_factor=0.5, eps="layer_norm_eps",
     norm=norm("qk_layernorm", kind="layer"))
_row("persimmon", 1e4, None, 1e-5, 16_384, like="phi", qk_layernorm=True)
_row("stablelm", 1e4, None, 1e-5, 4096, 32, Gguf("stablelm"), like="phi", weights="for each head",
     partial_rotary_factor=0.25)
_row("esmc", 1e4, None, None, 2048, eps=1e-5, norm=norm(kind="layer", extent="projection"))
# Parts for images and sound, by the model_type of their own section of a config.
_row("glm_ocr_vision glm5_next_vision dots3_note_vision_encoder", 1e4, None, 1e-5,
     renamed={"axial": "default", "num_heads": HEADS, "depth": LAYERS}, layout=rules.axial)
_row("lfm3_vl_vision", 1e6, None, 1e-5, None, 8, eps="norm_eps", like="glm_ocr_vision",
     layer_type=lambda x: cycle(GLOBAL, _CONV)(x) if x.index else _CONV)
_row("internvl_vision qianfan_ocr_vision", eps=1e-6, rotates=lambda x: False,
     norm=norm("use_qk_norm", extent="projection"))
_row("janus_vision_model", eps=1e-5, like="internvl_vision", norm=norm("use_qk_norm", kind="layer"))
_row("pe_audio_encoder pe_video_encoder pe_audio_video_encoder", 2e4, 128, 1e-5, 10_000,
     interleaved=True)
_row("cohere_asr_v2_encoder", 1e4, None, 2.44140625e-10, 5000)
_row("cohere_asr_v2_decoder", 1e4, 128, 2.44140625e-10, 4096, 4)
_row("liquid_codec_encoder liquid_codec_decoder", 1e6, 64, 1e-5, 131_072, 2,
     eps="norm_eps", renamed={"rms_norm_eps": "norm_eps"},
     layer_type=lambda x: _CONV if x.index % 2 or not x.index or not from_the_end(x) else GLOBAL)
_row("nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp", 1e4, None, None,
     5000, eps=1e-5, norm=norm(kind="layer"), partial_rotary_factor=0.5)
# Without a QK-norm, so that only their RoPE is known.
_row("arcee falcon_h1 granite granitemoe llama ministral mistral olmo qwen2 qwen2_moe starcoder2")
_row("bitnet", 5e5)
_row("mixtral", 1e6)
_row("seed_oss", 1e4, 128)
_row("gemma gemma2 vaultgemma", 1e4, 256)
_row("gpt_oss", 1.5e5, 64, **_scaling("yarn", 32, 4096, truncate=False))
_row("ministral3", 1e4, 128, **_scaling("yarn", 16, 16_384, rope_theta=1e6, attention_factor=1))
_row("nemotron", partial_rotary_factor=0.5)
_row("gpt_neox", partial_rotary_factor=0.25,
     renamed={"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"})
_row("phi3", partial=True, original_max_position_embeddings=4096,
     renamed={"su": "longrope", "yarn": "longrope"})
_row("cohere2", interleaved=True, layer_type=every(4, _PATTERN), rotates=lambda x: x.local)
_row("ernie4_5", 5e5, 128, interleaved=True)
_row("ernie4_5_moe", 5e5, interleaved=True)
_row("helium", 1e5, 128, interleaved=True)
_row("glm glm4", 1e4, 128, partial_rotary_factor=0.5, interleaved=True)
_row("qwen2_vl qwen2_5_vl qwen2_5_omni", 1e6, layout=rules.blocks, renamed={"mrope": "default"},
     sections=(16, 24, 24))
_row("qwen2_5_omni_talker", 1e6, 128, like="qwen2_vl")
_row("paddleocr_vl", 5e5, 128, like="qwen2_vl")
_row("cosmos3_edge", 1e8, 128, layout=rules.alternating, sections=(24, 20, 20))
_row("cohere_compass", 1e4, None, like="cosmos3_edge", **_by_type(None, None))
_row("glm_image", layout=rules.blocks, sections=(8, 12, 12), partial=True)
_row("glm4v glm_ocr", like="glm_image", interleaved=True)
_row("glm4v_moe", like="glm_image", partial_rotary_factor=0.5)
_row("ernie4_5_vl_moe", 5e5, interleaved=True, layout=rules.ernie, sections=(22, 22, 20))
# fmt: on
