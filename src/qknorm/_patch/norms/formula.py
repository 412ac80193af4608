"""Recognising a norm in a trace."""

import ast
import math
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..._spec.settings import Norm
from ...torch._norm_of import matching_norm
from ..heads import Formula, Heads
from ..tracing.graph import AxisIsFixed, Graph
from ..tracing.proxy import Unfusable
from ..tracing.tracer import Tracer

_TOLERANCE = 1e-10
_DEFAULT_EPS = (1e-5, 0.0)  # which need not stand in the code
_NO_NORM = "is no RMSNorm or LayerNorm that qknorm computes"


def recognise_norm(tracer: Tracer, returned: Any) -> str:
    """The program returns `Heads`, and the `Result` of the norm."""
    (graph,), script = tracer.graphs, tracer.script
    function, result = graph.function(returned)
    x, *operands = graph.random_inputs()
    if any(size in graph.free for operand in operands for size in operand.shape):
        raise AxisIsFixed  # it has a weight for each head
    axis, width = graph.fixed, x.shape[-1]
    heads = 1 if axis is None else x.shape[axis]
    sizes, numbers = {t.numel() for t in operands}, range(len(operands))
    has_norm_per_head = sizes == {width} and len(operands) >= heads > 1
    count = len(operands) // heads if has_norm_per_head else len(operands)  # a weight and a bias
    if count > 2 or not sizes <= {width, heads * width}:
        raise Unfusable(_NO_NORM)
    groups = [numbers[i::count] for i in range(count)]
    weights = [torch.stack([operands[i] for i in group]).reshape(-1, width) for group in groups]
    weights = [w[0] if len(w) == 1 else w for w in weights]

    def own(y: Tensor) -> Tensor:
        arranged = torch.empty_like(x).copy_(y[0, 0].transpose(axis or -1, -2 if axis else -1))
        return with_head_axis(function(arranged, *operands, *graph.free))

    def with_head_axis(y: Tensor) -> Tensor:
        return (y.transpose(axis, -2) if axis else y)[None, None]

    norm = matching_norm(own, with_head_axis(x), weights, _epsilons(graph), _TOLERANCE)
    if norm is None or (norm.extent == "projection" and axis is None):
        raise Unfusable(_NO_NORM)
    names = [name for name, _ in graph.operands]
    texts = []
    for group, weight in zip(groups, weights, strict=True):
        text = ", ".join(names[i] for i in group)
        text = f"{script.constant(torch.stack)}([{text}])" if len(group) > 1 else text
        is_shaped = len(group) == 1 and operands[group[0]].shape == weight.shape
        texts.append(text if is_shaped else f"{text}.reshape({tuple(weight.shape)})")
    spans_heads = norm.extent == "projection"
    formula = Formula(_variants(norm), heads * width if spans_heads else width)
    head_axis = axis if spans_heads or any(w.ndim == 2 for w in weights) else None
    arguments = [
        graph.name,
        script.constant(formula),
        *[*texts, "None", "None"][:2],
        str(head_axis),
    ]
    return f"{script.constant(Heads)}({', '.join(arguments)}), {script.constant(result)}"


def _epsilons(graph: Graph) -> list[float]:
    """It is one of the numbers in the graph."""
    nodes = ast.walk(ast.parse("\n".join(line for line, _ in graph.script.lines)))
    numbers = [x.value for x in nodes if isinstance(x, ast.Constant) and type(x.value) is float]
    return [x for x in (*sorted(numbers), *_DEFAULT_EPS) if math.isfinite(x)]


@cache
def _variants(norm: Norm) -> dict[tuple[bool, bool], Norm]:
    return {
        (spans, after): replace(norm, extent="projection" if spans else "head", after_rope=after)
        for spans, after in product((False, True), repeat=2)
    }
