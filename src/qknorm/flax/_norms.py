"""The norms as modules."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from .._layers.arguments import check_head_dim, weight_sizes
from .._op import qk_norm
from .._spec.settings import Array, LayerConfig, check_config


class Scale(nn.Module):
    """Holds a norm's weight, which starts where the multiplier is 1."""

    size: int
    offset: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The weight in a dtype that goes with `x`."""
        start = nn.initializers.constant(1.0 - self.offset)
        scale = jnp.asarray(self.param("scale", start, (self.size,), jnp.float32))
        return scale if scale.dtype == getattr(x, "dtype", None) else scale.astype(jnp.float32)


class Layer(nn.Module):
    config: LayerConfig

    def __post_init__(self) -> None:
        check_config(self.config)
        super().__post_init__()


def apply_qk_norm(config: LayerConfig, q: Array, k: Array, positions: Array) -> tuple[Array, Array]:
    """For a compact method, whose module gains `_query_norm` and `_key_norm`."""
    weights: list[Any] = [None, None]
    if config.norm is not None:
        names, offset = ("_query_norm", "_key_norm"), config.norm.weight_offset
        sizes = zip(weight_sizes(config), names, strict=True)
        weights = [Scale(size, offset, name=name)(q) for size, name in sizes]
    return qk_norm(
        q,
        k,
        weights[0],
        None if k is None else weights[1],
        rope=config.rope,
        positions=None if config.rope is None else positions,
        query_scale=config.query_scale,
        norm=config.norm,
    )


class QKNorm(Layer):
    """Norm, RoPE and the query scale of one layer. Attention then needs `scale=1.0`.

    The parameters are `_query_norm/scale` and `_key_norm/scale`, unless `config.norm` is None.
    """

    @nn.compact
    def __call__(self, q: Array, k: Array | None, positions: Array | None) -> tuple[Array, Array]:
        """`q` is `[..., T, H, d]`, `k` is `[..., T, Hkv, d]` and `positions` is `[..., T]`."""
        check_head_dim(self.config, q)
        return apply_qk_norm(self.config, q, k, positions)
