"""Settings, presets, and the oracles that the other tests trust."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import VARIANTS, random_call
from oracle import Side, total

import qknorm
from qknorm import Norm, Rope, RopeTable, reference

GOLDEN = Path(__file__).parents[1] / "golden"
PRESETS = json.loads((GOLDEN / "cases.json").read_text())["presets"]
LAYER = qknorm.preset("gemma3-4b")[0]


@pytest.mark.parametrize("name", PRESETS)
def test_presets_equal_the_official_configurations(name):
    official, layers = PRESETS[name], qknorm.preset(name)
    assert len(layers) == official["num_layers"]
    for i, layer in enumerate(layers):
        kind = "global" if i in official["global_layers"] else "local"
        for field in ("embed_dim", "hidden_dim", "num_heads", "num_kv_heads", "head_dim"):
            assert getattr(layer, field) == official[field]
        assert layer.query_scale == pytest.approx(official["query_scale"], rel=1e-15)
        assert layer.rope == Rope(**official[kind])
        assert layer.window == (official["window"] if kind == "local" else None)
        assert (layer.norm, layer.soft_cap) == (Norm(eps=1e-6, weight_offset=1), None)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"gemma3-270m, gemma3-1b, .*27b, but got 'gemma3-9b'"):
        qknorm.preset("gemma3-9b")


@pytest.mark.parametrize("value", [Rope(), Norm(), LAYER], ids=lambda v: type(v).__name__)
def test_settings_are_frozen_hashable_and_take_keywords_only(value):
    assert {value: 1}[pickle.loads(pickle.dumps(value))] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, 1)
    with pytest.raises(TypeError, match="positional"):
        type(value)(1)


def test_a_table_compares_by_identity():
    x = np.ones((2, 2))
    table = RopeTable(cos=x, sin=x)
    assert len({table, table, RopeTable(cos=x, sin=x)}) == 2


@pytest.mark.parametrize(
    ("value", "field", "bad", "error"),
    [
        (Rope(), "base", -1, ValueError),
        (Rope(), "base", 0, ValueError),
        (Rope(), "base", "1e4", TypeError),
        (Rope(), "factor", float("inf"), ValueError),
        (Rope(), "rotary_dim", 3, ValueError),
        (Rope(), "rotary_dim", 0, ValueError),
        (Rope(), "rotary_dim", 0.5, TypeError),
        (Rope(), "interleaved", "no", TypeError),
        (Norm(), "eps", -1e-6, ValueError),
        (Norm(), "eps", float("nan"), ValueError),
        (Norm(), "kind", "batch", ValueError),
        (Norm(), "extent", "all", ValueError),
        (LAYER, "num_kv_heads", 3, ValueError),
        (LAYER, "head_dim", 255, ValueError),
        (LAYER, "window", 0, ValueError),
        (LAYER, "soft_cap", -50, ValueError),
        (LAYER, "rope", 10_000, TypeError),
        (LAYER, "norm", True, TypeError),
    ],
)
def test_a_bad_setting_is_refused_by_name(value, field, bad, error):
    with pytest.raises(error, match=field):
        dataclasses.replace(value, **{field: bad})


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(("kind", "layer"), [("local", 0), ("global", 5)])
def test_the_reference_matches_the_official_implementation(name, kind, layer):
    config = qknorm.preset(name)[layer]
    with np.load(GOLDEN / "qk.npz") as file:
        *inputs, positions, q, k = (
            file[f"{name}/{kind}/{key}"]
            for key in ("q", "k", "q_weight", "k_weight", "positions", "q_out", "k_out")
        )
    found = reference.qk_norm(
        *inputs, rope=config.rope, positions=positions, query_scale=config.query_scale
    )
    for got, expected in zip(found, (q, k), strict=True):
        assert np.abs(got - expected).max() <= 5e-5 * np.abs(expected).max()


@pytest.mark.parametrize("extent", ["head", "projection"])
def test_the_reference_matches_pytorchs_layer_norm_and_a_complex_rotation(extent):
    norm = Norm(kind="layer", weight_offset=0, extent=extent, after_rope=True)
    arguments, _ = random_call(np.float64, heads=(3,), norm=norm, rope=Rope(interleaved=True))
    theta = arguments["positions"][..., None, None] * 1e4 ** (-np.arange(32) / 32)
    turned = torch.from_numpy((arguments["q"].view(complex) * np.exp(1j * theta)).view(float))
    weight, bias = (torch.from_numpy(arguments[name]) for name in ("q_weight", "q_bias"))
    rows = turned.reshape(-1, len(weight))
    expected = torch.nn.functional.layer_norm(rows, weight.shape, weight, bias, eps=1e-6) * 0.37
    got = reference.qk_norm(**arguments)[0]
    np.testing.assert_allclose(got, expected.reshape(got.shape), rtol=0, atol=1e-9)


def test_the_rms_norm_reference_matches_pytorch():
    x, weight = torch.randn(3, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    expected = torch.nn.functional.rms_norm(x, (5,), 0.5 + weight, 1e-3)
    got = reference.rms_norm(x.tolist(), weight.tolist(), eps=1e-3, weight_offset=0.5)
    np.testing.assert_allclose(got, expected, rtol=1e-13)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gradient_oracle_matches_finite_differences_of_the_reference(variant):
    arguments, (dy, _) = random_call(np.float64, **VARIANTS[variant])
    terms = dict(zip(("q", "q_weight", "q_bias"), Side(arguments, "q").backward(dy), strict=True))
    for name in terms.keys() & arguments.keys():
        x = arguments[name]
        step = 1e-6 * np.random.default_rng(1).standard_normal(x.shape)
        above, below = (reference.qk_norm(**arguments | {name: x + s})[0] for s in (step, -step))
        gradient = terms[name] if name == "q" else total(terms[name], x)
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(dy, above - below) / 2, rel=1e-6)
