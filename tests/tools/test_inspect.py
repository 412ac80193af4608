"""What inspect reports, against models that transformers builds, saves and runs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from checkpoints import (
    GEMMA,
    MODELS,
    NAME,
    TINY,
    D,
    cases,
    kinds,
    plus,
    random_weights,
    write_folder,
    write_gguf,
)
from transformers import AttentionInterface, AutoConfig, AutoModel

import qknorm
from qknorm._cli import main

SIDES = ("q", "k", "query", "key")


def randomised(model):
    for name, weight in model.named_parameters():
        if any(f".{side}_{kind}" in name for side in SIDES for kind in ("norm", "layernorm")):
            weight.data = torch.randn_like(weight)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_model_gives_one_table_however_it_is_saved(tmp_path, dtype):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=GEMMA, vision_config=vision, mm_tokens_per_image=4
    )
    multimodal = randomised(transformers.Gemma3ForConditionalGeneration(config)).to(dtype)
    text = transformers.Gemma3ForCausalLM(config.text_config).to(dtype)
    text.model.load_state_dict(multimodal.model.language_model.state_dict())
    text.save_pretrained(tmp_path / "whole")
    text.model.save_pretrained(tmp_path / "base")
    text.save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    multimodal.save_pretrained(tmp_path / "multimodal")
    multipliers = {
        (i, side): 1 + getattr(layer.self_attn, f"{side}_norm").weight.detach().float().numpy()
        for i, layer in enumerate(text.model.layers)
        for side in "qk"
    }
    write_gguf(tmp_path / "model.gguf", multipliers)
    (tmp_path / "split").mkdir()
    write_gguf(tmp_path / "split/model.gguf", multipliers, split_max_tensors=2)

    first = qknorm.inspect(tmp_path / "whole")
    for layer in first.layers:
        q, k = (multipliers[layer.index, side] for side in "qk")
        assert (layer.q_range, layer.k_range) == ((q.min(), q.max()), (k.min(), k.max()))
    assert len(first.layers) == 2
    shard = sorted((tmp_path / "sharded").glob("model-*"))[1]
    others = ["base", "sharded", "multimodal", "model.gguf", "split", "whole/model.safetensors"]
    for other in [*others, "sharded/model.safetensors.index.json", shard]:
        report = qknorm.inspect(tmp_path / other, against=tmp_path / "whole")
        assert report.layers == first.layers
        assert report.warnings == report.notes == report.differences == ()
        assert str(report).splitlines()[1:4] == str(first).splitlines()[1:]


def test_the_bound_takes_the_larger_multiplier_of_each_pair(tmp_path):
    q, k = np.zeros((2, D))
    q[1], k[1 + D // 2], k[2] = 2, -5, 4  # multipliers 3 and -4 in one pair, 5 in another
    folder = write_folder(tmp_path, {(0, "q"): q, (0, "k"): k}, query_pre_attn_scalar=25)
    assert qknorm.inspect(folder).layers[0].bound == pytest.approx(D * 3 * 4 / 5)


@pytest.mark.parametrize(("model_type", "settings"), cases(MODELS))
def test_an_adversary_comes_near_the_bound_and_never_passes_it(tmp_path, model_type, settings):
    """Each token puts all its length into one channel, and the model's own code does the rest."""
    largest = {}

    def attention(module, q, k, v, mask, scaling=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        largest[module.layer_idx] = float((q @ k.mT).abs().max()) * scaling
        return v.transpose(1, 2), None

    def one_hot(module, inputs, output):
        tokens, width = output.shape[1:]
        y = 1e3 * torch.eye(width)[torch.arange(tokens) % width]
        # Where each head has its own norm, every head can be driven at once.
        return y[None] + (torch.arange(tokens) % 7 == 0)[:, None] * torch.randn_like(output) * 100

    AttentionInterface.register("adversary", attention)
    config = AutoConfig.for_model(model_type, **TINY | settings)
    model = randomised(AutoModel.from_config(config, attn_implementation="adversary")).eval()
    model.save_pretrained(tmp_path)
    for name, module in model.named_modules():
        if name.endswith(("self_attn.q_proj", "self_attn.k_proj")):
            module.register_forward_hook(one_hot)
    # Far-apart positions turn even the slowest pair to every angle.
    positions = torch.randint(0, 2**24, (1, 512))
    with torch.no_grad():
        model(torch.ones_like(positions), position_ids=positions, attention_mask=positions >= 0)

    report = qknorm.inspect(tmp_path)
    assert report.warnings == report.notes == ()
    assert [layer.index for layer in report.layers] == sorted(largest)
    for layer in report.layers:
        near = 0.7 if model_type == "cohere" else 0.9  # a head less its mean fills no one channel
        assert near * layer.bound < largest[layer.index] <= layer.bound * (1 + 1e-5)


def test_a_layer_norms_biases_count_and_are_compared(tmp_path):
    def write(folder, k_bias):
        biases = {NAME.format(0, "q"): 3 * np.eye(D)[0], NAME.format(0, "k"): k_bias * np.eye(D)[4]}
        biases = {name.replace(".weight", ".bias"): x for name, x in biases.items()}
        weights = {(0, "q"): np.full(D, 0.5), (0, "k"): np.full(D, 2)}
        config = {"model_type": "phi", "qk_layernorm": True, "num_hidden_layers": 1}
        return write_folder(tmp_path / folder, weights, tensors=biases, **config)

    # RoPE can turn channel 4 onto channel 0, so each side's length and its bias's add up.
    report = qknorm.inspect(write("a", 5), against=write("b", 0))
    assert report.layers[0].bound == pytest.approx((0.5 * 4 + 3) * (2 * 4 + 5) / 4)
    assert kinds(report.differences) == [("values", (0,))] and "k bias" in str(report)


def test_gguf_takes_the_27b_scale_from_the_width(tmp_path):
    weights = {(0, "q"): np.ones(128), (0, "k"): np.full(128, 2)}
    keys = {"embedding_length": 5376, "attention.head_count": 32, "attention.key_length": 128}
    layer = qknorm.inspect(write_gguf(tmp_path / "a.gguf", weights, layers=62, keys=keys)).layers[0]
    assert layer.bound == pytest.approx(168**-0.5 * 128 * 2)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "zaya"}, "query scale of zaya are not known"),
        ({"model_type": None}, "no config.json"),
        ({"model_type": "qwen3", "rope_scaling": {"type": "novel"}}, "but got 'novel'"),
        ({"model_type": "olmo2", "head_dim": 5}, "do not fit heads of 5"),
        ({"model_type": "olmo2", "head_dim": None, "hidden_size": None}, "lack hidden_size"),
    ],
)
def test_a_bound_that_cannot_be_known_is_not_guessed(tmp_path, config, words):
    report = qknorm.inspect(write_folder(tmp_path, random_weights(), **config))
    assert [layer.bound for layer in report.layers] == [None, None]
    assert kinds(report.notes) == [("no_bound", (0, 1))] and words in str(report)


