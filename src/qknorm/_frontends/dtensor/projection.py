"""The norm over a whole projection whose heads are split between ranks.

Each rank reports the size, mean and spread of its part of each token, for q and k together, in one
all-reduce. Spreads merge without the overflow and cancellation that sums of squares would suffer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..._spec.call import LAYER_NORM, NO_NORM, Operands, Results, Settings
from ..torch import fallback, plain
from ..torch.private import all_reduce, wait_tensor


class _Sum(torch.autograd.Function):
    """Each rank goes on to use the sum for its own heads, so the gradients add up too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: tuple[DeviceMesh, int]) -> Tensor:
        ctx.group = group
        return wait_tensor(all_reduce(x, "sum", group))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(dy.contiguous(), ctx.group), None


def forward(
    settings: Settings, shards: Operands, mesh: DeviceMesh, across: Sequence[int]
) -> Results:
    """`across` lists the dimensions of `mesh` that split the heads."""
    fallback.announce(shards.q.device.type, "a norm's projection is split between ranks")
    dtype = shards.q.dtype
    real, bare = torch.promote_types(dtype, torch.float32), settings._replace(kind=NO_NORM)
    sides = [x if x is None else x.to(real) for x in (shards.q, shards.k)]
    if settings.after_rope:
        angles = {name: getattr(shards, name) for name in ("positions", "cos", "sin")}
        sides = list(plain.forward(bare._replace(query_scale=1.0), Operands(*sides, **angles)))
        bare, shards = bare._replace(rotary_dim=0), shards._replace(**dict.fromkeys(angles))
    xs = [x for x in sides if x is not None]

    centre = settings.kind == LAYER_NORM
    stats = torch.stack([_statistics(x.flatten(-2), centre) for x in xs])
    for dim in across:
        # Each rank fills its own place, so the sum holds every rank's figures.
        places = [torch.zeros_like(stats)] * mesh.size(dim)
        places[mesh.get_local_rank(dim)] = stats
        stats = _merge(*_Sum.apply(torch.stack(places, -1), (mesh, dim)).unbind(1)).movedim(0, 1)
    for i, (x, (_, mean, spread)) in enumerate(zip(xs, stats[..., None, None], strict=True)):
        sides[i] = (x - mean) / _root(
            torch.stack([spread, torch.full_like(spread, settings.eps**0.5)], -1), 1
        )

    q, k = plain.forward(bare, shards._replace(q=sides[0], k=sides[1]))
    return Results(q.to(dtype), None if k is None else k.to(dtype))


def _statistics(x: Tensor, centre: bool) -> Tensor:
    """`[3, tokens...]`: the count, the mean (or zero), and the RMS about it, of the last axis."""
    n = max(x.shape[-1], 1)
    mean = (x / n).sum(-1) if centre else x.new_zeros(x.shape[:-1])
    spread = _root(x - mean[..., None], 1 / n) if x.shape[-1] else mean + x.sum(-1)
    return torch.stack([torch.full_like(mean, x.shape[-1]), mean, spread])


def _merge(counts: Tensor, means: Tensor, spreads: Tensor) -> Tensor:
    shares = counts.detach() / counts.detach().sum(-1, keepdim=True).clamp(min=1)
    mean = (shares * means).sum(-1)
    deviations = torch.cat([spreads, means - mean[..., None]], -1)
    return torch.stack([counts.sum(-1), mean, _root(deviations, torch.cat([shares] * 2, -1))])


def _root(x: Tensor, shares: Tensor | float) -> Tensor:
    """`sqrt(sum(shares * x²))`, in units that keep the squares in range, and with a slope at 0."""
    unit = x.detach().abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return unit[..., 0] * torch.linalg.vector_norm(x / unit * shares**0.5, dim=-1)
