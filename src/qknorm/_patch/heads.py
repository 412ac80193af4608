"""A norm that is yet to run, and the calls of the op that run it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._frontends.torch.tensors import for_input
from .._op import qk_norm, rms_norm
from .._spec.settings import Norm, RopeTable


class Heads(NamedTuple):
    """The norm of `x`, times `scale`. `x` may be another view than the one that the norm got."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    norms: Mapping[tuple[bool, bool], Norm]  # by whether it spans heads, and follows RoPE
    size: int  # how many values are normalised together
    head_axis: int | None  # negative. None if the norm and its weights span the last axis alone
    scale: float = 1.0

    def norm(self, after_rope: bool = False) -> Norm:
        return self.norms[bool(self.size != self.x.shape[-1]), after_rope]

    def reshaped(self, x: Tensor) -> "Heads | None":
        """None if the op could not tell from `x` which values go together."""
        if self.head_axis is not None:
            same = self.head_axis == -2 and x.shape[-2:] == self.x.shape[-2:]
            return self._replace(x=x) if same else None
        if x.ndim > 0 and x.shape[-1] == self.size:
            return self._replace(x=x)
        if x.ndim > 1 and x.shape[-2] * x.shape[-1] == self.size:
            return self._replace(x=x, head_axis=-2)
        return None

    def permuted(self, order: Sequence[int]) -> "Heads | None":
        axes = [axis % self.x.ndim - self.x.ndim for axis in order]
        if axes[-1] != -1:
            return None
        head_axis = None if self.head_axis is None else axes.index(self.head_axis) - len(axes)
        return self._replace(x=self.x.permute(*order), head_axis=head_axis)

    def widened(self, dtype: torch.dtype) -> "Heads":
        if dtype == self.x.dtype:
            return self
        x = self.x.to(dtype)
        weight, bias = [None if y is None else for_input(y, x) for y in (self.weight, self.bias)]
        return self._replace(x=x, weight=weight, bias=bias)

    def run(self) -> Tensor:
        """The norm alone."""
        x, norm = self.x, self.norms[False, False]
        if self.head_axis is None and norm.kind == "rms" and self.scale == 1:
            return rms_norm(x, self.weight, eps=norm.eps, weight_offset=norm.weight_offset)
        if x.ndim < 3:
            return run([self._replace(x=x[None, None])], -2)[0][0, 0]
        return run([self], self.head_axis or -2)[0]

    def pairs_with(self, k: "Heads", token_axis: int) -> bool:
        """Whether one call can do both."""
        q_shape, k_shape = self.x.shape, k.x.shape
        return (
            k.scale == 1
            and self.x.dtype == k.x.dtype
            and q_shape[-1] == k_shape[-1]
            and q_shape[:-3] == k_shape[:-3]
            and q_shape[token_axis] == k_shape[token_axis]
            and (self.size == q_shape[-1]) == (k.size == k_shape[-1])
            and (self.norms is k.norms or self.norms == k.norms)
        )


def run(
    heads: Sequence[Heads], head_axis: int, rope: RopeTable | None = None, after_rope: bool = False
) -> list[Tensor]:
    """One call of the op, for queries alone or with their keys."""
    q, k = heads[0], heads[1] if len(heads) == 2 else None
    xs = [h.x if head_axis == -2 else h.x.transpose(head_axis, -2) for h in heads]
    results = qk_norm(
        xs[0],
        None if k is None else xs[1],
        q.weight,
        None if k is None else k.weight,
        rope=rope,
        query_scale=q.scale,
        norm=q.norm(after_rope),
        q_bias=q.bias,
        k_bias=None if k is None else k.bias,
    )[: len(heads)]
    return [y if head_axis == -2 else y.transpose(head_axis, -2) for y in results]
