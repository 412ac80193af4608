"""The op as plain tensor code."""

from itertools import compress

import torch
from torch import Tensor

from ..._kernels import plain
from ..._spec.call import Arrays, Cache, Call, Operands, Results, Settings, Wanted
from ..._spec.validate import check_slots
from .private import foreach_add, without_saved_tensor_hooks
from .tensors import has_values


def _on_device(numbers: tuple[float, ...], like: Tensor) -> Tensor:
    """They reach a GPU as a kernel's arguments, since a CUDA graph refuses a copy from the host."""
    if like.is_cpu:
        return like.new_tensor(numbers)
    return torch.stack(foreach_add([like.new_zeros(())] * len(numbers), list(numbers)))


def _cos_sin(settings: Settings, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = positions.device
    p = (positions.cpu() if device.type == "mps" else positions).double()  # which has no float64
    if settings.frequencies is None:
        channels = torch.arange(0, settings.rotary_dim, 2, dtype=p.dtype, device=p.device)
        frequencies = 1 / settings.base ** (channels / settings.rotary_dim)
    else:
        frequencies = _on_device(settings.frequencies, p)
    p = (
        p.movedim(0, -1)[..., _on_device(settings.axes, p).long()]
        if settings.axes
        else p[..., None]
    )
    theta = p / settings.factor * frequencies
    return theta.cos().to(dtype).to(device), theta.sin().to(dtype).to(device)


_LIBRARY = plain.Library(torch, lambda x, dtype: x.to(dtype), lambda x: x.detach(), _cos_sin)


def run(call: Call) -> Arrays:
    """As `direct.run`, but it can be differentiated and batched in turn."""
    settings, operands, out, upstream, wanted, cache = call
    if cache is not None:
        q, k = forward(settings, operands)
        _store(cache, k)
        return write(out, Results(q))[0], cache.k_cache, cache.v_cache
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


def _store(cache: Cache, k: Tensor) -> None:
    """No shape here depends on a value, so that this can be traced, or captured in a CUDA graph."""
    size = cache.k_cache.shape[:-2].numel()
    if cache.slots.is_cpu and has_values(cache.slots):
        check_slots(cache.slots.numpy(), size)
    if size == 0 or k.numel() == 0:
        return
    slots = cache.slots.flatten().long()
    live = (slots >= 0) & (slots < size)
    # Padding repeats a live token. If none is live, a slot gets what it holds already.
    tokens = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax())
    slots, live = slots[tokens].clamp(0, size - 1), live[tokens, None, None]
    for target, x in ((cache.k_cache, k), (cache.v_cache, cache.v)):
        where = (
            (slots,) if target.ndim == 3 else (slots // target.shape[1], slots % target.shape[1])
        )
        target[where] = torch.where(live, x.flatten(0, -3)[tokens], target[where])


def _backward(settings: Settings, operands: Operands, upstream: Results, wanted: Wanted) -> Arrays:
    sides = wanted.q, wanted.k

    def stage(chosen: dict[str, Tensor]) -> list[Tensor]:
        return [*compress(forward(settings, operands._replace(**chosen)), sides)]

    with without_saved_tensor_hooks():  # which torch.func refuses
        pullback = torch.func.vjp(stage, dict(compress(operands._asdict().items(), wanted)))[1]
    (found,) = pullback([*compress(upstream, sides)])
    # The operator promises contiguous gradients, and Inductor asserts that they are.
    return tuple(found[name].contiguous() if name in found else None for name in Wanted._fields)
