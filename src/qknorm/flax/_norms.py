"""The norms as modules."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from .._layers.arguments import weight_sizes
from .._layers.jax_dtypes import float_dtype, for_input
from .._layers.stage import Stage
from .._op import qk_norm
from .._spec.settings import Array, LayerConfig, check_config


class Scale(nn.Module):
    """Holds a norm's weight, which starts where the multiplier is 1."""

    size: int
    param_dtype: Any
    offset: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The weight in a dtype that goes with `x`."""
        start = nn.initializers.constant(1.0 - self.offset)
        return for_input(jnp.asarray(self.param("scale", start, (self.size,), self.param_dtype)), x)


class Layer(Stage, nn.Module):
    """Parameters are made in `param_dtype`. The input's dtype is the one that is computed in."""

    config: LayerConfig
    param_dtype: Any = field(default=jnp.float32, kw_only=True)

    def __post_init__(self) -> None:
        check_config(self.config)
        float_dtype("param_dtype", self.param_dtype)
        super().__post_init__()

    @nn.nowrap
    def _qk_norm(self, q: Array, k: Array, positions: Array) -> tuple[Array, Array]:
        """For a compact method. The layer gains `_query_norm` and `_key_norm`."""
        settings, q_weight, k_weight = self._settings_for(q, k, positions, None), None, None
        if norm := self.config.norm:
            q_weight, k_weight = (
                Scale(size, self.param_dtype, norm.weight_offset, name=f"_{side}_norm")(q)
                for size, side in zip(weight_sizes(self.config), ("query", "key"), strict=True)
            )
        return qk_norm(q, k, q_weight, None if k is None else k_weight, **settings)


class QKNorm(Layer):
    """Norm, RoPE and the query scale of one layer. Attention then needs `scale=1.0`.

    The parameters are `_query_norm/scale` and `_key_norm/scale`, unless `config.norm` is None.
    """

    @nn.compact
    def __call__(self, q: Array, k: Array | None, positions: Array | None) -> tuple[Array, Array]:
        """`q` is `[..., T, H, d]`, `k` is `[..., T, Hkv, d]` and `positions` is `[..., T]`."""
        return self._qk_norm(q, k, positions)
