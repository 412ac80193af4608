"""The op as plain tensor code."""

from itertools import compress

import torch
from torch import Tensor

from ..._kernels import plain
from ..._spec.call import (
    NO_NORM,
    Arrays,
    Cache,
    CacheSettings,
    Call,
    Operands,
    Results,
    Settings,
    Wanted,
)
from ..._spec.validate import check_positions, check_slots
from .private import foreach_add, without_saved_tensor_hooks
from .tensors import has_values, why_no_operator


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
    settings, operands, out, upstream, wanted, cache, cache_settings = call
    if cache is not None:
        q = _into_cache(settings, operands, cache, cache_settings)
        q = _rounded(q, (out or operands).q.dtype, 1.0)
        return write(out, Results(q))[0], cache.k_cache, cache.v_cache
    if upstream is None or wanted is None:
        return write(out, forward(settings, operands))
    return _backward(settings, operands, upstream, wanted)


def forward(settings: Settings, operands: Operands) -> Results:
    if operands.positions is not None and operands.positions.is_cpu:
        operands = operands._replace(positions=_checked(operands.positions, operands.cos))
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


def _checked(positions: Tensor, table: Tensor | None) -> Tensor:
    length = None if table is None else table.shape[0]
    if has_values(positions):
        check_positions(positions.numpy(), length)
    elif why_no_operator((positions,)) is None:
        return torch.ops.qknorm.checked_positions.default(positions, length)
    return positions


def _into_cache(
    settings: Settings, operands: Operands, cache: Cache, numbers: CacheSettings
) -> Tensor:
    """Returns the queries unrounded. No shape depends on a value, so a graph can hold this."""
    size = cache.k_cache.shape[:-2].numel()
    if cache.slots.is_cpu and has_values(cache.slots):
        check_slots(cache.slots.numpy(), size)
    real = torch.promote_types(operands.q.dtype, torch.float32)
    q, k = forward(settings, operands._replace(q=operands.q.to(real), k=operands.k.to(real)))
    v = cache.v
    if numbers.v_kind != NO_NORM:
        v = forward(numbers.of_values(), Operands(v.to(real))).q
    slots = cache.slots.flatten().long()
    past = (slots >= size) | ((slots < 0) & (not cache.slots.dtype.is_signed))
    q = torch.where(past.view(*q.shape[:-2], 1, 1), torch.nan, q)
    if size == 0 or k.numel() == 0:
        return q
    live = (slots >= 0) & ~past
    # Padding repeats a live token. If none is live, a slot gets what it holds already.
    tokens = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax())
    slots, live = slots[tokens].clamp(0, size - 1), live[tokens, None, None]
    for target, x, scale in (
        (cache.k_cache, k, numbers.k_scale if cache.k_scale is None else cache.k_scale),
        (cache.v_cache, v, numbers.v_scale if cache.v_scale is None else cache.v_scale),
    ):
        x = _rounded(x, target.dtype, scale)
        if target.dtype.itemsize == 1:  # PyTorch has few operations for float8
            target, x = target.view(torch.uint8), x.view(torch.uint8)
        where = (
            (slots,) if target.ndim == 3 else (slots // target.shape[1], slots % target.shape[1])
        )
        target[where] = torch.where(live, x.flatten(0, -3)[tokens], target[where])
    return q


def _rounded(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    if dtype.itemsize == 1:
        x, largest = x.float(), torch.finfo(dtype).max
        # A GPU would multiply by a number's reciprocal, and round twice.
        divisor = scale.reshape(-1, 1) if isinstance(scale, Tensor) else x.new_full((1,), scale)
        x = (x / divisor).clamp(-largest, largest)
    return x.to(dtype)


def _backward(settings: Settings, operands: Operands, upstream: Results, wanted: Wanted) -> Arrays:
    sides = wanted.q, wanted.k

    def stage(chosen: dict[str, Tensor]) -> list[Tensor]:
        return [*compress(forward(settings, operands._replace(**chosen)), sides)]

    with without_saved_tensor_hooks():  # which torch.func refuses
        pullback = torch.func.vjp(stage, dict(compress(operands._asdict().items(), wanted)))[1]
    (found,) = pullback([*compress(upstream, sides)])
    # The operator promises contiguous gradients, and Inductor asserts that they are.
    return tuple(found[name].contiguous() if name in found else None for name in Wanted._fields)
