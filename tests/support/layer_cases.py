"""The layers of both frameworks behind one interface, and attention from the maths."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from backends import map_arrays
from torch_backends import from_torch, to_torch

import qknorm
from qknorm import reference


def small_config(**changes):
    sizes = {"embed_dim": 12, "hidden_dim": 20, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    return qknorm.LayerConfig(**sizes | {"query_scale": 0.3, "rope": qknorm.Rope()} | changes)


def random_params(config, kind="Attention"):
    """An official tree in which no weight is zero."""
    state = getattr(qknorm.torch, kind)(config).state_dict()
    state = {name: 0.3 * torch.randn_like(x) for name, x in state.items()}
    return qknorm.flax.params_from_torch(state, config)


class TorchLayer:
    wrap, unwrap = staticmethod(to_torch), staticmethod(from_torch)

    def __init__(self, config, params, kind="Attention"):
        self.module = getattr(qknorm.torch, kind)(config)
        self.module.load_state_dict(qknorm.flax.params_to_torch(params, config), assign=True)
        self.cache = None

    def start_cache(self, batch, max_tokens, dtype="float32"):
        self.cache = self.module.init_cache(batch, max_tokens, getattr(torch, dtype))

    def __call__(self, x, positions, **options):
        x, positions, options = map_arrays(to_torch, (x, positions, options))
        with torch.no_grad():
            return from_torch(self.module(x, positions, cache=self.cache, **options))

    def gradients(self, dy, x, positions, **options):
        """Of the input, and a list of the parameters'."""
        dy, x, positions, options = map_arrays(to_torch, (dy, x, positions, options))
        y = self.module(x.requires_grad_(), positions, **options)
        dx, *others = map(from_torch, torch.autograd.grad(y, [x, *self.module.parameters()], dy))
        return dx, others


class FlaxLayer:
    wrap, unwrap = staticmethod(jnp.asarray), staticmethod(np.asarray)

    def __init__(self, config, params, kind="Attention"):
        self.module, self.variables = getattr(qknorm.flax, kind)(config), {"params": params}
        self.apply, self.cache = jax.jit(self.module.apply), None

    def start_cache(self, batch, max_tokens, dtype="float32"):
        self.cache = self.module.init_cache(batch, max_tokens, dtype)

    def __call__(self, x, positions, **options):
        y = self.apply(self.variables, x, positions, cache=self.cache, **options)
        if self.cache is not None:
            y, self.cache = jax.block_until_ready(y)
            jax.effects_barrier()
        return np.asarray(y)

    def gradients(self, dy, x, positions, **options):
        def function(variables, x):
            return self.apply(variables, x, positions, **options)

        others, dx = jax.vjp(function, self.variables, x)[1](dy)
        return np.asarray(dx), jax.tree.leaves(others)


def attention_by_the_book(config, params, x, positions, mask=None, segment_ids=None):
    """One query at a time, in float64."""
    w = {name: next(iter(leaf.values())).astype(np.float64) for name, leaf in params.items()}
    parts = w["qkv_einsum"] if "qkv_einsum" in w else (w["q_einsum"], *w["kv_einsum"])
    q, k, v = (np.einsum("bte,hed->bthd", x.astype(np.float64), part) for part in parts)
    rotation = {"rope": config.rope, "positions": positions} if config.rope else {}
    weights = w.get("_query_norm"), w.get("_key_norm")
    q, k = reference.qk_norm(q, k, *weights, norm=config.norm, **rotation)
    k, v = (np.repeat(a, config.num_heads // config.num_kv_heads, 2) for a in (k, v))
    y = np.zeros_like(q)
    for b, t in np.ndindex(*x.shape[:2]):
        seen = [
            s
            for s in range(t + 1)
            if (config.window is None or t - config.window < s)
            and (mask is None or mask[b, s])
            and (segment_ids is None or segment_ids[b, s] == segment_ids[b, t])
        ]
        if seen:
            logits = config.query_scale * np.einsum("hd,shd->hs", q[b, t], k[b, seen])
            if config.soft_cap:
                logits = config.soft_cap * np.tanh(logits / config.soft_cap)
            p = np.exp(logits - logits.max(-1, keepdims=True))
            y[b, t] = np.einsum("hs,shd->hd", p / p.sum(-1, keepdims=True), v[b, seen])
    return np.einsum("bthd,hde->bte", y, w["attn_vec_einsum"])


def block_by_the_book(config, params, x, positions, **options):
    """Norm, attention, norm, add; norm, GeGLU, norm, add. In float64."""
    params, x = jax.tree.map(lambda a: np.asarray(a, np.float64), (params, x))

    def norm(name, a):
        rms = np.sqrt((a * a).mean(-1, keepdims=True) + config.block_eps)
        return a / rms * (1 + params[f"{name}_norm"]["scale"])

    y = norm("pre_attention", x)
    y = attention_by_the_book(config, params["attn"], y, np.asarray(positions), **options)
    x = x + norm("post_attention", y)
    gate, up = (norm("pre_ffw", x) @ w.T for w in params["mlp"]["gating_einsum"])
    gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return x + norm("post_ffw", (gelu * up) @ params["mlp"]["linear"])


def assert_close(got, expected, share=1e-5):
    """Within a share of the largest magnitude."""
    got, expected = (np.asarray(x).astype(np.float64) for x in (got, expected))
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() <= share * np.abs(expected).max()
