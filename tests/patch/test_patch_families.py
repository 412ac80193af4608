"""A patched model computes what the unpatched one does. transformers' own code is the reference."""

import copy
import importlib.util

import pytest
import torch
import transformers
from marks import exhaustive
from patch_models import Rotations, all_fused, build, inputs_for, largest_error, outcome, token_ids

import qknorm

# How many of the small model's attention layers have QK-norm, and how many calls rotate.
FAMILIES = {
    "gemma3": (4, 4),
    "gemma3 multimodal": (4, 4),
    "gemma3n": (4, 6),  # q and k apart, and two layers borrow their keys
    "gemma4 vision": (4, 8),  # each half of a head is rotated by itself
    "t5gemma2": (8, 8),
    "qwen3": (4, 4),
    "qwen3_vl": (4, 4),
    "qwen3_next": (1, 1),
    "olmo2": (4, 4),
    "exaone4": (4, 2),  # global layers have no RoPE
    "glm4_moe": (4, 4),
    "cohere": (4, 4),
    "chameleon": (4, 4),
    "llama4": (3, 6),  # the norm follows RoPE, for q and k apart
    "hunyuan_v1_dense": (4, 8),
    "hunyuan_vl": (4, 8),  # the two channels of a pair have different angles
    "nanochat": (4, 8),
    "phi": (4, 4),  # RoPE gets a slice of the channels
    "stablelm": (4, 4),  # a norm for each head
    "muse_glimmer": (4, 3),  # the queries are scaled in between
    "sapiens2": (1, 1),  # the first tokens are not rotated
}


def build_or_skip(name, **options):
    if importlib.util.find_spec(f"transformers.models.{name.split()[0]}") is None:
        pytest.skip("this release of transformers lacks the family")
    if name == "stablelm" and transformers.__version__.startswith("4."):
        pytest.skip("this release of transformers cannot initialise the family with QK-norm")
    return build(name, **options)


def distance(found, expected):
    """The root mean square of the tensors' relative errors."""
    errors = [(found[k] - x).norm() / x.norm() for k, x in expected.items() if x.norm() > 1e-4]
    return torch.stack(errors).square().mean().sqrt()


ALIKE = ("gemma3 multimodal", "t5gemma2", "qwen3_next", "glm4_moe", "chameleon", "nanochat")


@pytest.mark.parametrize("name", [*[x for x in FAMILIES if x not in ALIKE], *exhaustive(*ALIKE)])
def test_family_is_fused_and_keeps_its_outputs_and_gradients(name):
    model = build_or_skip(name)
    inputs = inputs_for(name, model)
    expected = outcome(model, **inputs)
    report = qknorm.patch(model)
    assert (report.skipped, report.norm_only) == ({}, [])
    with all_fused(model, report.fused):
        assert largest_error(outcome(model, **inputs), expected) <= 1e-4
    with Rotations() as rotations, torch.no_grad():
        model(**inputs)
    assert (len(report.fused), rotations.count) == FAMILIES[name]


def outcome_in(name, model, dtype):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    return outcome(model, **inputs_for(name, model))


@pytest.mark.parametrize(
    "name", ["gemma3", *exhaustive("phi", "qwen3", "olmo2", "cohere", "llama4")]
)
def test_in_bfloat16_the_patch_is_no_further_from_float32(name):
    # Every expert takes every token: otherwise one routing that flips outweighs all rounding.
    routed = {"num_experts_per_tok": 4} if name == "llama4" else {}
    # Of the output and of the gradients, for the model's own code and the patch, over three models.
    distances = torch.zeros(2, 2)
    for seed in range(3):
        model = build_or_skip(name, seed=seed, **routed)
        exact, own = outcome_in(name, model, torch.float32), outcome_in(name, model, torch.bfloat16)
        fused = qknorm.patch(model).fused
        assert len(fused) == FAMILIES[name][0]
        with all_fused(model, fused):
            patched = outcome_in(name, model, torch.bfloat16)
        assert patched["output"].dtype == own["output"].dtype
        for i, keys in enumerate((["output"], exact.keys() - {"output"})):
            part = {key: exact[key] for key in keys}
            distances[i] += torch.stack([distance(own, part), distance(patched, part)])
    assert (distances[:, 1] <= 1.15 * distances[:, 0]).all()


def test_gemma_3_trains_to_the_same_losses_and_generates_the_same_tokens():
    own = build("gemma3")
    patched = copy.deepcopy(own)
    report = qknorm.patch(patched)
    assert len(report.fused) == 4
    nudged = copy.deepcopy(own)  # by one step of float32, to show how far training spreads that
    for weight in nudged.parameters():
        weight.data = weight.data.nextafter(torch.randn_like(weight))

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
        for step in range(50):
            ids = token_ids(step % 4)
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        tokens = model.eval().generate(token_ids()[:, :3], max_new_tokens=16, do_sample=False)
        return losses, tokens.tolist()

    expected_losses, expected_tokens = train(own)
    with all_fused(patched, report.fused):
        losses, tokens = train(patched)
    assert expected_losses[-1] < 0.7 * expected_losses[0]
    noise = max(abs(a - b) for a, b in zip(train(nudged)[0], expected_losses, strict=True))
    assert losses[:10] == pytest.approx(expected_losses[:10], rel=1e-5)
    assert losses == pytest.approx(expected_losses, abs=3 * noise) and noise < 1e-3
    assert tokens == expected_tokens


def test_a_layer_whose_rope_cannot_be_fused_has_its_norms_fused():
    model = build_or_skip(name := "olmoe", clip_qkv=0.5)
    inputs = inputs_for(name, model)
    expected = outcome(model, **inputs)
    report = qknorm.patch(model)
    assert len(report.norm_only) == 4 and report.fused == report.norm_only
    assert "between the norm and RoPE" in str(report)
    with all_fused(model, report.fused):
        assert largest_error(outcome(model, **inputs), expected) <= 1e-4


def test_a_layer_with_another_kind_of_norm_is_left_alone_with_the_reason():
    model = build_or_skip("dory")
    expected, report = outcome(model), qknorm.patch(model, norms=False)
    assert report.fused == []
    assert all("DoryL2Norm is no RMSNorm or LayerNorm" in why for why in report.skipped.values())
    assert largest_error(outcome(model), expected) == 0
