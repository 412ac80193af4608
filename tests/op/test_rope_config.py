"""`Rope.from_config`, against transformers' own rotary modules."""

import copy
import importlib
import json

import numpy as np
import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING

from qknorm import Rope, qk_norm
from qknorm._spec.families import FAMILIES

GLOBAL, LOCAL = "full_attention", "sliding_attention"
SIZES = {"hidden_size": 192, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"max_position_embeddings": 4096}
TRAINED = {"original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 50 for i in range(24)]}
LONGROPE |= {"long_factor": [1.0 + i for i in range(24)]}

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="the tables are those of transformers 5"
)


def built(file):
    """The text config that transformers makes of a config.json."""
    name = file["model_type"]
    name = f"{name}_text" if f"{name}_text" in CONFIG_MAPPING else name
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    settings = {key: value for key, value in file.items() if key != "model_type"}
    return CONFIG_MAPPING[name](**copy.deepcopy(settings))


def turned_by_transformers(config, kind, positions):
    """Random heads `[1, T, 1, d]`, and the same after the family's own code has turned them."""
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    names = [n for n in vars(code) if n.endswith("RotaryEmbedding")]
    name = max(names, key=lambda n: ("Vision" not in n and "DiT" not in n, "Text" in n))
    layer = config.per_layer_config[kind] if getattr(config, "is_heterogeneous", 0) else config
    d = getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads
    x = torch.randn(1, positions.shape[-1], 1, d, generator=torch.Generator().manual_seed(0))
    by_type = [kind] if kind in config.rope_parameters else []
    tables = getattr(code, name)(config)(x, positions, *by_type)
    if torch.is_tensor(tables):
        return x, code.apply_rotary_emb(x, x, tables)[0]
    if config.model_type.startswith(("gemma3n", "gemma4")):
        return x, code.apply_rotary_pos_emb(x, *tables, unsqueeze_dim=2)
    width = d if config.model_type == "gpt_oss" else tables[0].shape[-1]
    y = code.apply_rotary_pos_emb(x[..., :width], x[..., :width], *tables, unsqueeze_dim=2)[0]
    return x, torch.cat([y, x[..., width:]], -1)


def check(file, kind=None, length=None):
    """The file, the config that transformers makes of it and what that saves all give its RoPE."""
    config, before = built(file), copy.deepcopy(file)
    rope = Rope.from_config(file, kind, length)
    assert file == before
    for spelling in (config, config.to_dict(), json.loads(config.to_json_string())):
        assert Rope.from_config(spelling, kind, length) == rope
    positions = torch.tensor([[0, 1, 7, 100, (length or 500) - 1]])
    if rope.axes:  # an image's tokens
        positions = torch.stack([positions.roll(axis) for axis in range(max(rope.axes) + 1)])
    x, expected = turned_by_transformers(config, kind, positions)
    got = qk_norm(x, None, rope=rope, positions=positions, norm=None)[0]
    # transformers' float32 angles are off by about 1e-7 of the position.
    furthest = positions.reshape(-1, 5).amax(0)[:, None, None]
    limit = 4 * (1e-6 + 2e-7 * furthest) * expected.abs().max()
    assert ((got - expected).abs() <= limit).all()
    return rope


WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 32}
COMPASS = {"rope_parameters": {GLOBAL: {"rope_type": "default", "rope_theta": 1e4}}}
HALF = {"partial_rotary_factor": 0.5}


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.norm])
def test_each_family_without_a_norm_turns_heads_as_its_own_code_does(name):
    """test_check_families.py runs the others' whole layers."""
    file = WIDE | {"model_type": name} | (HALF if name.startswith("glm") else {})
    kind = {"cohere2": LOCAL, "cohere_compass": GLOBAL}.get(name)
    check(file | (COMPASS if name == "cohere_compass" else {}), kind)
    if name not in ("phi3", "cohere_compass", "cosmos3_edge", "ernie4_5_vl_moe"):
        check(file | {"rope_scaling": LLAMA3 | TRAINED}, kind)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        LLAMA3,
        LLAMA3 | TRAINED,
        LLAMA3 | TRAINED | {"high_freq_factor": 1.0},
        YARN,
        {"type": "yarn", "factor": 4.0},
        YARN | {"factor": None},
        YARN | {"factor": 0.5},
        YARN | {"attention_factor": 0.8},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0},
        YARN | {"beta_fast": 1000.0, "beta_slow": 1e-9},
        YARN | {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
        YARN | {"truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 0},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize(("name", "share"), [("qwen3_moe", 1.0), ("glm4_moe", 0.5)])
def test_each_type_gives_transformers_tables(scaling, name, share):
    file = SIZES | {"model_type": name, "rope_theta": 5e4, "partial_rotary_factor": share}
    check(file | {"rope_scaling": scaling}, length=500)


@pytest.mark.parametrize(
    ("file", "length"),
    [
        *(
            ({"model_type": name, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, length)
            for name in ("llama", "nanochat")  # the second rotates backwards
            for length in (4096, 4097, 9000)
        ),
        *(
            ({"model_type": name, "rope_scaling": LONGROPE | more} | TRAINED, length)
            for name, more in [
                ("phi3", {}),
                ("phi3", {"type": "su"}),
                ("llama", {"factor": 3.0}),
                ("llama", {"attention_factor": 1.5}),
            ]
            for length in (512, 513)
        ),
        (
            {
                "model_type": "hunyuan_v1_dense",
                "head_dim": 32,
                "rope_scaling": {"type": "dynamic", "alpha": 1e3, "factor": 1.0},
            },
            None,
        ),
        ({"model_type": "minimax_m2", "rotary_dim": 64}, None),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500}, None),
        ({"model_type": "exaone4", "sliding_window": None, "layer_types": [GLOBAL] * 32}, None),
        ({"model_type": "gemma3", "num_hidden_layers": 2, "layer_types": [LOCAL] * 2}, LOCAL),
    ],
)
def test_lengths_and_families_own_keys_are_followed(file, length):
    check(SIZES | file, *((length, None) if length == LOCAL else (None, length)))


@pytest.mark.parametrize("kind", [GLOBAL, LOCAL])
@pytest.mark.parametrize(
    "file",
    [
        {
            "model_type": "gemma3",
            "rope_theta": 5e5,
            "rope_local_base_freq": 100,
            "rope_scaling": YARN,
        },
        {"model_type": "olmo3", "rope_scaling": YARN},
        {
            "model_type": "gemma4",
            "global_head_dim": 96,
            "rope_parameters": {
                LOCAL: {"rope_type": "default", "rope_theta": 1e3},
                GLOBAL: {"rope_type": "proportional", "rope_theta": 1e5, "factor": 2.0}
                | {"partial_rotary_factor": 0.3},
            },
        },
    ],
)
def test_each_kind_of_layer_has_its_own(file, kind):
    rope = check(SIZES | file, kind)
    nested = {"model_type": file["model_type"], "text_config": SIZES | file | {"model_type": None}}
    assert Rope.from_config(nested, kind) == rope


@pytest.mark.parametrize("more", [{"rope_type": "default"}, YARN], ids=["plain", "yarn"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, None) for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_omni_moe")),
        *((name, None) for name in ("qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe")),
        ("qwen3_vl", [4, 9, 2]),
        ("qwen3_5", [0, 30, 1]),
        ("qwen2_vl", [40, 0, 24]),
        ("qwen2_5_vl", [10, 20, 30, 4]),
        ("glm4v", [32, 8, 24]),
    ],
)
def test_an_images_tokens_turn_by_each_of_their_positions(name, sizes, more):
    sections = {"mrope_section": sizes} if sizes else {}
    text = WIDE | {"model_type": name, "rope_scaling": more | sections}
    rope = check(text)
    assert max(rope.axes) == 2
    assert Rope.from_config({"model_type": name, "text_config": text}) == rope