def test_without_a_config_the_ranges_are_of_the_stored_weights(tmp_path):
    weights = random_weights()
    (write_folder(tmp_path, weights) / "config.json").unlink()
    report = qknorm.inspect(tmp_path)
    assert report.weight_offset is None and "q weight" in str(report)
    assert report.layers[1].k_range == (weights[1, "k"].min(), weights[1, "k"].max())


@pytest.mark.parametrize(
    ("name", "keys"), [("novel", {}), ("qwen3", {"rope.scaling.type": "longrope"})]
)
def test_a_gguf_file_that_says_too_little_has_ranges_and_no_bound(tmp_path, name, keys):
    report = qknorm.inspect(write_gguf(tmp_path / "a.gguf", random_weights(), name, keys=keys))
    assert report.weight_offset == 0 and kinds(report.notes) == [("no_bound", (0, 1))]


@pytest.mark.parametrize("model_type", ["llama", "glm4_moe"])
def test_a_model_without_qk_norm_is_said_to_have_none(tmp_path, model_type):
    report = qknorm.inspect(write_folder(tmp_path, {}, model_type=model_type))
    assert report.layers == report.warnings == () and "no QK-norm weights" in str(report)


def test_a_vision_tower_is_left_out_and_named(tmp_path):
    file = write_folder(tmp_path, random_weights()) / "model.safetensors"
    tower = {f"tower.layers.{i}.self_attn.q_norm.weight": np.ones(4) for i in range(9)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | tower, file)
    report = qknorm.inspect(tmp_path)
    assert len(report.layers) == 2 and "weights under tower.layers." in str(report)


