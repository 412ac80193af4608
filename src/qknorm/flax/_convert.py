"""A layer's parameters between the official tree and transformers' state dict.

Values only move, so nothing is lost, and dtypes are kept.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from .._layers.arguments import weight_sizes
from .._spec.settings import Array, LayerConfig, check_config
from .._util.extras import require
from .._util.values import type_name


class _Link(NamedTuple):
    """One leaf of the tree: its tensors, each split to `split`, transposed, and stacked."""

    path: str
    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor
    split: tuple[int, ...]
    axes: tuple[int, ...]


def _block_links(config: LayerConfig) -> Iterator[_Link]:
    def vector(path: str, name: str, size: int = config.embed_dim) -> _Link:
        return _Link(f"{path}_norm/scale", (name,), (size,), (size,), (0,))

    embed, h, d = config.embed_dim, config.num_heads, config.head_dim
    for sides in ["qkv"] if h == config.num_kv_heads else ["q", "kv"]:
        n = config.num_kv_heads if sides == "kv" else h
        names = tuple(f"self_attn.{side}_proj" for side in sides)
        yield _Link(f"attn/{sides}_einsum/w", names, (n * d, embed), (n, d, embed), (0, 2, 1))
    names = ("self_attn.o_proj",)
    yield _Link("attn/attn_vec_einsum/w", names, (embed, h * d), (embed, h, d), (1, 2, 0))
    if config.norm is not None:
        for side, size in zip(("query", "key"), weight_sizes(config), strict=True):
            yield vector(f"attn/_{side}", f"self_attn.{side[0]}_norm", size)
    up = config.hidden_dim, embed
    yield _Link("mlp/gating_einsum", ("mlp.gate_proj", "mlp.up_proj"), up, up, (0, 1))
    yield _Link("mlp/linear", ("mlp.down_proj",), up[::-1], up[::-1], (1, 0))
    yield vector("pre_attention", "input_layernorm")
    yield vector("post_attention", "post_attention_layernorm")
    yield vector("pre_ffw", "pre_feedforward_layernorm")
    yield vector("post_ffw", "post_feedforward_layernorm")


def params_from_torch(state_dict: Mapping[str, Any], config: LayerConfig) -> dict[str, Any]:
    """The `params` tree, of NumPy arrays, for the state dict of a Block, Attention or QKNorm.

    Its values may be PyTorch's, NumPy's or JAX's. Only the first need PyTorch.
    """
    leaves = {}
    for link in _links("state_dict", state_dict, config):
        parts = []
        for name in (f"{name}.weight" for name in link.names):
            _check_shape(name, x := _as_numpy(name, state_dict[name]), link.shape)
            parts.append(x.reshape(link.split).transpose(link.axes))
        leaves[link.path] = np.array(parts if parts[1:] else parts[0], order="C")
    return unflatten_dict(leaves, sep="/")


def _as_numpy(name: str, x: Any) -> Array:
    if isinstance(x, (np.ndarray, jax.Array)):
        return np.asarray(x)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch, NumPy or JAX array, but got {type_name(x)}")
    x = x.detach().cpu()
    bfloat16 = x.dtype == torch.bfloat16
    return x.view(torch.int16).numpy().view(jnp.bfloat16) if bfloat16 else x.numpy()


def params_to_torch(params: Mapping[str, Any], config: LayerConfig) -> dict[str, Any]:
    """The state dict for the `params` tree of a Block, Attention or QKNorm."""
    torch, state = require("torch", "torch"), {}
    leaves = flatten_dict(dict(params), sep="/") if isinstance(params, Mapping) else params
    for link in _links("params", leaves, config):
        leaf, one = np.asarray(leaves[link.path]), tuple(link.split[axis] for axis in link.axes)
        _check_shape(link.path, leaf, (len(link.names), *one) if link.names[1:] else one)
        for name, part in zip(link.names, leaf.reshape(-1, *one), strict=True):
            x = part.transpose(np.argsort(link.axes)).reshape(link.shape).copy()
            bfloat16 = x.dtype == jnp.bfloat16
            tensor = torch.from_numpy(x.view(np.int16) if bfloat16 else x)
            state[f"{name}.weight"] = tensor.view(torch.bfloat16) if bfloat16 else tensor
    return state


def _links(argument: str, given: Mapping[str, Any], config: LayerConfig) -> list[_Link]:
    """Those of the module whose keys `given` has."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a mapping, but got {type_name(given)}")

    def keys(links: list[_Link]) -> set[str]:
        if argument == "params":
            return {link.path for link in links}
        return {f"{name}.weight" for link in links for name in link.names}

    block = list(_block_links(check_config(config)))
    attention = [
        link._replace(path=path, names=tuple(x.removeprefix("self_attn.") for x in link.names))
        for link in block
        if (path := link.path.removeprefix("attn/")) != link.path
    ]
    modules = block, attention, [link for link in attention if "_norm" in link.path]
    links = max(modules, key=lambda x: (len(keys(x) & given.keys()), keys(x) == set(given)))
    if (expected := keys(links)) != set(given):
        raise ValueError(
            f"{argument} is not one layer's with this config: it lacks "
            f"{sorted(expected - set(given))} and has {sorted(set(given) - expected)[:8]} besides"
        )
    return links


def _check_shape(name: str, x: Array, expected: tuple[int, ...]) -> None:
    if tuple(x.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the config needs {expected}")
