"""What is particular to the Flax layers, and conversion to and from PyTorch."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch
from backends import DTYPES
from cases import random_call, same_bits
from layer_cases import assert_close, block_by_the_book, random_params, small_config
from oracle import check_forward

import qknorm
from qknorm.flax import params_from_torch, params_to_torch

CONFIGS = [
    small_config(),
    small_config(num_kv_heads=4, norm=None),
    small_config(num_heads=1, num_kv_heads=1, norm=qknorm.Norm(extent="projection")),
    small_config(num_kv_heads=1),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_a_new_block_has_the_tree_that_conversion_gives_with_norms_at_zero(config):
    block = qknorm.flax.Block(config)
    new = jax.jit(block.init)(jax.random.key(0), jnp.ones((1, 2, 12)), jnp.arange(2))["params"]
    assert jax.tree.map(np.shape, new) == jax.tree.map(np.shape, random_params(config, "Block"))
    for name, x in params_to_torch(new, config).items():
        assert x.any() == ("norm" not in name)


def test_the_qk_norm_module_applies_its_two_weights():
    arguments, _ = random_call(d=8)
    q, k, positions = (jnp.asarray(arguments[name]) for name in ("q", "k", "positions"))
    params = {
        f"_{side}_norm": {"scale": arguments[f"{side[0]}_weight"]} for side in ("query", "key")
    }
    module = qknorm.flax.QKNorm(small_config(query_scale=arguments["query_scale"]))
    check_forward(
        list(map(np.asarray, module.apply({"params": params}, q, k, positions))), arguments
    )


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("kind", ["Block", "Attention", "QKNorm"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversion_loses_nothing_either_way(config, kind, dtype):
    state = getattr(qknorm.torch, kind)(config).to(getattr(torch, dtype.name)).state_dict()
    state = {name: torch.randn_like(x) for name, x in state.items()}
    params = params_from_torch(state, config)
    back = params_to_torch(params, config)
    torch.testing.assert_close(back, state, rtol=0, atol=0)
    assert jax.tree.all(jax.tree.map(same_bits, params_from_torch(back, config), params))
    assert all(x.is_contiguous() for x in back.values())  # as safetensors needs


@pytest.mark.parametrize("library", [safetensors.numpy, safetensors.flax])
def test_safetensors_load_without_pytorch(library, tmp_path, monkeypatch):
    config, file = small_config(), tmp_path / "block.safetensors"
    state = qknorm.torch.Block(config).bfloat16().state_dict()
    safetensors.torch.save_file(state := {n: torch.randn_like(x) for n, x in state.items()}, file)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        params = params_from_torch(library.load_file(file), config)
    torch.testing.assert_close(params_to_torch(params, config), state, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["Block", "Attention", "QKNorm"])
def test_parameters_are_made_in_param_dtype_and_results_keep_the_inputs(kind):
    module = getattr(qknorm.flax, kind)(small_config(), param_dtype=jnp.bfloat16)
    inputs = [jnp.ones((2, 4, 8))] * 2 if kind == "QKNorm" else [jnp.ones((1, 2, 12))]
    y, variables = jax.eval_shape(
        module.init_with_output, jax.random.key(0), *inputs, jnp.arange(2)
    )
    assert {x.dtype.name for x in jax.tree.leaves(variables)} == {"bfloat16"}
    assert {x.dtype.name for x in jax.tree.leaves(y)} == {"float32"}
    with pytest.raises(TypeError, match=r"param_dtype must be one of .* but got torch\.float16"):
        type(module)(small_config(), param_dtype=torch.float16)


def test_conversion_gives_each_norm_its_official_name():
    """A round trip would not notice the two being swapped both ways."""
    state = {"q_norm.weight": torch.full((8,), 1.0), "k_norm.weight": torch.full((8,), 2.0)}
    found = jax.tree.map(np.ndarray.tolist, params_from_torch(state, small_config()))
    assert found == {"_query_norm": {"scale": [1.0] * 8}, "_key_norm": {"scale": [2.0] * 8}}


def test_conversion_names_what_does_not_fit():
    config = small_config()
    state, params = qknorm.torch.Block(config).state_dict(), random_params(config, "Block")
    with pytest.raises(ValueError, match=r"has \['self_attn.k_norm.weight', 'self_attn.q_norm"):
        params_from_torch(state, small_config(norm=None))
    with pytest.raises(ValueError, match=r"gating_einsum has shape \(2, 20, 12\).*\(2, 21, 12\)"):
        params_to_torch(params, small_config(hidden_dim=21))
    with pytest.raises(ValueError, match=r"lacks \['attn/_key_norm/scale'.* has \['params/"):
        params_to_torch({"params": params}, config)


def test_a_decode_loop_runs_under_scan():
    config = small_config(window=3)
    block, variables = qknorm.flax.Block(config), {"params": random_params(config, "Block")}
    x = jax.random.normal(jax.random.key(0), (2, 8, 12))

    def step(cache, t):
        y, cache = block.apply(variables, x[:, t, None], t[None], cache=cache)
        return cache, y[:, 0]

    _, y = jax.lax.scan(step, block.init_cache(2, 8, jnp.float32), jnp.arange(8))
    assert_close(y.swapaxes(0, 1), jax.jit(block.apply)(variables, x, jnp.arange(8)))
    assert_close(y.swapaxes(0, 1), block_by_the_book(config, variables["params"], x, np.arange(8)))


def test_overfilling_a_cache_under_jit_is_an_error_too():
    layer = qknorm.flax.Attention(small_config())
    variables, step = {"params": random_params(small_config())}, jax.jit(layer.apply)
    inputs = jnp.ones((1, 2, 12)), jnp.arange(2)
    _, cache = step(variables, *inputs, cache=layer.init_cache(1, 3))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the cache is full"):
        jax.block_until_ready(step(variables, *inputs, cache=cache))
    # A failed call leaves nothing behind that would fail the next one.
    jax.block_until_ready(step(variables, *inputs, cache=layer.init_cache(1, 3)))
    jax.effects_barrier()


@pytest.mark.parametrize("framework", ["torch", "flax"])
def test_a_whole_preset_is_not_a_config(framework):
    with pytest.raises(TypeError, match="config must be one LayerConfig"):
        getattr(qknorm, framework).Block(qknorm.preset("gemma3-1b"))