def test_missing_non_finite_tied_and_zero_weights_are_warned_of(tmp_path):
    weights = random_weights(7)
    del weights[0, "k"]
    weights[1, "q"][3], weights[2, "q"][0] = np.nan, np.inf
    weights[3, "k"] = weights[3, "q"]
    weights[4, "q"], weights[5, "k"] = np.zeros(D), np.full(D, -1)
    report = qknorm.inspect(write_folder(tmp_path, weights, num_hidden_layers=8))
    assert kinds(report.warnings) == [
        ("missing", (0, 7)),
        ("non_finite", (1, 2)),
        ("tied", (3,)),
        ("zero", (4,)),
        ("zero", (5,)),
        ("missing", (7,)),
    ]
    assert [layer.index for layer in report.layers if layer.bound is None] == [0, 1, 2, 7]
    assert report.layers[5].bound == 0 and "Warning: layers 1-2: the q weight" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (lambda w: plus(w, 1), []),
        (lambda w: plus(w, 2), [("plus_one", (0, 1))]),
        (lambda w: w, [("minus_one", (0, 1))]),
        (
            lambda w: plus(w | {(1, "q"): w[1, "k"], (1, "k"): w[1, "q"]}, 1),
            [("swapped", (1,))] * 2,
        ),
        (lambda w: plus(w | {(1, "q"): w[1, "q"] + 1e-3}, 1), [("values", (1,))]),
        (lambda w: plus(w | {(0, "k"): w[0, "k"][:8]}, 1), [("shape", (0,))]),
        (lambda w: plus({key: w[key] for key in list(w)[1:]}, 1), [("missing", (0,))]),
    ],
)
def test_a_conversion_is_compared_with_its_source(tmp_path, convert, expected):
    weights = random_weights()
    folder = write_folder(tmp_path, weights)
    converted = write_gguf(tmp_path / "a.gguf", convert(weights))
    assert kinds(qknorm.inspect(folder, against=converted).differences) == expected
    assert main(["inspect", str(folder), "--against", str(converted)]) == bool(expected)


def test_adding_1_in_bfloat16_is_within_rounding(tmp_path):
    model = randomised(AutoModel.from_config(transformers.Gemma3TextConfig(**GEMMA))).bfloat16()
    model.save_pretrained(tmp_path)
    name = "layers.{}.self_attn.{}_norm.weight"
    weights = {key: 1 + model.state_dict()[name.format(*key)] for key in random_weights()}
    converted = write_gguf(tmp_path / "a.gguf", {key: x.float() for key, x in weights.items()})
    report = qknorm.inspect(tmp_path, against=converted)
    assert report.differences == () and report.layers != report.against.layers


def test_a_query_scale_that_gguf_cannot_hold_is_a_difference(tmp_path):
    folder = write_folder(tmp_path, random_weights(), query_pre_attn_scalar=25)
    converted = write_gguf(tmp_path / "a.gguf", plus(random_weights(), 1))
    assert "scales are 0.2 and 0.25" in str(qknorm.inspect(folder, against=converted))


def test_an_unknown_family_is_compared_as_stored(tmp_path):
    folder = write_folder(tmp_path / "a", random_weights(), model_type="novel")
    assert (
        qknorm.inspect(folder, against=write_folder(tmp_path, random_weights())).differences == ()
    )
    converted = write_gguf(tmp_path / "a.gguf", plus(random_weights(), 1), "novel")
    assert "stored weights are larger by 1" in str(qknorm.inspect(folder, against=converted))


def test_the_command_prints_plots_and_writes_the_stored_format(tmp_path, capsys):
    folder = write_folder(
        tmp_path / "é [b] $\\x$ \x1b"[:-1], random_weights(), model_type="a\x1b[0m"
    )
    plot, report = tmp_path / "plot.svg", tmp_path / "report.json"
    other = str(write_folder(tmp_path, random_weights()))
    flags = ["--against", other, "--plot", str(plot), "--json", str(report)]
    assert main(["inspect", str(folder), *flags]) == 0
    text = capsys.readouterr().out
    assert str(folder) in text and "\x1b" not in text and "$\\x$" in plot.read_text("utf-8")
    q, k = (np.abs(1 + random_weights()[0, side]).reshape(2, -1).max(0) for side in "qk")
    bound = D**-0.5 * D * float((q * k).max())
    assert f"{math.ceil(bound * 10) / 10}" in text

    sample = Path(__file__).parents[1] / "formats/inspect-v1.json"
    new, old = (json.loads(path.read_text()) for path in (report, sample))
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert new.keys() >= old.keys() and new["notes"][0].keys() >= old["differences"][0].keys()
    for now, then in zip(new["against"]["layers"], old["layers"], strict=True):
        assert now.keys() >= then.keys()
