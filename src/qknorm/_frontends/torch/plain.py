"""The op as plain tensor code."""

from itertools import compress

import torch
from torch import Tensor

from ..._kernels import plain
from ..._spec.call import Arrays, Call, Operands, Results, Settings, Wanted


def _cos_sin(settings: Settings, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = positions.device
    if device.type == "mps":  # which has no float64
        positions = positions.cpu()
    channels = torch.arange(0, settings.rotary_dim, 2, dtype=torch.float64, device=positions.device)
    wavelengths = settings.base ** (channels / settings.rotary_dim)
    theta = positions.to(torch.float64)[..., None] / settings.factor / wavelengths
    return theta.cos().to(dtype).to(device), theta.sin().to(dtype).to(device)


_LIBRARY = plain.Library(torch, lambda x, dtype: x.to(dtype), lambda x: x.detach(), _cos_sin)


def run(call: Call) -> Arrays:
    """As `direct.run`, but it can be differentiated and batched in turn."""
    settings, operands, out, upstream, wanted = call
    if upstream is None or wanted is None:
        return write(out, forward(settings, operands))
    return _backward(settings, operands, upstream, wanted)


def forward(settings: Settings, operands: Operands) -> Results:
    q, k = plain.forward(_LIBRARY, settings, operands)
    return Results(q.contiguous(), None if k is None else k.contiguous())


def write(out: Results | None, results: Results) -> Results:
    if out is None:
        return results
    with torch.no_grad():
        for target, result in zip(out, results, strict=True):
            if target is not None:
                target.copy_(result)
    return out


def _backward(settings: Settings, operands: Operands, upstream: Results, wanted: Wanted) -> Arrays:
    sides = wanted.q, wanted.k

    def stage(chosen: dict[str, Tensor]) -> list[Tensor]:
        return [*compress(forward(settings, operands._replace(**chosen)), sides)]

    pullback = torch.func.vjp(stage, dict(compress(operands._asdict().items(), wanted)))[1]
    (found,) = pullback([*compress(upstream, sides)])
    # The operator promises contiguous gradients, and Inductor asserts that they are.
    return tuple(found[name].contiguous() if name in found else None for name in Wanted._fields)
