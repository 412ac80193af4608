"""Reading Gemma 3's config.json."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import Gemma3Config, Gemma3TextConfig

import qknorm

SIZES_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
OLDER = SIZES_4B | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}
CURRENT = SIZES_4B | {
    "sliding_window": 1024,
    "layer_types": ["sliding_attention" if (i + 1) % 6 else "full_attention" for i in range(34)],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
SAVED_BY_5_16 = {"rope_theta": None, "rope_type": "default"}


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "modèle à moi" / "config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return qknorm.load_config(str(path))

    return load


@pytest.mark.parametrize(
    "config",
    [
        OLDER,
        OLDER | {"rope_scaling": {"type": "linear", "factor": 8.0}, "head_dim": 256.0},
        CURRENT,
        CURRENT | {"rope_parameters": CURRENT["rope_parameters"] | SAVED_BY_5_16},
        CURRENT | {"rope_parameters": CURRENT["rope_parameters"] | {"type": "default"}},
        CURRENT | SAVED_BY_5_16,
        {"model_type": "gemma3", "text_config": OLDER, "vision_config": {"hidden_size": 1}},
        {"text_config": CURRENT | {"model_type": "gemma3_text", "rope_scaling": None}},
    ],
)
def test_each_spelling_gives_the_preset(load, config):
    assert load(config) == qknorm.preset("gemma3-4b")


def test_what_transformers_saves_gives_the_preset(tmp_path):
    Gemma3Config(text_config=json.loads(json.dumps(OLDER))).save_pretrained(tmp_path)
    assert qknorm.load_config(tmp_path) == qknorm.preset("gemma3-4b")


def test_keys_left_out_have_transformers_defaults(load):
    assert load({"model_type": "gemma3_text"}) == load(Gemma3TextConfig().to_dict())


def test_every_setting_is_read(load):
    changes = {"rms_norm_eps": 1e-5, "query_pre_attn_scalar": 168, "attn_logit_softcapping": 30}
    changes |= {"sliding_window_pattern": 2, "rope_theta": 5e5, "rope_local_base_freq": 100}
    common = {"norm": qknorm.Norm(eps=1e-5), "block_eps": 1e-5, "soft_cap": 30}
    layer = replace(qknorm.preset("gemma3-4b")[0], query_scale=168**-0.5, **common)
    assert load(OLDER | changes)[:2] == (
        replace(layer, rope=qknorm.Rope(base=100)),
        replace(layer, rope=qknorm.Rope(base=5e5, factor=8), window=None),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8}}, "rope_scaling.rope_type is 'yarn'"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "llama3"}}}, "'llama3'"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters is 'rope_theta'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor must be a number"),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling.factor would have no effect"),
        ({"rope_scaling": 8}, "rope_scaling must be an object"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"attention_dropout": 0.1}, "attention_dropout is 0.1"),
        ({"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"layer_types": ["full_attention"]}, "layer_types must list .* 34 types, but got 1"),
        ({"layer_types": [["linear"]] * 34}, r"layer_types is \['linear'\]"),
        ({"sliding_window": None}, "lack sliding_window"),
        ({"hidden_size": "2560"}, "hidden_size must be an integer"),
        ({"rope_theta": "1e6"}, r"(?<!\.)rope_theta must be a number"),
        ({"rope_local_base_freq": -1}, "rope_local_base_freq must be positive"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be finite"),
        ({"num_hidden_layers": 10**12}, "the limit is 10000"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(load, changes, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        load(OLDER | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("start", ["\ufeff", "\ufeff\r\n"])
def test_a_file_with_a_mark_reads_as_a_clean_one(load, encoding, start):
    text = start + json.dumps(OLDER | {"name": "é"}, indent=1, ensure_ascii=False) + "\n\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == qknorm.preset("gemma3-4b")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark(load, encoding):
    assert load(json.dumps(OLDER).encode(encoding)) == qknorm.preset("gemma3-4b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"{}", "none of Gemma 3's settings"),
        (b"[1]", "holds a list"),
        (b'{"hidden_size": 8,', "not valid JSON.* line 1"),
        (b'{"head_dim": 8, "head_dim": 16}', "'head_dim' appears twice"),
        (b'{"name": "\xe9"}', "not UTF-8 text at byte 10"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested deeper than the limit of 64"),
        (b"[" * 10**6, "nested deeper than the limit of 64"),
        (b" " * 5_000_000, "larger than the limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_config_gets_its_cause(load, content, message):
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        load(content)


def test_a_layer_whose_rope_has_axes_decodes_as_it_prefills():
    rope = qknorm.Rope.from_config({"model_type": "qwen3_vl_text", "head_dim": 8})
    config = replace(qknorm.preset("gemma3-4b")[0], embed_dim=8, head_dim=8, rope=rope)
    layer, x = qknorm.torch.Attention(config).requires_grad_(False), torch.randn(2, 5, 8)
    positions, cache = torch.randint(99, (3, 2, 5)), layer.init_cache(2, 8, torch.float32)
    whole = layer(x, positions)
    layer(x[:, :4], positions[..., :4], cache=cache)
    torch.testing.assert_close(layer(x[:, 4:], positions[..., 4:], cache=cache), whole[:, 4:])
    assert not torch.allclose(layer(x, positions[0]), whole, atol=1e-4)
