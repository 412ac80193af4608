"""Comparing a kind's binaries with plain tensor code, on a few random tokens."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._kernels.triton.kinds import Entry, Kind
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

    def moved(group: Any) -> Any:
        return group and group._make(map(on_device, group._fields, group))

    arrays = ("operands", "out", "upstream", "cache")
    call = example._replace(**{name: moved(getattr(example, name)) for name in arrays})
    found = direct.run(call, launch=Launch(binaries, call, _STEPS))
    names = ("q", "k_cache", "v_cache") if kind.cache else kind.settings.operand_names()
    for name, got, right in zip(names, found, expected, strict=False):
        if right is not None and right.numel() > 0:
            allowed, right = 2e-5 + 2 * torch.finfo(right.dtype).eps, right.double()
            error = float((got.cpu().double() - right).abs().max() / right.abs().max().clamp(min=1))
            if not error <= allowed:
                what = f"the gradient of {name}" if kind.wanted else name
                raise ArithmeticError(f"{what} differs from plain code's by {error:.2g}")


def _example(kind: Kind) -> tuple[Call, Arrays]:
    """A call and plain code's results, on the CPU."""
    # The caller's random state is left alone.
    made: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    longest = max(prod(entry.shape) for entry in kind.entries if entry is not None)
    length = max(2, min(_MOST_TOKENS, _ELEMENTS // max(1, longest)))
    blocks = _ROWS * length // _BLOCK_SIZE + 1
    tokens: dict[str, tuple[int, ...]] = dict.fromkeys(("q", "k", "v"), (_ROWS, length))
    tokens |= dict.fromkeys(("cos", "sin"), (_TABLE_LENGTH,) if kind.looks_up() else (1, length))
    tokens |= dict.fromkeys(("k_cache", "v_cache"), (blocks, _BLOCK_SIZE))
    tokens["positions"] = (
        *([max(kind.settings.axes) + 1] if kind.settings.axes else []),
        1,
        length,
    )

    def random(name: str, entry: Entry | None) -> Tensor | None:
        if entry is None:
            return None
        shape = *tokens.get(name, ()), *entry.shape
        if name == "slots":  # two are padding
            x = torch.randperm(blocks * _BLOCK_SIZE, **made)[: _ROWS * length].view(_ROWS, length)
            x = x - 2 * entry.dtype.is_signed
        elif name == "positions":
            x = torch.randint(_TABLE_LENGTH if kind.looks_up() else 2**31, shape, **made)
        else:
            x = torch.rand(shape, **made) + 0.5 if "scale" in name else torch.randn(shape, **made)
        return x.to(entry.dtype)

    operands = Operands(*map(random, Operands._fields, kind.entries))
    upstream = kind.wanted and Results(*map(random, "qk", kind.entries))
    call = Call(kind.settings, operands, None, upstream, kind.wanted)
    if kind.cache is None:
        return call, plain.run(call)
    cache = Cache(*map(random, Cache._fields, kind.cache))
    out = Results(torch.empty_like(operands.q, dtype=kind.out_dtype))
    call = call._replace(out=out, cache=cache, cache_settings=kind.cache_settings)
    copies = cache._replace(k_cache=cache.k_cache.clone(), v_cache=cache.v_cache.clone())
    return call, plain.run(call._replace(out=Results(out.q.clone()), cache=copies))