def test_whole_configs_give_their_language_models_axes():
    published = {"model_type": "qwen2_vl", "rope_theta": 1e6, **WIDE}
    published["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    expected = Rope(base=1e6, axes=[0] * 16 + [1] * 24 + [2] * 24)
    for config in (published, transformers.Qwen2VLConfig(), transformers.Qwen2_5OmniConfig()):
        assert Rope.from_config(config) == expected


def test_llama_4s_list_says_which_layers_rotate():
    file = {"model_type": "llama4_text", "attention_chunk_size": None, "no_rope_layers": [1, 1]}
    rope = check(file | {"num_hidden_layers": 2}, GLOBAL)
    assert rope == Rope.from_config(file) == Rope(base=5e5, interleaved=True)
    mixed = file | {"no_rope_layers": [1, 0]}
    with pytest.raises(ValueError, match="pass layer_type, as the number of a layer"):
        Rope.from_config(mixed, GLOBAL)
    assert Rope.from_config(mixed, 0) == rope
    with pytest.raises(ValueError, match="its layer 1 no RoPE"):
        Rope.from_config(mixed, 1)
    assert Rope.from_config({"model_type": "llama4"}, LOCAL) == rope


@pytest.mark.parametrize("name", ["gemma3", "gemma3n", "olmo3", "gemma4"])
@pytest.mark.parametrize("stray", [{"type": "default"}, {"rope_theta": 7.0}, YARN], ids=str)
def test_a_key_beside_the_layer_types_is_not_read(name, stray):
    by_type = {LOCAL: {"rope_type": "default", "rope_theta": 1e3}}
    by_type[GLOBAL] = {"rope_type": "linear", "rope_theta": 1e5, "factor": 2.0}
    file = {"model_type": name, "rope_parameters": by_type | stray}
    assert [check(file, kind) for kind in by_type] == [Rope(base=1e3), Rope(base=1e5, factor=2)]


def test_plain_configs_give_plain_ropes():
    text = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = transformers.Gemma3Config(text_config=text)
    assert Rope.from_config(config, GLOBAL) == Rope(base=1e6, factor=8)
    assert Rope.from_config(config, LOCAL) == Rope(base=1e4)
    assert Rope.from_config({"rope_theta": 500}) == Rope(base=500)


def test_frequencies_are_taken_in_float64():
    rope = Rope.from_config({"rope_theta": 1e6, "head_dim": 128, "rope_scaling": YARN})
    ends = [rope.frequencies[1], rope.frequencies[-1]]
    np.testing.assert_allclose(ends, [10 ** (-6 / 64), 10 ** (-6 * 63 / 64) / 4], rtol=1e-14)


QWEN = SIZES | {"model_type": "qwen3"}
BY_TYPE = {GLOBAL: {"rope_theta": 1e6}, LOCAL: None}


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("config.json", {}, "config must be a transformers config or its dict, but got str"),
        ({}, {}, "no rope_theta"),
        (QWEN | {"rope_parameters": {"rope_theta": None}}, {}, "no rope_theta"),
        (YARN | {"rope_theta": 1e4}, {}, "has 'rope_type', but no model_type"),
        ({"rope_theta": 1e4, "rotary_dim": 8}, {}, "has 'rotary_dim', but no model_type"),
        ({"rope_parameters": {"mrope_section": [2]}}, {}, "has 'mrope_section'"),
        *(({"model_type": n}, {}, "is not known") for n in ("deepseek_v3", "hy_v4_vl", "gptj")),
        ({"model_type": "gemma3_text"}, {}, "pass layer_type"),
        ({"model_type": "cohere2"}, {}, "pass layer_type"),
        ({"model_type": "gemma3_text"}, {"layer_type": "global"}, "layer_type must be one of"),
        (QWEN, {"layer_type": "linear_attention"}, "layer_type must be one of"),
        ({"model_type": "exaone4"}, {"layer_type": GLOBAL}, "full_attention layers no RoPE"),
        ({"rope_parameters": BY_TYPE}, {"layer_type": LOCAL}, "sliding_attention layers no RoPE"),
        (
            {"rope_parameters": BY_TYPE, "rope_scaling": YARN},
            {"layer_type": GLOBAL},
            "no layer type",
        ),
        (QWEN | {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, {}, "differ"),
        (QWEN | {"per_layer_config": {"1": {"head_dim": 8}}}, {}, "layers differ in their RoPE"),
        (QWEN | {"num_hidden_layers": 2}, {"layer_type": 2}, "but there are 2 layers"),
        (SIZES | {"model_type": "qwen2_vl"}, {}, "must add up to 24 pairs"),
        *(
            (WIDE | {"model_type": name, "rope_scaling": {"mrope_section": sizes}}, {}, words)
            for name, sizes, words in [
                ("hunyuan_vl", [16] * 4, "RopeTable.from_full"),
                ("ernie4_5_vl_moe", [20, 24, 20], r"must be \[n, n, m\]"),
                ("qwen3_vl", [32, 32], "3 or more counts"),
                ("qwen3_vl", [8, -1, "2"], "3 or more counts"),
            ]
        ),
        (QWEN | {"partial_rotary_factor": 0.5}, {}, "rotates the whole head"),
        (HALF | {"model_type": "mellum"}, {}, "rotates the whole head"),
        (SIZES | {"model_type": "phi", "partial_rotary_factor": 0.15}, {}, "gives 7"),
        (QWEN | {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "pass length"),
        (QWEN | {"rope_scaling": LONGROPE}, {}, "pass length"),
        (QWEN | {"rope_scaling": LONGROPE}, {"length": 9}, "24 entries, but RoPE rotates 64"),
        (QWEN, {"length": 0}, "length must be at least 1"),
        (QWEN | {"rope_scaling": {"type": "xpos"}}, {}, "rope_scaling.rope_type must be one of"),
        (
            QWEN | {"rope_scaling": YARN | {"factor": "4"}},
            {},
            "rope_scaling.factor must be a number",
        ),
        (QWEN | {"rope_scaling": YARN, "rope_theta": 1}, {}, "gives no yarn frequencies"),
        *(
            (
                {"model_type": "hunyuan_v1_dense", "head_dim": d}
                | {"rope_scaling": {"type": "dynamic", "alpha": alpha}},
                {},
                f"rope_scaling gives no base for {d} channels",
            )
            for d, alpha in ((2, 10.0), (4, 1e300))
        ),
        (QWEN | {"rope_scaling": YARN, "head_dim": 10**12}, {}, "the limit is 65536"),
        (
            {"model_type": "olmo3", "rope_scaling": YARN | {"truncate": False}},
            {"layer_type": GLOBAL},
            "truncate is false",
        ),
    ],
)
def test_what_cannot_be_known_is_refused(config, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rope.from_config(config, **arguments)
