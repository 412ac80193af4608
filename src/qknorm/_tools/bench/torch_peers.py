"""The peers that run in PyTorch, each with its tables built and compiled for the exact shapes."""

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .forms import OTHERS
from .grid import COMPILED, EAGER, Contender, Unavailable
from .inputs import EPS, Inputs

PLAIN, FUNCTIONAL = "plain PyTorch compiled", "F.rms_norm"


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from None


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _transformers(inputs: Inputs, name: str, wrap: Callable[..., Any]) -> Iterator[Contender]:
    if inputs.case.model not in OTHERS:
        gemma = installed("transformers.models.gemma3.modeling_gemma3")
        yield from gemma_stage(inputs, name, gemma.Gemma3RMSNorm, gemma.apply_rotary_pos_emb, wrap)


def gemma_stage(
    inputs: Inputs,
    name: str,
    make_norm: Callable[[int, float], Any],
    rope: Callable[..., Sequence[Tensor]],
    wrap: Callable[..., Any],
) -> Iterator[Contender]:
    """Norms and RoPE that are called as in transformers' Gemma 3."""
    norms = [make_norm(len(weight), EPS) for weight in inputs.weights]
    for norm, weight in zip(norms, inputs.weights, strict=True):
        norm.weight = torch.nn.Parameter(weight)
    cos, sin = (torch.cat([t, t], -1).to(inputs.dtype) for t in (inputs.cos, inputs.sin))

    def stage(*xs: Tensor) -> Sequence[Tensor]:
        ys = [norm(x) for norm, x in zip(norms, xs, strict=True)]
        return rope(*ys, cos, sin) if inputs.rotates else ys

    def as_in_the_model(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if x.ndim == 4 else x

    def results(found: Sequence[Tensor]) -> list[Tensor]:
        # transformers leaves the query scale to attention, so it is not timed here.
        scales = inputs.scales * 3
        return [as_in_the_model(y).float() * s for y, s in zip(found, scales, strict=False)]

    function = wrap(stage)
    xs, upstream = ([as_in_the_model(x) for x in group] for group in (inputs.xs, inputs.upstream))
    yield Contender(name, "forward", lambda: function(*xs), results, torch.no_grad)
    leaves = [x.detach().requires_grad_() for x in xs]
    weights = [norm.weight for norm in norms]
    step = inputs.training(lambda: function(*leaves), leaves + weights, upstream)
    yield Contender(name, "train", step, results)


def transformers_eager(inputs: Inputs) -> Iterator[Contender]:
    return _transformers(inputs, EAGER, lambda function: function)


def transformers_compiled(inputs: Inputs) -> Iterator[Contender]:
    return _transformers(inputs, COMPILED, _compile)


def plain_compiled(inputs: Inputs) -> Iterator[Contender]:
    if inputs.case.op == "qk_norm":  # for rms_norm it is transformers' code
        yield from inputs.contenders(PLAIN, _compile(inputs.formula))

    @_compile
    def write(outs: list[Tensor], tensors: list[Tensor]) -> None:
        for out, y in zip(outs, inputs.formula(*tensors), strict=True):
            out.copy_(y)

    outs, tensors = inputs.outs, inputs.xs + inputs.weights
    yield Contender(PLAIN, "out", lambda: write(outs, tensors), lambda _: outs, torch.no_grad)


def functional(inputs: Inputs) -> Iterator[Contender]:
    """PyTorch's own norms, for the forms that are nothing more."""
    if inputs.rotates:
        return
    n, layer = len(inputs.xs), inputs.form.norm.kind == "layer"
    norm = getattr(torch.nn.functional, "layer_norm" if layer else "rms_norm")

    def norms(*tensors: Tensor) -> list[Tensor]:
        return [
            norm(x, x.shape[-1:], *tensors[n + i :: n], eps=EPS) for i, x in enumerate(tensors[:n])
        ]

    own, offset = copy.copy(inputs), inputs.form.norm.weight_offset
    own.weights = [w + offset for w in inputs.weights[:n]] + inputs.weights[n:]
    yield from own.contenders("F.layer_norm" if layer else FUNCTIONAL, norms)
