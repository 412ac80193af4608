"""The norms as modules."""

import torch
from torch import Tensor, nn

from .._frontends.torch.tensors import for_input
from .._layers.arguments import check_head_dim, weight_sizes
from .._op import qk_norm, rms_norm
from .._spec.settings import LayerConfig, check_config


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


class WithQKNorm(nn.Module):
    """A module that holds `q_norm` and `k_norm` itself, as transformers' attention does."""

    config: LayerConfig
    q_norm: Weight | None
    k_norm: Weight | None

    def _add_norms(self) -> None:
        norm = self.config.norm
        self.q_norm, self.k_norm = (
            None if norm is None else Weight(size, norm.weight_offset)
            for size in weight_sizes(self.config)
        )

    def _qk_norm(
        self,
        q: Tensor,
        k: Tensor | None,
        positions: Tensor | None,
        out: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        config, q_norm, k_norm = self.config, self.q_norm, self.k_norm
        return qk_norm(
            q,
            k,
            None if q_norm is None else for_input(q_norm.weight, q),
            None if k_norm is None or k is None else for_input(k_norm.weight, k),
            rope=config.rope,
            positions=None if config.rope is None else positions,
            query_scale=config.query_scale,
            norm=config.norm,
            out=out,
        )


class QKNorm(WithQKNorm):
    """Norm, RoPE and the query scale of one layer. Attention then needs `scale=1.0`.

    The parameters are `q_norm.weight` and `k_norm.weight`; there are none if `config.norm` is None.
    """

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = check_config(config)
        self._add_norms()

    def forward(
        self, q: Tensor, k: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`q` is `[..., T, H, d]`, `k` is `[..., T, Hkv, d]` and `positions` is `[..., T]`."""
        check_head_dim(self.config, q)
        return self._qk_norm(q, k, positions)
