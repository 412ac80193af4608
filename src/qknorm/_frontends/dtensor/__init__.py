"""PyTorch's DTensors: the op runs on each rank's own shard.

Tokens and heads are independent, so the forward pass sends nothing. The exceptions are a norm over
the whole projection, and an input that is a partial sum or is split inside a head.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._spec.call import NO_NORM, Operands, Options, Results, Settings
from ..._spec.outputs import Layout
from ..._spec.validate import check_settled
from .. import torch as local
from ..torch.tensors import array_kind, device_of, is_array
from . import projection

__all__ = ["array_kind", "device_of", "is_array", "layout_of", "repeat", "run"]


def layout_of(array: Tensor) -> Layout:
    """Results are copied into `out` once they are whole, so addresses do not matter."""
    return local.layout_of(array)._replace(address=None)


def repeat(operands: Operands, out: Results | None, options: Options) -> None:
    """The kernel cannot read a DTensor, so it remembers none."""


def run(
    settings: Settings, operands: Operands, out: Results | None, options: Options | None
) -> Results:
    q, k, q_weight, k_weight, q_bias, k_bias, *angles = operands
    named = [*zip(settings.operand_names(), operands, strict=True), *zip(["out"] * 2, out or ())]  # noqa: B905
    for name, x in named:
        if isinstance(x, DTensor) and x.device_mesh != q.device_mesh:
            raise ValueError(f"{name} is on {x.device_mesh}, but the input is on {q.device_mesh}")
        if name in ("k", "out") and x is not None and not isinstance(x, DTensor):
            raise TypeError(f"{name} must be a DTensor, as the input is, but got a plain tensor")
    if out and torch.is_grad_enabled() and any(x is not None and x.requires_grad for _, x in named):
        raise ValueError("out= does not work with autograd, but an argument requires grad")

    if k is None or _usable(settings, q) == _usable(settings, k):
        results = _on_shards(settings, operands)
    else:  # such as split queries with one shared key head
        results = (
            _on_shards(settings, (q, None, q_weight, None, q_bias, None, *angles))[0],
            _on_shards(
                settings._replace(query_scale=1.0), (k, None, k_weight, None, k_bias, None, *angles)
            )[0],
        )
    for target, result in zip(out or (), results, strict=False):
        if target is not None:
            target.copy_(result)
    return out or results


class _Wait(torch.autograd.Function):
    """A collective's result as an ordinary tensor. Its own `wait` would cut the graph."""

    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> Tensor:
        return x.wait().detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy


def _usable(settings: Settings, x: DTensor) -> list[Placement]:
    """The placements of `x`, with each one that splits a head's values made whole."""
    return [
        Shard(p.dim % x.ndim) if type(p) is Shard and p.dim % x.ndim < x.ndim - 1 else Replicate()
        for p in x.placements
    ]


def _on_shards(settings: Settings, operands: Operands) -> Results:
    q = operands[0]
    mesh, placements = q.device_mesh, _usable(settings, q)
    head_axis = q.ndim - 2 if settings.has_head_axis else None
    split_axes = [p.dim if isinstance(p, Shard) else None for p in placements]

    def shard(x: Tensor, axes: dict[int, int]) -> Tensor:
        """This rank's part of `x`, whose axis `axes[i]` goes with axis `i` of q."""
        wanted = [Shard(axes[i]) if i in axes else Replicate() for i in split_axes]
        # Ranks that use the whole of `x` on different data each find a part of its gradient.
        parts = [
            p if i is None or i in axes else Partial()
            for i, p in zip(split_axes, wanted, strict=True)
        ]
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        x = x.redistribute(mesh, wanted).to_local(grad_placements=parts)
        return _Wait.apply(x) if isinstance(x, AsyncCollectiveTensor) else x

    def part(i: int, x: Tensor) -> Tensor:
        if i < 2:
            return shard(x, {axis: axis for axis in range(x.ndim)})
        if i >= 6:  # positions or a table: aligned with q's last token axis, and broadcast
            tokens = x.ndim - (i > 6)
            offset = q.ndim - 2 - tokens
            return shard(
                x, {a + offset: a for a in range(tokens) if x.shape[a] == q.shape[a + offset]}
            )
        if head_axis is None or (x.ndim == 1 and not settings.whole_projection):
            return shard(x, {})
        return shard(x.reshape(-1, q.shape[-1]), {head_axis: 0})

    shards = tuple(x if x is None else part(i, x) for i, x in enumerate(operands))
    check_settled(local, settings, shards)  # a DTensor's shape is only a claim
    across = [i for i, axis in enumerate(split_axes) if axis is not None and axis == head_axis]
    if settings.whole_projection and settings.kind != NO_NORM and across:
        results = projection.forward(settings, shards, mesh, across)
    else:
        results = local.run(settings, shards, None, None)

    def whole(y: Tensor, like: DTensor) -> DTensor:
        stride = torch.empty(like.shape, device="meta").stride()
        return DTensor.from_local(y, mesh, placements, shape=like.shape, stride=stride)

    return whole(results[0], q), None if results[1] is None else whole(results[1], operands[1])
