"""The norms as modules."""

from typing import Any

import torch
from torch import Tensor, nn

from .._frontends.torch.tensors import for_input
from .._layers.arguments import weight_sizes
from .._layers.stage import DEFAULT, Stage
from .._op import qk_norm, rms_norm
from .._spec.settings import LayerConfig, Norm, Rope, RopeTable


class Weight(nn.Module):
    """Holds a norm's weight, which starts where the multiplier is 1."""

    def __init__(self, size: int, offset: float) -> None:
        super().__init__()
        self.offset = offset
        self.weight = nn.Parameter(torch.empty(size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1.0 - self.offset)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, offset={self.offset}"


class RMSNorm(Weight):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config.embed_dim, 1.0)
        self.eps = config.block_eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, for_input(self.weight, x), eps=self.eps)


class WithQKNorm(Stage, nn.Module):
    """A module that holds `q_norm` and `k_norm` itself, as transformers' attention does."""

    q_norm: Weight | None
    k_norm: Weight | None

    def _add_norms(self, weights: bool = True) -> None:
        norm = self.config.norm if weights else None
        self.q_norm, self.k_norm = (
            None if norm is None else Weight(size, norm.weight_offset)
            for size in weight_sizes(self.config)
        )

    def _qk_norm(self, q: Tensor, k: Any, positions: Any, rope: Any = None, out: Any = None) -> Any:
        q_norm, k_norm = self.q_norm, self.k_norm
        q_weight = None if q_norm is None else for_input(q_norm.weight, q)
        k_weight = None if k_norm is None or k is None else for_input(k_norm.weight, k)
        settings = self._settings_for(q, k, positions, rope)
        return qk_norm(q, k, q_weight, k_weight, **settings, out=out)


class QKNorm(WithQKNorm):
    """Norm, RoPE and the query scale of one layer, from `head_dim` or from a `LayerConfig`.

    The parameters are `q_norm.weight` and `k_norm.weight`; there are none if `norm` is None.

    Args:
        config: Stands for all the other arguments but the last two.
        norm: `Norm()` by default.
        rope: `None` by default.
        query_scale: 1 by default. With any other, attention needs `scale=1.0`.
        num_heads: Needed for a norm over the whole projection. Each call is checked against it.
        num_kv_heads: The same for the keys; `num_heads` by default.
        heads_first: Queries and keys are `[..., H, T, d]`, not `[..., T, H, d]`.
        weights: False for a norm with no parameters, as in nanochat and Llama 4.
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
    ) -> None:
        super().__init__()
        self._configure(
            config, heads_first, weights, head_dim=head_dim, norm=norm, rope=rope,
            query_scale=query_scale, num_heads=num_heads, num_kv_heads=num_kv_heads,
        )  # fmt: skip
        self._add_norms(weights)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        positions: Tensor | None = None,
        rope: Rope | RopeTable | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The arguments are `qk_norm`'s. A `rope` serves this call in place of the module's."""
        return self._qk_norm(q, k, positions, rope)
