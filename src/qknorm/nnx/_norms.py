"""The norms as a module."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from .._layers.arguments import weight_sizes
from .._layers.jax_dtypes import float_dtype, for_input
from .._layers.stage import DEFAULT, Stage
from .._op import qk_norm
from .._spec.settings import Array, LayerConfig, Norm, Rope, RopeTable


class Scale(nnx.Module):
    """Holds a norm's weight, which starts where the multiplier is 1."""

    def __init__(self, size: int, offset: float, dtype: Any) -> None:
        self.scale = nnx.Param(jnp.full(size, 1.0 - offset, dtype))


class QKNorm(Stage, nnx.Module):
    """As `qknorm.torch.QKNorm`, with the parameters `q_norm.scale` and `k_norm.scale`.

    It takes `rngs` as NNX's own norms do. The weights start at constants, so none is drawn.
    """

    def __init__(
        self,
        config: LayerConfig | None = None,
        *,
        head_dim: int = DEFAULT,
        norm: Norm | None = DEFAULT,
        rope: Rope | None = DEFAULT,
        query_scale: float = DEFAULT,
        num_heads: int | None = DEFAULT,
        num_kv_heads: int | None = DEFAULT,
        heads_first: bool = False,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self._configure(
            config, heads_first, head_dim=head_dim, norm=norm, rope=rope, query_scale=query_scale,
            num_heads=num_heads, num_kv_heads=num_kv_heads,
        )  # fmt: skip
        norm, dtype = self.config.norm, float_dtype("param_dtype", param_dtype)
        self.q_norm, self.k_norm = (
            None if norm is None else Scale(size, norm.weight_offset, dtype)
            for size in weight_sizes(self.config)
        )

    def __call__(
        self,
        q: Array,
        k: Array | None,
        positions: Array | None = None,
        rope: Rope | RopeTable | None = None,
    ) -> tuple[Array, Array]:
        q_weight, k_weight = (
            None if norm is None or x is None else for_input(norm.scale[...], x)
            for norm, x in ((self.q_norm, q), (self.k_norm, k))
        )
        return qk_norm(q, k, q_weight, k_weight, **self._settings_for(q, k, positions, rope))
