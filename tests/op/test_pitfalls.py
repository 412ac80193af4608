"""Faults that other implementations have had, each with its right value."""

import numpy as np
import pytest
from backends import BF16
from cases import random_call, same_bits
from oracle import LIMITS, f64

import qknorm
from qknorm import Norm, Rope

X = [1, 2, 3, 4]
NORM_X = np.array(X) / np.sqrt(7.5 + 1e-6)


def assert_close(got, expected, digits=6):
    """Equal to a value known to `digits` decimals, within the dtype's tolerance."""
    allowed = LIMITS[got.dtype.name] * np.abs(expected).max() + 10.0**-digits
    np.testing.assert_allclose(f64(got), np.broadcast_to(expected, got.shape), rtol=0, atol=allowed)


def head(values, dtype):
    return np.array(values, dtype).reshape(1, 1, -1)


def test_float16_squares_do_not_overflow(backend):
    assert (backend.forward(x=np.full(4, 300, np.float16))[0] == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=str)
def test_float32_squares_do_not_overflow(backend, dtype):
    assert_close(backend.forward(x=np.full(4, 1e25, dtype))[0], 1)


def test_eps_survives_half_precision(backend, dtype):
    x = np.zeros(4, dtype)
    assert not backend.forward(x=x)[0].any()
    assert_close(backend.gradients((np.ones(4, dtype), None), x=x)["x"], 1000)


@pytest.mark.parametrize(("eps", "expected"), [(1e-5, 0.301511), (1e-6, 0.707107)])
def test_the_configured_eps_is_used(backend, dtype, eps, expected):
    x = head([1e-3] * 4, dtype)
    assert_close(backend.forward(x=x, eps=eps)[0], expected)
    for y in backend.forward(q=x, k=x, norm=Norm(eps=eps)):
        assert_close(y, expected)


def test_one_plus_gamma_is_not_rounded_to_bfloat16(backend):
    y, _ = backend.forward(x=np.array(X, BF16), weight=np.full(4, 2**-8, BF16))
    assert y.tolist() == [0.3671875, 0.734375, 1.1015625, 1.46875]


def test_the_weight_gradient_is_summed_in_high_precision(backend, dtype):
    ones = np.ones((32768, 1, 128), dtype)
    found = backend.gradients((ones, None), q=ones, k=None, q_weight=np.zeros(128, dtype))
    assert_close(found["q_weight"], 32768 / np.sqrt(1 + 1e-6))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_bad_value_stays_in_its_head(backend, dtype, poison):
    arguments, upstream = random_call(dtype, d=72)
    clean = *backend.forward(**arguments), backend.gradients(upstream, **arguments)["q"]
    arguments["q"][1, 2, 1, 70] = poison
    q, k = backend.forward(**arguments)
    dq = backend.gradients(upstream, **arguments)["q"]
    others = np.ones(q.shape[:-1], bool)
    others[1, 2, 1] = False
    assert np.isnan(q[1, 2, 1, 70])
    assert same_bits(q[others], clean[0][others]) and same_bits(k, clean[1])
    assert same_bits(dq[others], clean[2][others])


def test_a_nan_in_a_float32_weight_or_table_stays_a_nan(backend, dtype):
    nans = np.full((1, 4), 0x7FFFFFFF, np.uint32).view(np.float32)  # the NaN that CUDA makes
    table = qknorm.RopeTable(cos=nans[:, :2], sin=nans[:, :2])
    assert np.isnan(backend.forward(x=np.array(X, dtype), weight=nans[0])[0]).all()
    assert np.isnan(backend.forward(q=head(X, dtype), k=None, rope=table)[0]).all()


@pytest.mark.parametrize("dtype", [BF16, np.dtype("float16")], ids=str)
@pytest.mark.parametrize("scale", [1, 1.5, 1.25, 2**-9, 1.00390625, 300])
def test_every_16_bit_value_rounds_to_nearest_even(cpu_kernel, dtype, scale):
    q = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1, 128)
    with np.errstate(all="ignore"):
        expected = (q.astype(np.float32) * np.float32(scale)).astype(dtype)
        got, _ = cpu_kernel.forward(q=q, k=None, norm=None, query_scale=scale)
        np.testing.assert_array_equal(f64(got), f64(expected))


def cosine(backend, dtype, rope, d, pair, position):
    q = np.zeros((1, 1, d), dtype)
    q[..., pair] = 1
    y, _ = backend.forward(q=q, k=None, rope=rope, positions=np.array([position]), norm=None)
    return y[0, 0, pair : pair + 1]


@pytest.mark.parametrize(("position", "expected"), [(8190, -0.991294), (8191, -0.646390)])
def test_positions_are_not_rounded(backend, dtype, position, expected):
    assert_close(cosine(backend, dtype, Rope(), 4, 0, position), expected)


