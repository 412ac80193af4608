"""Attention, the block and their caches, in both frameworks."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from backends import BF16
from flax.traverse_util import unflatten_dict
from layer_cases import (
    FlaxLayer,
    TorchLayer,
    assert_close,
    attention_by_the_book,
    block_by_the_book,
    random_params,
    small_config,
)

import qknorm
from qknorm import Norm, Rope

GOLDEN = Path(__file__).parents[1] / "golden"
BLOCKS = json.loads((GOLDEN / "cases.json").read_text())["blocks"]
CONFIGS = {
    "global": small_config(),
    "local": small_config(window=5),
    "wide-window": small_config(window=70, num_kv_heads=1),
    "own-key-alone": small_config(window=1, num_kv_heads=4),
    "gemma2": small_config(window=5, norm=None, soft_cap=2.0),
    "scaled-rope": small_config(rope=Rope(frequencies=(0.9, 0.2, 0), magnitude=1.2)),
    "olmo-without-rope": small_config(norm=Norm(extent="projection", weight_offset=0), rope=None),
}


@pytest.fixture(params=[TorchLayer, FlaxLayer], ids=["torch", "flax"])
def layer_of(request):
    return request.param


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def ragged(tokens):
    """Two rows of documents: the first padded on the left, the second in the middle and right."""
    index = np.arange(tokens)
    mask = np.stack([index >= 3, (index != 4) & (index < tokens - 2)])
    return {"mask": mask, "segment_ids": np.stack([index // 90, (index > 6) - 3])}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_official_implementation_is_matched(layer_of, name):
    with np.load(GOLDEN / "block.npz") as file:
        flat = {key: file[key] for key in file}
    case, fields = unflatten_dict(flat, sep="/")[name], dict(BLOCKS[name])
    fields["rope"] = Rope(base=fields.pop("base"), factor=fields.pop("factor"))
    fields["norm"] = Norm() if fields.pop("use_qk_norm") else None
    config, inputs = qknorm.LayerConfig(**fields), (case["x"], case["positions"])

    block = layer_of(config, case["params"], "Block")
    assert_close(block(*inputs), case["block_out"], 5e-5)
    assert_close(block.gradients(case["dblock_out"], *inputs)[0], case["dx"], 5e-5)
    attention = layer_of(config, case["params"]["attn"])
    assert_close(attention(*inputs), case["attention_out"], 5e-5)

    batch, tokens = case["x"].shape[:2]
    attention.start_cache(batch, tokens)
    assert_close(attention(*inputs), case["attention_out"], 5e-5)
    slots = config.window or tokens
    kept = np.arange(tokens - slots, tokens)
    assert attention.cache.key.shape[1] == slots
    keys = attention.unwrap(attention.cache.key)
    assert_close(keys[:, kept % slots], case["cache_k"][:, kept], 5e-5)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("tokens", [11, 150])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_follows_the_maths(layer_of, name, tokens, masked):
    config, x = CONFIGS[name], normal(2, tokens, 12)
    params, options = random_params(config), ragged(tokens) if masked else {}
    positions = 1000 - 3 * np.arange(tokens)  # they run backwards, and causality must not
    expected = attention_by_the_book(config, params, x, positions, **options)
    assert_close(layer_of(config, params)(x, positions, **options), expected)


@pytest.mark.parametrize("name", ["global", "local", "gemma2"])
def test_gradients_past_the_bands_match_finite_differences(layer_of, name):
    config, (x, dy, step) = CONFIGS[name], normal(3, 2, 140, 12)
    params, positions, options = random_params(config), np.arange(140), ragged(140)
    dx, _ = layer_of(config, params).gradients(dy, x, positions, **options)
    high, low = (
        attention_by_the_book(config, params, x + h * step.astype(float), positions, **options)
        for h in (1e-6, -1e-6)
    )
    assert (dx * step).sum() == pytest.approx(((high - low) * dy).sum() / 2e-6, rel=1e-3)


def test_the_window_holds_the_query_itself(layer_of):
    sizes = {"embed_dim": 2, "num_heads": 1, "num_kv_heads": 1, "head_dim": 2}
    config, eye = small_config(**sizes, window=2, norm=None), np.eye(2, dtype=np.float32)[None]
    params = {"qkv_einsum": {"w": np.stack([0 * eye, eye, eye])}, "attn_vec_einsum": {"w": eye}}
    x = np.arange(4, dtype=np.float32).repeat(2).reshape(1, 4, 2)
    assert_close(layer_of(config, params)(x, np.arange(4))[0, :, 0], [0, 0.5, 1.5, 2.5])


@pytest.mark.parametrize("name", ["global", "local", "gemma2"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("chunks", [[1] * 13, [3, 3, 1, 7, 7, 1], [2, 135, 1, 2]], ids=len)
def test_a_cached_pass_in_chunks_equals_the_full_pass(layer_of, name, masked, chunks):
    config, tokens = CONFIGS[name], sum(chunks)
    params, x, positions = random_params(config), normal(2, tokens, 12), np.arange(tokens)
    layer, options = layer_of(config, params), ragged(tokens) if masked else {}
    layer.start_cache(2, tokens + 3)
    found = [
        layer(x[:, part], part, **{name: a[:, part] for name, a in options.items()})
        for part in np.split(positions, np.cumsum(chunks)[:-1])
    ]
    expected = attention_by_the_book(config, params, x, positions, **options)
    assert_close(np.concatenate(found, 1), expected)


@pytest.mark.parametrize("window", [None, 6])
def test_decoding_remembers_the_padding_and_continues_the_segment(layer_of, window):
    config, x = small_config(window=window), normal(2, 12, 12)
    layer = layer_of(config, params := random_params(config, "Block"), "Block")
    mask, segments = np.ones((2, 12), np.int32), np.tile(np.where(np.arange(12) < 2, 7, 9), (2, 1))
    mask[0, :3] = mask[1, 4] = segments[1, 4] = 0
    positions = mask.cumsum(1) - 1
    expected = block_by_the_book(config, params, x, positions, mask=mask, segment_ids=segments)
    assert_close(layer(x, positions, mask=mask, segment_ids=segments), expected)
    layer.start_cache(2, 12)
    found = [layer(x[:, :5], positions[:, :5], mask=mask[:, :5], segment_ids=segments[:, :5])]
    found += [layer(x[:, t : t + 1], positions[:, t : t + 1]) for t in range(5, 12)]
    assert_close(np.concatenate(found, 1), expected)


@pytest.mark.parametrize("window", [None, 3])
def test_packed_documents_equal_the_documents_apart(layer_of, window):
    config, x = small_config(window=window), normal(1, 12, 12)
    layer = layer_of(config, params := random_params(config, "Block"), "Block")
    packed = layer(x, np.arange(12) % 6, segment_ids=np.arange(12)[None] // 6)
    assert_close(packed.reshape(2, 6, 12), layer(x.reshape(2, 6, 12), np.arange(6)))
    apart = block_by_the_book(config, params, x.reshape(2, 6, 12), np.arange(6))
    assert_close(packed.reshape(2, 6, 12), apart)


@pytest.mark.parametrize("name", ["global", "gemma2"])
def test_a_token_that_sees_nothing_gets_zeros_and_finite_gradients(layer_of, name):
    layer, x = layer_of(CONFIGS[name], random_params(CONFIGS[name])), normal(2, 6, 12)
    mask, positions = np.arange(6) >= np.array([[2], [6]]), np.arange(6)
    y = layer(x, positions, mask=mask)
    dx, others = layer.gradients(np.ones_like(x), x, positions, mask=mask)
    assert not y[~mask].any() and y[mask].all() and not dx[~mask].any()
    assert all(np.isfinite(g).all() for g in (dx, *others))
    x[~mask] = np.nan
    assert_close(layer(x, positions, mask=mask)[mask], y[mask])


@pytest.mark.parametrize("name", ["local", "gemma2"])
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float32"])
def test_bfloat16_stays_near_the_maths(layer_of, name, cache_dtype):
    config, x, positions = CONFIGS[name], normal(2, 9, 12).astype(BF16), np.arange(9)
    params = jax.tree.map(lambda w: w.astype(BF16), random_params(config))
    layer = layer_of(config, params)
    layer.start_cache(2, 9, cache_dtype)
    y = np.concatenate([layer(x[:, part], part) for part in np.split(positions, [8])], 1)
    assert y.dtype == BF16
    assert_close(y, attention_by_the_book(config, params, x, positions), 0.03)


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)], ids=str)
def test_no_tokens_give_an_empty_result(layer_of, shape):
    config = small_config(window=2)
    layer = layer_of(config, random_params(config, "Block"), "Block")
    assert layer(normal(*shape, 12), np.arange(shape[1])).shape == (*shape, 12)


@pytest.mark.parametrize("window", [None, 8])
def test_overfilling_a_cache_is_an_error_that_loses_nothing(layer_of, window):
    config, x = small_config(window=window), normal(1, 6, 12)
    layer = layer_of(config, params := random_params(config))
    positions = np.arange(6)
    expected = attention_by_the_book(config, params, x, positions)
    if layer_of is FlaxLayer:  # without jit, the length is known at once
        layer.apply = layer.module.apply
        x, positions = layer.wrap(x), layer.wrap(positions)
    layer.start_cache(1, 4)
    layer(x[:, :3], positions[:3])
    with pytest.raises(ValueError, match="holds 3 tokens and has room for 4, but 2 more came"):
        layer(x[:, 3:5], positions[3:5])
    assert_close(layer(x[:, 3:4], positions[3:4]), expected[:, 3:4])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": normal(3, 12)}, ValueError, r"x has shape \(3, 12\), but must be \[B, T, 12\]"),
        ({"x": np.ones((2, 3, 12), np.int32)}, TypeError, "x has dtype int32"),
        ({"positions": None}, ValueError, "needs positions"),
        ({"positions": np.arange(4)}, ValueError, r"positions has shape \(4,\)"),
        ({"mask": normal(2, 3)}, TypeError, "mask has dtype float32"),
        ({"mask": np.ones((2, 5), bool)}, ValueError, r"mask has shape \(2, 5\).*\(2, 3\)"),
        ({"segment_ids": np.ones((2, 3), bool)}, TypeError, "segment_ids has dtype bool"),
        ({"x": normal(1, 3, 12)}, ValueError, r"cache holds keys of shape \(2, 9, 2, 8\)"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_cache_alone(layer_of, changes, error, message):
    layer = layer_of(small_config(), random_params(small_config(), "Block"), "Block")
    layer.start_cache(2, 9)
    with pytest.raises(error, match=message):
        layer(**{"x": normal(2, 3, 12), "positions": np.arange(3)} | changes)
    assert layer.cache.length == 0 and not layer.cache.key.any()


@pytest.mark.parametrize("growth", [1, 1e3, 1e6])
def test_logits_stay_under_the_bound(backend, growth):
    config, (x, q_weight, k_weight) = qknorm.preset("gemma3-4b")[5], normal(3, 6, 1, 256)
    weights = {"q_weight": q_weight[0, 0] / 50, "k_weight": k_weight[0, 0] / 50}
    q, k = backend.forward(
        q=growth * x,
        k=growth * x,
        **weights,
        rope=config.rope,
        positions=np.array([0, 1, 1023, 65_536, 131_070, 131_071]),
        query_scale=config.query_scale,
    )
    bound = 16 * np.prod([np.abs(1 + w).max() for w in weights.values()])
    assert 0.8 * bound < np.abs(q[:, 0] @ k[:, 0].T).max() <= bound
