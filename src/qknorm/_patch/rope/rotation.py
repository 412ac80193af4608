"""Recognising a rotation in a trace, and finding the tables with which the op does the same."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import reference
from ..heads import Rotation, rope_table
from ..tracing.graph import Graph
from ..tracing.proxy import Proxy, Unfusable, value_of
from ..tracing.script import Script
from ..tracing.tracer import Tracer

NO_ROTATION = "is no rotation of pairs of channels that qknorm computes"
_TOLERANCE = 1e-10


class _Pairs(NamedTuple):
    interleaved: bool
    width: int
    blocks: int


def recognise_rope(tracer: Tracer, returned: Any) -> str:
    """The program returns the type of the function's result, and for each tensor of heads a
    `Rotation` and a `Result`. Those are missing if the function used no value of the heads."""
    script, graphs = tracer.script, tracer.graphs
    results = returned if type(returned) in (tuple, list) else [returned]
    if all(type(y) is Proxy and value_of(y).graph is None for y in results):
        return "None, ()"
    if len(results) != len(graphs):
        raise Unfusable("returns something else than one tensor for each tensor of heads")
    container = type(returned).__name__ if results is returned else None
    texts = [_rotation(script, graph, y) for graph, y in zip(graphs, results, strict=True)]
    return f"{container}, ({', '.join(texts)}, )"


def _rotation(script: Script, graph: Graph, returned: Any) -> str:
    function, result = graph.function(returned)
    x, *tables = graph.random_inputs()

    def own(y: Tensor) -> Tensor:
        return function(torch.empty_like(x).copy_(y), *tables, *graph.free)

    expected = own(x)
    pairs = _pairs(own, x, expected)
    for write in _candidates(graph, function, pairs):
        trial, names = Script(), [f"t{i}" for i in range(len(tables))]
        try:
            text = ", ".join(write(trial, names, torch.float64, x.device))
            cos, sin = trial.compiled(names, text)(*tables)
            error = (_rotated(x, cos, sin, pairs) - expected).abs().max()
        except (RuntimeError, TypeError, ValueError):
            continue
        if error <= _TOLERANCE * expected.abs().max():
            dtype = torch.promote_types(graph.x.dtype, torch.float32)
            texts = write(script, [name for name, _ in graph.operands], dtype, graph.x.device)
            axes = [i for i in range(x.ndim - 1) if cos.shape[i] == sin.shape[i] == 1]
            axis = max(axes, key=lambda i: (x.shape[i] > 1, i), default=None)
            options = (*pairs, None if axis is None else axis - x.ndim)
            rotation = f"{script.constant(Rotation)}({', '.join(texts)}, *{options})"
            return f"({script.assign(rotation)}, {script.constant(result)})"
    raise Unfusable(NO_ROTATION)


def _pairs(own: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> _Pairs:
    """From where channel 0 goes, and from the last channel that changes."""
    channels = x.shape[-1]
    reached = own(x * (torch.arange(channels) == 0)).reshape(-1, channels).any(0).nonzero()
    if len(reached) != 2 or reached[0] != 0:
        raise Unfusable(NO_ROTATION)
    distance = int(reached[1])
    width = int((x != y).reshape(-1, channels).any(0).nonzero()[-1]) + 1
    if distance == 1 or width == 2 * distance:
        return _Pairs(distance == 1 and width > 2, width, 1)
    return _Pairs(False, 2 * distance, channels // (2 * distance))


def _candidates(graph: Graph, function: Any, pairs: _Pairs) -> Iterator[Callable[..., Any]]:
    """Each writes the lines that make cos and sin, given a script and its names for the tables."""
    shapes, rank = [shape for _, shape in graph.operands], graph.x.ndim
    primes = {axis: prime for prime, axis in graph.free.items()}

    def aligned(script: Script, name: str, shape: tuple[int, ...], blocks: int) -> str:
        order = sorted(range(len(shape)), key=lambda i: graph.free.get(shape[i], rank))
        entries = torch.Size([n for n in shape if n not in graph.free]).numel()
        wanted = [primes[i] if primes.get(i) in shape else 1 for i in range(rank - 1)]
        if blocks > 1:
            wanted.append(
                blocks if entries > pairs.width or blocks * pairs.width == 2 * entries else 1
            )
        wanted.append(entries // wanted[-1] if blocks > 1 else entries)
        sizes = script.assign(f"{name}.shape")
        lengths = [f"{sizes}[{shape.index(n)}]" if n in graph.free else str(n) for n in wanted]
        if [n for n in shape if n > 1] != [shape[i] for i in order if shape[i] > 1]:
            name = f"{name}.permute({order})"
        elif list(shape) == wanted:
            return name
        return script.assign(f"{name}.reshape({', '.join(lengths)})")

    def as_they_are(is_swapped: bool, sign: str) -> Callable[..., Any]:
        def write(script: Script, names: list[str], *_: Any) -> tuple[str, str]:
            blocks = pairs.blocks if len(names) <= 2 else 1
            tables = [aligned(script, *t, blocks) for t in zip(names, shapes, strict=True)]
            if len(names) == 1:
                tables = [f"{tables[0]}.real", f"{tables[0]}.imag"]
            elif len(names) > 2:  # two for each block
                stack = script.constant(torch.stack)
                tables = [f"{stack}([{', '.join(tables[i::2])}], -2)" for i in (0, 1)]
            cos, sin = tables[::-1] if is_swapped else tables
            return script.assign(cos), script.assign(sign + sin)

        return write

    def from_one_head(script: Script, names: list[str], *where: Any) -> tuple[str, str]:
        sizes = dict.fromkeys(graph.free, "1")
        for name, shape in zip(names, shapes, strict=True):
            sizes |= {n: f"{name}.shape[{i}]" for i, n in enumerate(shape) if n in sizes}
        lengths = ", ".join(sizes.get(n, str(n)) for n in graph.x.shape)
        arguments = [*map(script.constant, (function, pairs, *where)), f"({lengths},)", *names]
        both = script.assign(
            f"{script.constant(_read_off)}({', '.join([*arguments, *sizes.values()])})"
        )
        return script.assign(f"{both}[0]"), script.assign(f"{both}[1]")

    if shapes and len(shapes) in (1, 2, 2 * pairs.blocks):
        yield from (as_they_are(*x) for x in product((False, True), ("", "-")))
    yield from_one_head


def _read_off(function: Any, pairs: _Pairs, dtype: Any, device: Any, shape: Any, *rest: Any) -> Any:
    """A rotation is linear, so what it makes of one head of ones and zeros gives its tables."""
    interleaved, width, blocks = pairs
    first = torch.arange(shape[-1], device=device) // (1 if interleaved else width // 2) % 2 == 0
    a, b = [function(e.to(dtype).expand(shape).contiguous(), *rest) for e in (first, ~first)]
    tables = torch.where(first, a, b), torch.where(first, -b, a)
    return [t.unflatten(-1, (blocks, -1)) if blocks > 1 else t[..., :width] for t in tables]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, pairs: _Pairs) -> Tensor:
    """What the op gives for a `Rotation` of these."""
    heads = x.unflatten(-1, (pairs.blocks, -1))
    tables = [t if pairs.blocks > 1 else t.unsqueeze(-2) for t in (cos, sin)]
    arrays = [t.expand(*heads.shape[:-1], -1)[None].numpy(force=True) for t in tables]
    table = rope_table(arrays[0], arrays[1], pairs.interleaved, pairs.width)
    y, _ = reference.qk_norm(heads[None].numpy(), None, rope=table, norm=None)
    return torch.from_numpy(y).reshape(x.shape)
