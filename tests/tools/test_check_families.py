"""Each row of the table of families, against transformers' own layers as they run."""

import copy
import json
import sys

import numpy as np
import patch_models
import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING

import qknorm
from qknorm._spec.description import Description
from qknorm._spec.families import FAMILIES
from qknorm._spec.model_config import read_model

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="the rows are those of transformers 5"
)

WITH_A_NORM = [name for name, family in FAMILIES.items() if family.norm]
# What no config says of them is in docs/inspect.md.
NOT_DESCRIBED = {"blt", "dory", "esmfold2", "sapiens2", "timesfm2_5", "zaya"}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
MIXED = {"layer_types": [LOCAL, GLOBAL] * 2, "sliding_window": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
STEP = MIXED | {"rope_theta": [1e3, 5e6] * 2, "partial_rotary_factors": [1.0, 0.5] * 2}
STEP |= {"rope_scaling": YARN, "attention_other_setting": {"num_attention_heads": 6}}
PLAIN = {"rope_type": "default", "rope_theta": 1e3}
HALF = MIXED | {"partial_rotary_factor": 0.5}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [0, 8, 0]}
# Settings that reach a row's other rules.
VARIANTS = [
    ("llama4", {"attention_chunk_size": None, "no_rope_layers": [1, 0, 0, 1]}),
    ("step3p7", STEP),
    ("minimax_m3_vl", {"partial_rotary_factor": 0.5}),
    ("minimax_m2", {"rotary_dim": 8}),
    ("molmo2", {"qk_norm_type": "olmo", "rope_scaling": YARN, "rope_scaling_layers": [1]}),
    ("laguna", MIXED | {"num_attention_heads_per_layer": [6, 4] * 2}),
    ("laguna", HALF | {"rope_parameters": {LOCAL: {**PLAIN}, GLOBAL: {**PLAIN}}}),
    ("laguna", HALF | {"rope_parameters": {LOCAL: {**PLAIN}, GLOBAL: PLAIN | YARN}}),
    ("mellum", MIXED),
    ("idefics", {"cross_layer_interval": 2}),
    ("olmo3", {"rope_scaling": YARN}),
    ("olmo_hybrid", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}),
    ("exaone4", {"sliding_window": None, "layer_types": [GLOBAL] * 4}),
    ("glm4_moe", {"use_qk_norm": False}),
    ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("muse_glimmer", {"layer_rope_theta": [0, 1e4, 0, 1e4]}),
    ("kolibri1_1", {"num_hidden_layers": 10}),
    ("lfm3", {"num_hidden_layers": 5}),
    ("qwen3_5", {"partial_rotary_factor": 1.0}),
    ("hunyuan_v1_dense", {"rope_scaling": {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}}),
    ("hunyuan_vl", {"rope_scaling": SECTIONS}),
]
QUICK = "gemma3n llama4 step3p7 minimax_m3_vl qwen3_vl nanochat stablelm phi glm_ocr molmo2"
CASES = [
    (name, {}) for name in patch_models.families() if name not in {*NOT_DESCRIBED, "hunyuan_vl"}
]
CASES = [
    pytest.param(
        *case, id=case[0], marks=[] if case[0] in QUICK.split() else pytest.mark.exhaustive
    )
    for case in CASES + VARIANTS
]


