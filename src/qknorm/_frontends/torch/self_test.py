"""Comparing a kind's binaries with plain tensor code, on a few random tokens."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._kernels.triton.kinds import Kind
from ..._spec.call import Arrays, Cache, Call, Operands, Results
from . import direct, plain

if TYPE_CHECKING:
    from ..._kernels.triton.binaries import Binaries

# Two rows that share their angles, with more than one run of more than one tile, and a ragged end.
_ROWS, _STEPS, _MOST_TOKENS, _ELEMENTS = 2, 2, 37, 2**17
_TABLE_LENGTH, _BLOCK_SIZE = 100, 4


def run(binaries: "Binaries") -> None:
    """Raise `ArithmeticError` if they differ."""
    from ..._kernels.triton.launch import Launch

    kind = binaries.kind
    # A new thread has none of the caller's modes and hooks, some of which autograd refuses.
    with ThreadPoolExecutor(1) as pool:
        example, expected = pool.submit(_example, kind).result()

    def on_device(name: str, x: Tensor | None) -> Tensor | None:
        if x is None or kind.channel_step(name) == 1:
            return x if x is None else x.to(kind.device)
        return x.repeat_interleave(2, -1).to(kind.device)[..., ::2]

    operands = Operands(*map(on_device, Operands._fields, example.operands))
    upstream = example.upstream and Results(*map(on_device, Results._fields, example.upstream))
    cache = example.cache and Cache(*map(on_device, Cache._fields, example.cache))
    call = example._replace(operands=operands, upstream=upstream, cache=cache)
    found = direct.run(call, launch=Launch(binaries, call, _STEPS))
    names = ("q", "k_cache", "v_cache") if cache else kind.settings.operand_names()
    for name, got, right in zip(names, found, expected, strict=False):
        if right is not None and right.numel() > 0:
            error = float((got.cpu().double() - right).abs().max() / right.abs().max().clamp(min=1))
            if not error <= 2e-5 + 2 * torch.finfo(right.dtype).eps:
                what = f"the gradient of {name}" if kind.wanted else name
                raise ArithmeticError(f"{what} differs from plain code's by {error:.2g}")


def _example(kind: Kind) -> tuple[Call, Arrays]:
    """A call and plain code's results, on the CPU."""
    generator = torch.Generator().manual_seed(0)  # the caller's random state is left alone
    longest = max(prod(entry.shape) for entry in kind.entries if entry is not None)
    length = max(2, min(_MOST_TOKENS, _ELEMENTS // max(1, longest)))
    tokens: dict[str, tuple[int, ...]] = dict.fromkeys(("q", "k"), (_ROWS, length))
    tokens |= dict.fromkeys(("positions", "cos", "sin"), (1, length))
    farthest = _TABLE_LENGTH if kind.looks_up() else 2**31
    if kind.looks_up():
        tokens |= dict.fromkeys(("cos", "sin"), (_TABLE_LENGTH,))

    def random(name: str) -> Tensor | None:
        if (entry := getattr(kind.entries, name)) is None:
            return None
        shape = (*tokens.get(name, ()), *entry.shape)
        if entry.dtype.is_floating_point:
            return torch.randn(shape, generator=generator, device="cpu").to(entry.dtype)
        return torch.randint(farthest, shape, generator=generator, device="cpu").to(entry.dtype)

    operands = Operands(*map(random, Operands._fields))
    upstream = kind.wanted and Results(random("q"), random("k"))
    call = Call(kind.settings, operands, None, upstream, kind.wanted)
    if kind.slots is None:
        return call, plain.run(call)
    blocks = _ROWS * length // _BLOCK_SIZE + 1
    slots = torch.randperm(blocks * _BLOCK_SIZE, generator=generator, device="cpu")
    slots = slots[: _ROWS * length].view(_ROWS, length) - 2 * kind.slots.dtype.is_signed  # padding

    def with_cache(v: Tensor) -> Call:
        k_cache, v_cache = (v.new_ones((blocks, _BLOCK_SIZE, *v.shape[2:])) for _ in "kv")
        return call._replace(cache=Cache(v, slots.to(dtype), k_cache, v_cache))

    v, dtype = random("k"), kind.slots.dtype
    assert v is not None
    return with_cache(v), plain.run(with_cache(v))
