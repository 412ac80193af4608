"""`QKNorm` made from its settings, in PyTorch and Flax NNX, against the float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from backends import map_arrays
from flax import nnx
from layer_cases import assert_close, small_config
from torch_backends import from_torch, to_torch

import qknorm
from qknorm import Norm, Rope, RopeTable, reference

RANDOM = np.random.default_rng(0)
Q, K = (RANDOM.standard_normal((2, 4, heads, 8), np.float32) for heads in (4, 2))  # T equals H
POSITIONS = np.array([3, 0, 9, 4], np.int32)
COS, SIN = RANDOM.standard_normal((2, 10, 4), np.float32)
WHOLE = Norm(extent="projection", weight_offset=0)


class Torch:
    QKNorm, wrap, unwrap = qknorm.torch.QKNorm, staticmethod(to_torch), staticmethod(from_torch)

    @staticmethod
    def randomise(stage):
        return [from_torch(torch.nn.init.normal_(w).detach()) for w in stage.parameters()]


class NNX:
    QKNorm, wrap, unwrap = qknorm.nnx.QKNorm, staticmethod(jnp.asarray), staticmethod(np.asarray)

    @staticmethod
    def randomise(stage):
        scales = [norm.scale for norm in (stage.q_norm, stage.k_norm) if norm is not None]
        for scale in scales:
            scale[...] = jnp.asarray(RANDOM.standard_normal(scale.shape, np.float32))
        return [np.asarray(scale[...]) for scale in scales]


@pytest.fixture(params=[Torch, NNX])
def framework(request):
    return request.param


def table(wrap, rows=slice(None)):
    return RopeTable(cos=wrap(COS[rows]), sin=wrap(SIN[rows]), interleaved=True)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(
    ("settings", "call"),
    [
        ({}, lambda wrap: {}),
        (
            {"norm": None, "rope": Rope(), "query_scale": 0.3},
            lambda wrap: {"positions": wrap(POSITIONS)},
        ),
        ({"rope": Rope()}, lambda wrap: {"rope": table(wrap, POSITIONS)}),
        ({"norm": WHOLE}, lambda wrap: {"rope": table(wrap), "positions": wrap(POSITIONS)}),
    ],
    ids=["defaults", "rope-alone", "table-for-one-call", "projection-and-whole-table"],
)
def test_the_module_is_the_op_with_its_weights(framework, settings, call, heads_first):
    heads = {"num_heads": 4, "num_kv_heads": 2} if settings.get("norm") else {}
    stage = framework.QKNorm(head_dim=8, heads_first=heads_first, **settings, **heads)
    expected = reference.qk_norm(Q, K, *framework.randomise(stage), **settings | call(np.asarray))
    layout = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
    q, k = (framework.wrap(x.transpose(layout)) for x in (Q, K))
    for got, wanted in zip(stage(q, k, **call(framework.wrap)), expected, strict=True):
        assert_close(framework.unwrap(got).transpose(layout), wanted)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_new_module_multiplies_by_one_and_needs_no_keys(framework, offset):
    q, k = framework.QKNorm(head_dim=8, norm=Norm(weight_offset=offset))(framework.wrap(Q), None)
    assert_close(framework.unwrap(q), Q / np.sqrt((Q * Q).mean(-1, keepdims=True) + 1e-6))
    assert k is None


def test_positions_without_rope_are_ignored_only_under_a_config(framework):
    q, k, positions = map_arrays(framework.wrap, (Q, K, POSITIONS))
    got, _ = framework.QKNorm(small_config(rope=None))(q, k, positions)
    assert_close(framework.unwrap(got), reference.qk_norm(Q, K, query_scale=0.3)[0])
    with pytest.raises(ValueError, match="positions"):
        framework.QKNorm(head_dim=8)(q, k, positions)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs head_dim="),
        ({"config": 64}, "pass head_dim=64"),
        ({"config": small_config(), "query_scale": 1.0}, "query_scale would have no effect"),
        ({"head_dim": 8.0}, "head_dim must be an integer"),
        ({"head_dim": 8, "heads_first": 1}, "heads_first must be True or False"),
        ({"head_dim": 8, "norm": WHOLE}, "needs num_heads"),
        ({"head_dim": 8, "num_kv_heads": 2}, "needs num_heads"),
        ({"head_dim": 8, "rope": table(np.asarray)}, "give a table to each call"),
        ({"head_dim": 4}, "but the layer has head_dim 4"),
        ({"head_dim": 8, "num_heads": 4}, r"k has shape \(2, 4, 2, 8\).* 4 heads on axis -2"),
        ({"head_dim": 8, "num_heads": 2, "heads_first": True}, "q has shape.* 2 heads on axis -3"),
    ],
)
def test_what_does_not_fit_is_named(framework, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        framework.QKNorm(**arguments)(framework.wrap(Q), framework.wrap(K))


def test_the_torch_module_compiles_whole_with_a_table():
    stage = qknorm.torch.QKNorm(head_dim=8, num_heads=4, num_kv_heads=2, heads_first=True)
    expected = reference.qk_norm(Q, K, *Torch.randomise(stage), rope=table(np.asarray, POSITIONS))
    compiled = torch.compile(stage, fullgraph=True, backend="eager")
    got = compiled(*(to_torch(x).transpose(1, 2) for x in (Q, K)), rope=table(to_torch, POSITIONS))
    assert_close(from_torch(got[1].transpose(1, 2)), expected[1])


def test_the_nnx_module_trains_under_jit_in_its_param_dtype():
    stage = qknorm.nnx.QKNorm(head_dim=8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    grads = nnx.jit(nnx.grad(lambda stage, q, k: stage(q, k)[0].sum()))(stage, Q, K)
    assert [x.dtype for x in jax.tree.leaves(grads)] == [jnp.bfloat16] * 2
    assert_close(grads["q_norm"]["scale"][...], reference.qk_norm(Q, K)[0].sum((0, 1, 2)), 2**-7)
    assert not grads["k_norm"]["scale"][...].any()


def test_without_weights_there_is_a_norm_and_no_parameter(framework):
    stage = framework.QKNorm(head_dim=8, rope=Rope(), weights=False)
    assert framework.randomise(stage) == []
    found = stage(*map(framework.wrap, (Q, K, POSITIONS)))
    expected = reference.qk_norm(Q, K, rope=Rope(), positions=POSITIONS)
    for y, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(framework.unwrap(y), exact, atol=1e-5)
    with pytest.raises(ValueError, match="weights=False would have no effect"):
        framework.QKNorm(head_dim=8, norm=None, weights=False)
    with pytest.raises(TypeError, match="weights must be True or False"):
        framework.QKNorm(head_dim=8, weights=None)


def test_nnx_weights_take_an_initialiser_with_its_sharding():
    start = nnx.with_partitioning(nnx.initializers.constant(0.5), ("model",))
    settings = {"head_dim": 8, "num_heads": 4, "norm": WHOLE, "scale_init": start}
    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))):
        stage = qknorm.nnx.QKNorm(**settings, rngs=nnx.Rngs(0))
    for norm in (stage.q_norm, stage.k_norm):
        assert norm.scale[...].tolist() == [0.5] * 32
        assert norm.scale[...].sharding.spec == jax.P("model")
    with pytest.raises(TypeError, match="rngs is None"):
        qknorm.nnx.QKNorm(**settings)
    with pytest.raises(ValueError, match="scale_init would have no effect"):
        qknorm.nnx.QKNorm(**settings, weights=False)
