"""The norms as a module."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx

from .._layers.arguments import weight_sizes
from .._layers.jax_dtypes import float_dtype, for_input
from .._layers.stage import DEFAULT, Stage
from .._op import qk_norm
from .._spec.settings import Array, LayerConfig, Norm, Rope, RopeTable
from .._util.values import type_name


class Scale(nnx.Module):
    def __init__(self, value: Array) -> None:
        self.scale = nnx.Param(value)


class QKNorm(Stage, nnx.Module):
    """As `qknorm.torch.QKNorm`, with the parameters `q_norm.scale` and `k_norm.scale`.

    The weights start where the multiplier is 1. A `scale_init`, such as one from
    `nnx.with_partitioning`, makes them instead, with keys from `rngs`, as in NNX's own norms.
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
        weights: bool = True,
        param_dtype: Any = jnp.float32,
        scale_init: Callable[..., Array] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self._configure(
            config, heads_first, weights, head_dim=head_dim, norm=norm, rope=rope,
            query_scale=query_scale, num_heads=num_heads, num_kv_heads=num_kv_heads,
        )  # fmt: skip
        norm = self.config.norm if weights else None
        dtype = float_dtype("param_dtype", param_dtype)
        if scale_init is not None and norm is None:
            raise ValueError("scale_init would have no effect, since there are no weights")
        if scale_init is not None and not callable(scale_init):
            raise TypeError(f"scale_init must be an initialiser, but got {type_name(scale_init)}")

        def start(size: int, offset: float) -> Array:
            if scale_init is None:
                return jnp.full(size, 1.0 - offset, dtype)
            if rngs is None:
                raise TypeError("scale_init needs keys, but rngs is None: pass rngs=nnx.Rngs(0)")
            return scale_init(rngs.params(), (size,), dtype)

        self.q_norm, self.k_norm = (
            None if norm is None else Scale(start(size, norm.weight_offset))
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