def part(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def norm_in(module, side):
    long = {"q": "query", "k": "key"}[side]
    names = f"{side}_norm", f"{side}_layernorm", f"{side}_layer_norm", f"{long}_layernorm"
    found = part(module, *names, "qk_norm")
    return None if isinstance(found, torch.nn.Identity) else found


def attention_calls(name, model, monkeypatch):
    """For each layer: its heads before the stage, its positions, and what attention is given."""
    calls, before, positions = {}, {}, []

    def attention(module, q, k, v, *_, scaling, **__):
        calls[module] = before.pop(module, None), positions[-1:], q * scaling, k
        return v[:, :1, :1].expand(*q.shape[:3], -1).transpose(1, 2).contiguous() + 1, None

    def far_apart(module, args, kwargs):
        given = kwargs.get("position_ids", args[1] if len(args) > 1 else None)
        positions.append(torch.randint(500, given.shape, generator=torch.manual_seed(0)))
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": positions[-1]}
        return (args[0], positions[-1], *args[2:]), kwargs

    def keep(module, key, of_output):
        return lambda _, x, y: before.setdefault(module, {}).update({key: y if of_output else x[0]})

    for module in model.modules():
        code, kind = sys.modules[type(module).__module__], type(module).__name__
        if kind.endswith("RotaryEmbedding"):
            module.register_forward_pre_hook(far_apart, with_kwargs=True)
        if kind.endswith("Attention") and hasattr(module, "scaling") | hasattr(module, "scale"):
            if "transformers." not in code.__name__:
                continue
            module.config._attn_implementation = "eager"
            monkeypatch.setattr(code, "eager_attention_forward", attention, raising=False)
            for side in "qk":
                if projection := part(module, f"{side}_proj"):
                    projection.register_forward_hook(keep(module, f"{side}_proj", True))
                if norm := norm_in(module, side):
                    norm.register_forward_hook(keep(module, f"{side}_norm", False))
    with torch.no_grad():
        model(**patch_models.inputs_for(name, model))
    return calls


def as_heads(x, like):
    """`[B, T, H, d]`, where `like` is `[B, H, T, d]`."""
    b, h, t, d = like.shape
    heads_first = x.shape == like.shape and (h != t or x.stride(1) < x.stride(2))
    return (x.transpose(1, 2) if heads_first else x).reshape(b, -1, h, d)


def parameter(norm, kind):
    found = [x.detach() for key, x in (norm or torch.nn.Module()).named_parameters() if kind in key]
    return torch.stack(found).squeeze(0) if found else None


@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_row_gives_what_its_layers_compute(name, options, monkeypatch, tmp_path):
    model = patch_models.build(name, **options)
    paths, held = {module: path for path, module in model.named_modules()}, {}
    for module, call in attention_calls(name, model, monkeypatch).items():
        before, positions, *expected = call
        found = read_model(json.loads(module.config.to_json_string()))
        if not found.family.norm or (name == "idefics") != ("gated_cross" in paths[module]):
            assert not norm_in(module, "q") or name == "idefics"
            continue
        if type(module).__name__ == "CohereAsrV2CrossAttention":
            continue
        index = int([word for word in paths[module].split(".") if word.isdigit()][-1])
        stage = Description(found, index)
        config, norms = stage.layer_config(), [norm_in(module, side) for side in "qk"]
        assert stage.layer.attends and bool(config.norm) == bool(norms[0])
        assert expected[0].shape[1::2] == (config.num_heads, config.head_dim)
        assert expected[1].shape[1] == config.num_kv_heads
        held[index] = expected[1]
        if stage.key_layer != index:
            assert expected[1] is held[stage.key_layer] or name == "kolibri1_1"
        if stage.extra_step:
            continue
        shared = norms[0] is norms[1] or not config.norm or config.norm.after_rope
        positions = config.rope and positions[0]
        if config.rope and "Vision" in type(module).__name__:
            positions = positions.T[:, None]
        if config.rope and (axes := config.rope.axes) and (len(axes) < 3 or name == "hunyuan_vl"):
            positions = positions[: max(axes) + 1]  # these small configs leave the last axis unused
        for i, side in enumerate("qk" if stage.key_layer == index else "q"):
            x = as_heads(before[f"{side}_{'proj' if shared else 'norm'}"], expected[i])
            if name == "t5gemma2" and side == "k" and "decoder" in paths[module]:
                continue  # they are joined with the encoder's
            weight, bias = (parameter(norms[i], kind) for kind in ("weight", "bias"))
            size = "none" if weight is None else "for each head" if weight.ndim > 1 else "shared"
            assert not config.norm or size == stage.family.weights
            got = qknorm.reference.qk_norm(
                *(x, None, weight),
                q_bias=bias,
                rope=config.rope,
                positions=positions[..., -x.shape[1] :] if config.rope else None,
                norm=config.norm,
                query_scale=config.query_scale if side == "q" else 1,
            )[0]
            if name != "kolibri1_1" or side == "q" or stage.layer.local:  # or they are quantised
                np.testing.assert_allclose(got, expected[i].transpose(1, 2), atol=3e-4)
    assert held

    model.save_pretrained(tmp_path)
    if options.get("use_qk_norm", True):
        report = qknorm.inspect(tmp_path, against=model)
        assert report.layers == report.against.layers and report.layers
        assert report.warnings == report.differences == report.not_compared == ()
        assert name == "beam" or all(layer.bound for layer in report.layers)


def stages(config):
    model = read_model(config)
    for index in range(model.layer_count()):
        stage = Description(model, index)
        context = stage.layer.get("max_position_embeddings")
        yield stage.layer.attends and (stage.layer_config(), stage.key_layer, context)


@pytest.mark.parametrize("name", sorted({*WITH_A_NORM} - {"step3p7", "exaone4_5", "mllama"}))
def test_a_key_that_is_left_out_has_transformers_default(name):
    """The three that are left out only wrap another's config."""
    if not (known := [x for x in (f"{name}_text", name) if x in CONFIG_MAPPING]):
        pytest.skip(f"this transformers has no {name}")
    given = {"hidden_size": 1536, "num_attention_heads": 192, "num_hidden_layers": 42}
    if name == "hunyuan_vl":
        given["rope_scaling"] = SECTIONS | {"mrope_section": [4, 0, 0]}
    config = CONFIG_MAPPING[known[0]](**copy.deepcopy(given))
    saved = json.loads(config.to_json_string(use_diff=False))
    assert list(stages(given | {"model_type": name})) == list(stages(saved))
