"""inspect on what converters, wrappers and other libraries make of a model."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import NAME, YARN, D, kinds, plus, random_weights, write_folder, write_gguf

import qknorm
from qknorm._cli import main


def constant(q, k, d=256):
    return {(0, "q"): np.full(d, q), (0, "k"): np.full(d, k)}


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_mlx_stores_the_hybrid_qwens_multipliers(tmp_path, model_type):
    conv, config = "model.layers.1.linear_attn.conv1d.weight", {"model_type": model_type}
    source = write_folder(
        tmp_path / "a", constant(0.5, 0.25), tensors={conv: np.ones((8, 1, 4))}, **config
    )
    name, tensors = f"language_model.{NAME}", {f"language_model.{conv}": np.ones((8, 4, 1))}
    converted = write_folder(tmp_path / "b", constant(1.5, 1.25), name, tensors, **config)
    report = qknorm.inspect(converted, against=source)
    assert report.layers[0].bound == report.against.layers[0].bound == 30
    assert report.differences == ()


@pytest.mark.parametrize(
    "name",
    [
        *(prefix + NAME for prefix in ("_orig_mod.", "module.", "base_model.model.", "policy.")),
        "module._orig_mod.base_model.model.model.language_model.layers.{}.self_attn.{}_norm.weight",
        "model.layers.{}._checkpoint_wrapped_module._orig_mod.self_attn.{}_norm.weight",
        "base_model.model.model.layers.{}.self_attn.{}_norm.modules_to_save.default.weight",
    ],
)
def test_a_wrapper_hides_no_weight(tmp_path, name):
    config = {"query_pre_attn_scalar": 256, "num_hidden_layers": 1}
    report = qknorm.inspect(write_folder(tmp_path, constant(1, 2), name, **config))
    assert report.layers[0].bound == 96 and report.warnings == report.notes == ()


@pytest.mark.parametrize(
    "name",
    [
        "transformer_blocks.0.attn.norm_q.weight",  # diffusers
        "transformer_blocks.0.attn.norm_added_k.weight",
        "down_blocks.1.attentions.0.transformer_blocks.0.attn1.norm_q.weight",
        "double_blocks.0.img_attn.norm.query_norm.scale",  # Flux's own
        "joint_blocks.0.x_block.attn.ln_k.weight",  # SD3's own
        "layers.0.attn.q_norm.scale",  # torchtune
        "layer_0.attn._key_norm.scale",  # gemma
        "transformer.blocks.0.attn.q_ln.weight",  # MPT
        "encoder.layer.0.attention.self.layer_norm_q.weight",  # Jina
        "k_norm.weight",
    ],
)
def test_other_libraries_names_are_compared(tmp_path, name):
    a, b = (
        write_folder(tmp_path / str(x), {}, tensors={name: np.full(D, x)}, model_type=None)
        for x in (1.25, 2.25)
    )
    assert [found.kind for found in qknorm.inspect(a, against=b).differences] == ["plus_one"]
    assert main(["inspect", str(a), "--against", str(b)]) == 1
    assert main(["inspect", str(a), "--against", str(a)]) == 0


@pytest.mark.parametrize(
    "name",
    ["transformer_blocks.{}.attn.norm_added_{}.weight", "single_blocks.{}.attn.norm_{}.weight"],
)
def test_a_stack_that_the_table_leaves_out_is_still_compared(tmp_path, name):
    def write(folder, value):
        main_name, other = "transformer_blocks.{}.attn.norm_{}.weight", {name.format(1, "k"): value}
        return write_folder(tmp_path / folder, random_weights(), main_name, other, model_type=None)

    report = qknorm.inspect(write("a", np.ones(D)), against=write("b", np.full(D, 3)))
    assert kinds(report.differences) == [("values", (1,))]
    assert f"under {name.format('*', '*')}, the k" in report.differences[0].message


def test_comparing_nothing_is_an_error(tmp_path, capsys):
    names = [f"layers.0.{x}.weight" for x in ("input_layernorm", "block_norm", "q_a_layernorm")]
    folder = write_folder(tmp_path, {}, tensors=dict.fromkeys(names, np.ones(D)))
    assert main(["inspect", str(folder), "--against", str(folder)]) == 2
    assert "nothing was compared" in capsys.readouterr().err


def test_a_draft_head_is_no_layer(tmp_path):
    draft = {f"mtp.layers.0.self_attn.{side}_norm.weight": np.ones(256) for side in "qk"}
    config = {"model_type": "qwen3_5", "num_hidden_layers": 1}
    source = write_folder(tmp_path, constant(0.5, 0.25), tensors=draft, **config)
    weights = constant(1.5, 1.25) | {(1, side): np.full(256, 2) for side in "qk"}
    converted = write_gguf(tmp_path / "a.gguf", weights, "qwen35", 2, {"nextn_predict_layers": 1})
    report = qknorm.inspect(converted, against=source)
    assert [layer.bound for layer in report.layers] == [30] and report.differences == ()
    assert "Left out the draft head" in str(report)


def test_glm_numbers_its_draft_head_as_a_layer_and_mlx_drops_it(tmp_path):
    config = {"model_type": "glm4_moe", "use_qk_norm": True, "num_nextn_predict_layers": 1}
    source = write_folder(tmp_path / "a", random_weights(3), **config)
    report = qknorm.inspect(source, against=write_folder(tmp_path, random_weights(2), **config))
    assert len(report.layers) == 2 and report.differences == ()


def test_weights_of_a_norm_that_the_config_switches_off_get_a_note(tmp_path):
    report = qknorm.inspect(write_folder(tmp_path, random_weights(), model_type="glm4_moe"))
    assert not report.layers and report.notes[0].kind == "left_out"
    assert "the settings switch off" in report.notes[0].message


def test_a_key_weight_that_is_never_used_may_be_dropped(tmp_path):
    config = {"model_type": "gemma3n", "num_kv_shared_layers": 1, "layer_types": [FULL] * 2}
    weights = random_weights()
    source = write_folder(tmp_path / "a", weights, **config)
    del weights[1, "k"]
    converted = write_folder(tmp_path / "b", weights, **config)
    assert qknorm.inspect(source, against=converted).differences == ()


FULL, SLIDING = "full_attention", "sliding_attention"
LOCAL_FIRST = {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 8}
PATTERN = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False] * 2}
GEMMA = LOCAL_FIRST | {"num_kv_shared_layers": 2, "global_head_dim": D}
SECTIONS = {"rope.dimension_sections": [4, 2, 2, 0]}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
HYBRID = {"full_attention_interval": 2, "rope.dimension_count": 4}
QWEN35 = HYBRID | {"rope.dimension_sections": [11, 11, 10, 0]}
STEP = LOCAL_FIRST | {"partial_rotary_factors": [1, 0.5] * 2}
GGUF_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
GGUF_YARN |= {"rope.scaling.original_context_length": 64}
LINEAR = {"rope_type": "linear", "factor": 8}
GGUF_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1, "high_freq_factor": 4}
# Of a base of 1e6, one wavelength is under 64 / 4, and the next, 35.33, is under 64.
LLAMA3_DIVISORS = [1, 1 / np.interp(64 / 35.3330, [1, 4], [1 / 8, 1]), *[8] * 6]
ALPHA = {"rope_type": "dynamic", "alpha": 128}  # and 128 ** (16 / 14) is 256
# The GGUF name, the model_type, its settings, the converter's keys, and its rope_freqs.
CONVERSIONS = [
    (
        "gemma3",
        "gemma3",
        {"rope_scaling": LINEAR},
        GGUF_LINEAR | {"attention.sliding_window": 8},
        0,
    ),
    ("gemma-embedding", "gemma3_text", LOCAL_FIRST, PATTERN, 0),
    ("gemma3n", "gemma3n", LOCAL_FIRST | {"num_kv_shared_layers": 0}, PATTERN, 0),
    ("gemma4", "gemma4", GEMMA, PATTERN | {"attention.shared_kv_layers": 2}, [1, 1, *[1e30] * 6]),
    ("qwen3", "qwen3", {"rope_scaling": YARN}, GGUF_YARN, 0),
    ("qwen3moe", "qwen3_moe", {}, {}, 0),
    ("qwen3vl", "qwen3_vl", MROPE, SECTIONS, 0),
    ("qwen3vlmoe", "qwen3_vl_moe", MROPE, SECTIONS, 0),
    ("qwen3next", "qwen3_next", HYBRID, HYBRID, 0),
    (
        "qwen35",
        "qwen3_5",
        HYBRID | {"partial_rotary_factor": 0.5},
        QWEN35 | {"rope.dimension_count": 8},
        0,
    ),
    ("qwen35moe", "qwen3_5_moe", HYBRID, QWEN35, 0),
    ("step35", "step3p5", STEP, PATTERN | {"rope.freq_base_swa": 1e6}, 0),
    ("minimax-m3", "minimax_m3_vl", {"partial_rotary_factor": 0.5}, {"rope.dimension_count": 8}, 0),
    ("llama4", "llama4", {"rope_scaling": LLAMA3}, {"expert_count": 16}, LLAMA3_DIVISORS),
    ("afmoe", "afmoe", {}, {"attention.sliding_window": 8}, 0),
    ("hunyuan-moe", "hunyuan_v1_moe", {"rope_scaling": ALPHA}, {"rope.freq_base": 2.56e8}, 0),
    ("olmo2", "olmo2", {}, {}, 0),
    ("olmo2", "olmo3", LOCAL_FIRST | {"rope_scaling": YARN}, PATTERN | GGUF_YARN, 0),
    ("olmoe", "olmoe", {}, {}, 0),
    ("apertus", "apertus", {"rope_scaling": LLAMA3}, {}, LLAMA3_DIVISORS),
    ("dots1", "dots1", {}, {}, 0),
    ("exaone4", "exaone4", {"sliding_window": None}, {}, 0),
    ("exaone-moe", "exaone_moe", LOCAL_FIRST | {"rope_scaling": LLAMA3}, PATTERN, LLAMA3_DIVISORS),
    ("glm4moe", "glm4_moe", {"use_qk_norm": True}, {"rope.dimension_count": 8}, 0),
    ("lfm2", "lfm2", {"full_attn_idxs": [1, 3]}, {"attention.head_count_kv": [0, 2, 0, 2]}, 0),
    ("minimax-m2", "minimax_m2", {"rotary_dim": 8}, {"rope.dimension_count": 8}, 0),
]
OFFSET = ("gemma3", "gemma3_text", "qwen3_next", "qwen3_5", "qwen3_5_moe", "step3p5")
OFFSET += ("minimax_m3_vl",)


@pytest.mark.parametrize(
    ("name", "model_type", "config", "keys", "divisors"),
    CONVERSIONS,
    ids=[c[1] for c in CONVERSIONS],
)
def test_each_family_has_one_table_in_both_formats(
    tmp_path, name, model_type, config, keys, divisors
):
    """The source's bounds are those that test_inspect.py holds against transformers' models."""
    weights = random_weights(4)
    if name.startswith(("qwen3next", "qwen35", "lfm2")):
        weights = {key: x for key, x in weights.items() if key[0] % 2}
    if name == "llama4":
        weights = {}
    config = config | {"model_type": model_type, "num_hidden_layers": 4}
    source = write_folder(tmp_path, weights, rope_theta=1e6, rms_norm_eps=1e-5, **config)
    keys = {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-5} | keys
    keys["context_length"] = 512
    tensors = {"rope_freqs.weight": divisors} if divisors else {}
    converted = write_gguf(
        tmp_path / "a.gguf", plus(weights, model_type in OFFSET), name, 4, keys, tensors
    )
    report = qknorm.inspect(converted, against=source)
    assert report.layers == report.against.layers and all(layer.bound for layer in report.layers)
    assert report.warnings == report.notes == report.differences == report.not_compared == ()


EVERY = (0, 1, 2, 3, 4, 5)
WINDOW = {"attention.sliding_window": 8}


@pytest.mark.parametrize(
    ("name", "config", "keys", "expected", "words"),
    [
        ("qwen3", {}, {"rope.freq_base": 1e4}, ("rope_base", EVERY), "is 10,000 and 1,000,000"),
        ("novel", {}, {"rope.freq_base": 1e4}, ("rope_base", ()), "rope_theta, or rope.freq_base"),
        ("qwen3", {"rope_scaling": YARN}, {}, ("rope_scaling", EVERY), "none, and yarn (factor 8"),
        (
            "qwen3",
            {"rope_scaling": YARN},
            GGUF_YARN | {"rope.freq_base": 1e4},
            ("rope_base", EVERY),
            "",
        ),
        (
            "qwen3",
            {"rope_scaling": YARN | {"attention_factor": 1}},
            GGUF_YARN,
            ("rope_scaling", EVERY),
            "attention_factor 1",
        ),
        ("apertus", {"rope_scaling": LLAMA3}, {}, ("rope_scaling", EVERY), "and llama3"),
        ("gemma3", {"rope_scaling": LINEAR}, WINDOW, ("rope_scaling", (5,)), "linear (factor 8)"),
        ("gemma3", {"rope_local_base_freq": 5e4}, WINDOW, ("rope_base", EVERY[:5]), "and 50,000"),
        # Each of these is as llama.cpp's source reads the key, or does without it.
        ("gemma3", {}, {}, ("rope_base", EVERY[:5]), "1,000,000 and 10,000"),
        ("gemma3", {}, {"attention.sliding_window": 0}, ("rope_base", EVERY[:5]), ""),
        ("gemma3", {}, WINDOW | {"attention.sliding_window_pattern": 3}, ("rope_base", (2,)), ""),
        ("gemma3", {}, WINDOW | {"rope.dimension_count_swa": 8}, ("rotary_dim", EVERY[:5]), ""),
        ("qwen3", {}, {"rope.freq_base": None}, ("rope_base", EVERY), "is 10,000 and"),
        ("qwen3", {}, {"rope.dimension_count": 8}, ("rotary_dim", EVERY), "8 and 16 channels"),
        ("qwen3", {}, {"rope.scaling.attn_factor": 2.0}, ("rope_scaling", EVERY), "attn_factor 2"),
        ("qwen3", {}, {"rope.scale_linear": 2.0}, ("rope_scaling", EVERY), "linear (factor 2)"),
        ("qwen3", {}, {"attention.head_count": 8}, ("heads", EVERY), "8 and 4 query heads"),
        ("qwen3", {}, {"attention.head_count_kv": [2, 4] * 3}, ("kv_heads", (1, 3, 5)), ""),
        *(
            (
                "qwen3",
                {"rope_scaling": YARN | ours},
                GGUF_YARN | theirs,
                ("rope_scaling", EVERY),
                "",
            )
            for ours, theirs in [  # which it writes, and does not read for this architecture
                ({"attention_factor": 1}, {"rope.scaling.yarn_attn_factor": 1.0}),
                ({"beta_slow": 0.01}, {"rope.scaling.yarn_beta_slow": 0.01}),
            ]
        ),
        ("qwen3vl", MROPE, {"rope.dimension_sections": [2, 3, 3, 0]}, ("rope_axes", EVERY), "012"),
        ("qwen3vl", MROPE, SECTIONS | {"rope.section_order": "zyxt"}, ("rope_axes", EVERY), ""),
        ("olmoe", {"clip_qkv": 8}, {}, ("extra_step", EVERY), "clip_qkv is set to 8"),
        ("exaone4", {}, WINDOW, ("rotary_dim", (3,)), "16 and 0"),  # unless it has 64 layers
        ("qwen3", {}, {"attention.layer_norm_rms_epsilon": 1e-5}, ("eps", ()), "1e-05 and 1e-06"),
        (
            "qwen35",
            HYBRID,
            QWEN35 | {"rope.dimension_count": 8},
            ("rotary_dim", EVERY),
            "rotates 8 and 4 channels",
        ),
    ],
)
def test_a_setting_that_a_conversion_lost_is_named(tmp_path, name, config, keys, expected, words):
    model_type, weights = name.replace("35", "3_5").replace("3vl", "3_vl"), random_weights(6)
    config = config | {"model_type": model_type, "num_hidden_layers": 6, "rope_theta": 1e6}
    source, keys = write_folder(tmp_path, weights, **config), {"rope.freq_base": 1e6} | keys
    converted = write_gguf(tmp_path / "a.gguf", plus(weights, model_type in OFFSET), name, 6, keys)
    report = qknorm.inspect(converted, against=source)
    assert kinds(report.differences) == [expected] and words in report.differences[0].message


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.scale": 0.3, "rope.freq_base_swa": 5.0, "attention.rope_pattern": [False] * 2},
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.scaling.alpha": 9.0},
        {"rope.scaling.yarn_attn_factor": 2.0, "rope.dimension_sections": [2, 3, 3, 0]},
        {"rope.scaling.type": "yarn", "rope.dimension_count": D},
    ],
)
def test_a_key_that_llama_cpp_does_not_act_on_is_no_difference(tmp_path, keys):
    source = write_folder(tmp_path, random_weights(), model_type="qwen3")
    converted = write_gguf(tmp_path / "a.gguf", random_weights(), "qwen3", keys=keys)
    report = qknorm.inspect(source, against=converted)
    assert report.differences == () and report.layers == report.against.layers


@pytest.mark.parametrize(
    ("name", "keys", "times"),
    [("qwen3", {}, [4, 4]), ("gemma3", PATTERN, [4, 4]), ("olmo2", PATTERN, [1, 4])],
)
def test_an_attention_factor_multiplies_the_bound_twice(tmp_path, name, keys, times):
    plain, longer = (
        qknorm.inspect(write_gguf(tmp_path / "a.gguf", random_weights(), name, keys=keys | more))
        for more in ({}, {"rope.scaling.attn_factor": 2.0})
    )
    assert [b.bound / a.bound for a, b in zip(plain.layers, longer.layers, strict=True)] == times


def test_qwen3_vls_own_sections_are_no_difference(tmp_path):
    keys = {"rope.dimension_sections": [24, 20, 20, 0], "attention.key_length": 128}
    config = {"model_type": "qwen3_vl", "head_dim": 128, "rope_theta": 1e4, "num_hidden_layers": 1}
    converted = write_gguf(tmp_path / "a.gguf", constant(1, 2, 128), "qwen3vl", 1, keys)
    source = write_folder(tmp_path, constant(1, 2, 128), **config)
    assert qknorm.inspect(source, against=converted).differences == ()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"model_type": "hunyuan_v1_dense", "rms_norm_eps": 1e-6}, {"model_type": "qwen3"}, "norm"),
        ({"model_type": "ergo", "rope_theta": 1e4}, {"model_type": "afmoe"}, "rope_pairs"),
        (GEMMA | {"model_type": "gemma4"}, {"num_kv_shared_layers": 0}, "key_layer"),
        ({"model_type": "qwen3"}, {"head_dim": 8}, "head_dim"),
        ({"model_type": "muse_glimmer"}, {"qk_scale_factor": 2}, "query_scale"),
        ({"model_type": "llama4"}, {"no_rope_layers": [1, 1, 0, 1]}, "rotary_dim"),
    ],
)
def test_two_configs_are_compared_whole(tmp_path, first, second, expected):
    a, b = (
        write_folder(tmp_path / name, random_weights(4), num_hidden_layers=4, **config)
        for name, config in (("a", first), ("b", first | second))
    )
    assert expected in [found.kind for found in qknorm.inspect(a, against=b).differences]


def test_a_setting_that_one_file_does_not_give_is_said_not_to_be_compared(tmp_path):
    source = write_folder(tmp_path, random_weights(), model_type="qwen3_vl", rope_theta=1e4)
    keys = {"attention.head_count_kv": None, "rope.dimension_count": D}
    converted = write_gguf(tmp_path / "a.gguf", random_weights(), "qwen3vl", keys=keys)
    report = qknorm.inspect(source, against=converted)
    assert report.differences == () and "Not compared" in str(report)
    assert report.to_dict()["not_compared"] == ["kv_heads", "eps", "rope_axes"]


def test_an_unknown_familys_pairs_are_not_compared_even_with_no_rope(tmp_path):
    a, b = (write_folder(tmp_path / x, random_weights(), model_type=x) for x in ("afmoe", "novel"))
    assert {"rope_pairs", "rope_axes"} <= set(qknorm.inspect(a, against=b).not_compared)


def test_mlx_stores_steps_multipliers(tmp_path):
    config, experts = (
        {"model_type": "step3p5"},
        {"model.layers.1.mlp.switch_mlp.up_proj.weight": [1]},
    )
    source = write_folder(tmp_path / "a", random_weights(), **config)
    converted = write_folder(tmp_path / "b", plus(random_weights(), 1), tensors=experts, **config)
    report = qknorm.inspect(converted, against=source)
    assert report.differences == () and report.layers == report.against.layers


@pytest.mark.parametrize("scale", [None, "weight_scale", "scale_weight"])
@pytest.mark.parametrize("dtype", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_fp8_weights_are_read_and_agree_with_their_source(tmp_path, dtype, scale):
    name, x = "blocks.0.attn.norm_q.", torch.linspace(0.3, 1.9, D)
    stored = (x * (8 if scale else 1)).to(getattr(torch, f"float8_{dtype}"))
    files = {"a": {"weight": stored} | ({scale: torch.tensor(1 / 8)} if scale else {})}
    files |= {"b": {"weight": x}, "c": {"weight": x.flip(0)}}
    for file, tensors in files.items():
        safetensors.torch.save_file({name + k: y for k, y in tensors.items()}, tmp_path / file)
    report = qknorm.inspect(tmp_path / "a", against=tmp_path / "b")
    assert report.layers[0].q_range == tuple(stored.float()[[0, -1]] / (8 if scale else 1))
    assert report.differences == ()
    assert qknorm.inspect(tmp_path / "a", against=tmp_path / "c").differences


@pytest.mark.parametrize("dtype", ["Q8_0", "Q4_0", "Q5_1"])
def test_ggufs_quantised_weights_are_read(tmp_path, dtype):
    name, x = "blocks.0.attn.norm_q.weight", np.linspace(0.3, 1.9, 128, dtype=np.float32)
    writer, dtype = gguf.GGUFWriter(tmp_path / "a.gguf", "flux"), gguf.GGMLQuantizationType[dtype]
    writer.add_tensor(name, gguf.quantize(x, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for source, expected in ((x, []), (x + 1, ["plus_one"])):
        folder = write_folder(tmp_path / "b", {}, tensors={name: source}, model_type=None)
        report = qknorm.inspect(tmp_path / "a.gguf", against=folder)
        assert [found.kind for found in report.differences] == expected
