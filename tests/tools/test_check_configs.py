"""`qknorm check --config`, against each family's own attention in transformers."""

import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checkpoints import MODELS, TINY, YARN, D, cases
from transformers import AttentionInterface, AutoConfig, AutoModel, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from qknorm._cli import main

KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
OTHERS = [
    ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window_pattern": 2}),
    ("gemma4_text", KEYS_AS_VALUES | {"global_head_dim": 32, "vocab_size_per_layer_input": 8}),
    ("exaone4", {"sliding_window_pattern": 2}),
    ("glm4_moe", dict(MODELS)["glm4_moe"] | {"use_qk_norm": False}),
    ("llama4_text", dict(MODELS)["llama4_text"] | {"no_rope_layers": [1, 0]}),
]
NORMS = {"q": re.compile("q(uery)?_(layer)?norm"), "k": re.compile("k(ey)?_(layer)?norm")}
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def stage_of(model, index):
    """A port that puts q and k in place of a layer's projections, and reads its attention call."""
    layer, seen = model.layers[index].self_attn, {}

    def attention(module, q, k, v, mask, scaling=None, **_):
        seen[module] = q.transpose(1, 2) * scaling, k.transpose(1, 2)
        return q.transpose(1, 2), None

    def stage(q, k, q_weight, k_weight, positions):
        def put(x):  # each head of the hybrid Qwens' queries has its gate beside it
            return lambda _, __, y: x.repeat(1, 1, 1, y.numel() // x.numel()).view(y.shape)

        AttentionInterface.register("probed", attention)
        for side, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
            getattr(layer, f"{side}_proj").register_forward_hook(put(x))
            if weight is not None:
                getattr(layer, next(filter(NORMS[side].fullmatch, dir(layer)))).weight.copy_(weight)
        ids = torch.ones(q.shape[:2], dtype=torch.long)
        model(ids, position_ids=positions, attention_mask=ids > 0)
        return seen[layer]

    return stage


@pytest.mark.parametrize(("model_type", "settings"), cases(MODELS + OTHERS))
def test_each_familys_own_code_passes(model_type, settings, monkeypatch, capsys):
    AttentionInterface.register("probed", None)
    config = AutoConfig.for_model(model_type, **TINY | settings)
    config.save_pretrained(".")
    model = AutoModel.from_config(config, attn_implementation="probed").eval()
    for index in (i for i in (0, 1) if hasattr(model.layers[i], "self_attn")):
        port = types.SimpleNamespace(stage=stage_of(model, index))
        monkeypatch.setitem(sys.modules, "port", port)
        assert main(f"check port:stage --config . --layer {index} --framework torch".split()) == 0
    assert "Note" not in capsys.readouterr().out


def probe_for(config, *flags):
    Path("config.json").write_text(json.dumps(config))
    assert main(["check", "--write-probe", "probe.json", "--config", ".", *flags]) == 0
    return json.loads(Path("probe.json").read_text())


def test_a_probe_file_keeps_scaled_frequencies():
    """The port is transformers' table, applied by hand."""
    config = Qwen3Config(**TINY, rope_parameters=YARN | {"rope_theta": 1e4})
    probe = probe_for(config.to_dict(), "--unscaled")
    q, k = (
        F.rms_norm(torch.tensor(probe[side]), [D], torch.tensor(probe[f"{side}_weight"]), 1e-6)
        for side in "qk"
    )
    cos, sin = qwen3.Qwen3RotaryEmbedding(config)(q, torch.tensor(probe["positions"]))
    q, k = qwen3.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
    np.savez("outputs.npz", q=q, k=k)
    assert main(["check", "--compare", "probe.json", "outputs.npz"]) == 0


def test_a_model_whose_qk_norm_is_its_towers_has_that_checked(capsys):
    config = probe_for(AutoConfig.for_model("glm_ocr").to_dict())["config"]
    assert (config["head_dim"], config["rope"]["axes"]) == (64, [0] * 16 + [1] * 16)
    assert "Layer of glm_ocr_vision" in capsys.readouterr().out


@pytest.mark.parametrize("context", [4096, 40_960])
def test_positions_reach_the_end_of_the_configs_context(context):
    probe = probe_for(TINY | {"model_type": "qwen3", "max_position_embeddings": context})
    assert np.max(probe["positions"]) == context - 1


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"model_type": "llama"}, "", "model_type is 'llama', but must be one of gemma3, "),
        ({}, "", "model_type is None"),
        (TINY | {"model_type": "qwen3"}, "--layer 2", "has layers 0 to 1"),
        (TINY | {"model_type": "qwen3_5", "num_hidden_layers": 8}, "--layer 0", "do: 3, 7"),
        ({"model_type": "qwen3"}, "", "lack num_attention_heads"),
        (TINY | {"model_type": "qwen3", "rope_scaling": {"type": "novel"}}, "", "but got 'novel'"),
        (TINY | {"model_type": "qwen3", "head_dim": 10**9}, "", "the limit is"),
        (TINY | {"model_type": "qwen3", "num_attention_heads": 10**9}, "", "over the limit"),
        (TINY | {"model_type": "beam"}, "--layer 1", "attention_scaling is set"),
        (TINY | {"model_type": "olmoe", "clip_qkv": 8}, "", "clip_qkv is set"),
        (TINY | {"model_type": "qwen3", "rope_theta": None}, "", "gives no rope_theta"),
        (TINY | {"model_type": "qwen3", "rms_norm_eps": None}, "", "lack rms_norm_eps"),
        (TINY | {"layer_types": ["full_attention"]}, "--layer 1", "no entry for layer 1"),
    ],
)
def test_a_config_that_gives_no_stage_is_refused(config, flags, words, capsys):
    Path("config.json").write_text(json.dumps(config))
    assert main(f"check --write-probe p.json --config config.json {flags}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "config.json: " in line and words in line
