"""PyTorch's DTensors: the op runs on each rank's own shard.

Tokens and heads are independent, so the forward pass sends nothing. The exceptions are a norm over
the whole projection, and an input that is a partial sum or is split inside a head.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._spec.call import NO_NORM, Arrays, Call, Operands, Options, Results, Settings
from ..._spec.outputs import Layout
from ..._spec.validate import check_operands
from .. import torch as local
from ..torch.private import AsyncCollectiveTensor
from ..torch.tensors import array_kind as array_kind
from ..torch.tensors import device_of as device_of
from ..torch.tensors import is_array as is_array
from ..torch.tensors import operands_of as operands_of
from . import projection


def layout_of(array: Tensor) -> Layout:
    """Results are copied into `out` once they are whole, so addresses do not matter."""
    return local.layout_of(array)._replace(address=None)


def lookup_and_run(
    operands: Arrays, out: Arrays | None, options: Options, cache: Arrays | None
) -> None:
    """The kernel cannot read a DTensor, so the cache holds none."""


def run(call: Call, options: Options | None) -> Results:
    settings, operands, out = call.settings, call.operands, call.out
    if call.cache is not None:
        raise TypeError("qk_norm_into_cache takes no DTensor: pass each rank's `to_local()`")
    q, k, *_, positions, cos, sin = operands
    named = [*zip(settings.operand_names(), operands, strict=True), *zip(["out"] * 2, out or ())]  # noqa: B905
    for name, x in named:
        if isinstance(x, DTensor) and x.device_mesh != q.device_mesh:
            raise ValueError(f"{name} is on {x.device_mesh}, but the input is on {q.device_mesh}")
        if name in ("k", "out") and x is not None and not isinstance(x, DTensor):
            raise TypeError(f"{name} must be a DTensor, as the input is, but got a plain tensor")

    def alone(side: str, scale: float) -> DTensor:
        x, weight, bias = operands.of_side(side)
        one = Operands(x, q_weight=weight, q_bias=bias, positions=positions, cos=cos, sin=sin)
        return _on_shards(settings._replace(query_scale=scale), one).q

    if k is None or _usable(settings, q) == _usable(settings, k):
        results = _on_shards(settings, operands)
    else:  # such as split queries with one shared key head
        results = Results(alone("q", settings.query_scale), alone("k", 1.0))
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
    q = operands.q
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

    def part(name: str, x: Tensor) -> Tensor:
        if name in ("q", "k"):
            return shard(x, {axis: axis for axis in range(x.ndim)})
        if name in ("cos", "sin") and operands.positions is not None:
            return shard(x, {})
        if name in ("positions", "cos", "sin"):  # aligned with q's last token axis, and broadcast
            tokens = x.ndim - (name != "positions")
            first = int(settings.axes is not None)  # a token's positions stay together
            offset = max(-first, q.ndim - 2 - tokens)  # a table's head axis goes with q's too
            axes = [a for a in range(first, tokens) if x.shape[a] == q.shape[a + offset]]
            return shard(x, {a + offset: a for a in axes})
        if head_axis is None or (x.ndim == 1 and not settings.whole_projection):
            return shard(x, {})
        return shard(x.reshape(-1, q.shape[-1]), {head_axis: 0})

    shards = Operands(
        *(x if x is None else part(name, x) for name, x in operands._asdict().items())
    )
    check_operands(local, settings, shards)  # a DTensor's shape is only a claim
    across = [i for i, axis in enumerate(split_axes) if axis is not None and axis == head_axis]
    if settings.whole_projection and settings.kind != NO_NORM and across:
        q_out, k_out = projection.forward(settings, shards, mesh, across)
    else:
        q_out, k_out = local.run(Call(settings, shards), None)

    def whole(y: Tensor, like: DTensor) -> DTensor:
        stride = torch.empty(like.shape, device="meta").stride()
        return DTensor.from_local(y, mesh, placements, shape=like.shape, stride=stride)

    return Results(whole(q_out, q), None if k_out is None else whole(k_out, operands.k))