def test_frequencies_are_not_rounded(backend, dtype):
    assert_close(cosine(backend, dtype, Rope(), 256, 1, 131071), -0.2416, digits=4)


@pytest.mark.parametrize(("layer", "expected"), [(5, 0.540302), (0, -0.145500)])
def test_the_factor_holds_on_global_layers_alone(backend, dtype, layer, expected):
    rope = qknorm.preset("gemma3-4b")[layer].rope
    assert_close(cosine(backend, dtype, rope, 256, 0, 8), expected)


def test_the_27b_scale_is_not_taken_from_head_dim(backend, dtype):
    config, ones = qknorm.preset("gemma3-27b")[0], head([1] * 128, dtype)
    q, k = backend.forward(
        q=ones, k=ones, rope=config.rope, positions=np.array([0]), query_scale=config.query_scale
    )
    assert_close(q, 0.0771517)
    assert_close(k, 1)


def test_the_unrotated_channels_are_kept(backend, dtype):
    ones = np.ones((1, 3, 128), dtype)
    for y in backend.forward(q=ones, k=ones, rope=Rope(rotary_dim=64), positions=np.array([1])):
        assert_close(y[..., [0, 32]], [-0.30117, 1.38177], digits=5)
        assert_close(y[..., 64:], 1)


@pytest.mark.parametrize("positions", [[[1], [2]], [[1, 2, 1, 2, 1]]], ids=["rows", "packed"])
def test_each_token_has_its_own_position(backend, dtype, positions):
    positions = np.array(positions)
    ones = np.ones((*positions.shape, 1, 4), dtype)
    for y in backend.forward(q=ones, k=ones, rope=Rope(), positions=positions):
        assert_close(y[..., 0, 0], np.where(positions == 1, -0.30117, -1.32544), digits=5)


@pytest.mark.parametrize("tokens", [(3, 0), (0, 3)], ids=str)
def test_no_tokens_give_empty_outputs_and_zero_weight_gradients(backend, dtype, tokens):
    arguments, upstream = random_call(dtype, tokens=tokens, heads=(8, 4), d=256)
    q, k = backend.forward(**arguments)
    assert (q.shape, k.shape) == ((*tokens, 8, 256), (*tokens, 4, 256))
    found = backend.gradients(upstream, **arguments)
    assert found["q"].shape == q.shape
    assert found["q_weight"].tolist() == found["k_weight"].tolist() == [0] * 256


@pytest.mark.parametrize("extent", ["head", "projection"])
def test_no_heads_give_empty_outputs(backend, extent):
    arguments, upstream = random_call(heads=(2, 0), norm=Norm(extent=extent))
    assert backend.forward(**arguments)[1].shape == (2, 5, 0, 64)
    assert not backend.gradients(upstream, **arguments)["k_weight"].any()


def test_the_gradients_of_a_sum(backend, dtype):
    x, weight = np.array(X, dtype), np.zeros(4, dtype)
    found = backend.gradients((np.ones(4, dtype), None), x=x, weight=weight)
    assert_close(found["x"], [0.243432, 0.121716, 0, -0.121716])
    assert_close(found["weight"], [0.365148, 0.730297, 1.095445, 1.460593])


# The four mistakes of ports. scripts/mutate_kernel.py puts each into the kernel to see these fail.


def test_norm_comes_before_rope(backend):
    x, weight = head([1, 0], np.float32), np.array([1, 0], np.float32)
    arguments = {"q_weight": weight, "k_weight": weight, "positions": np.array([1])}
    for y in backend.forward(q=x, k=x, rope=Rope(), norm=Norm(eps=0), **arguments):
        assert_close(y, 2 * np.sqrt(2) * np.array([np.cos(1), np.sin(1)]))


def test_queries_and_keys_have_a_weight_each(backend):
    x, ones = head(X, np.float32), np.ones(4, np.float32)
    q, k = backend.forward(q=x, k=x, q_weight=ones, k_weight=2 * ones)
    assert_close(k, 1.5 * f64(q))
    assert_close(q, 2 * NORM_X)


def test_the_multiplier_is_one_plus_gamma(backend):
    x, zeros = head(X, np.float32), np.zeros(4, np.float32)
    for y in backend.forward(q=x, k=x, q_weight=zeros, k_weight=zeros):
        assert_close(y, NORM_X)


def test_the_query_scale_is_applied_once_and_to_queries_alone(backend):
    x = head(X, np.float32)
    q, k = backend.forward(q=x, k=x, query_scale=0.25)
    assert_close(q, NORM_X / 4)
    assert_close(k, NORM_X)
