"""The peers that run in PyTorch, each with its tables built and compiled for the exact shapes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..._spec.settings import GEMMA_NORM
from .case import Contender
from .inputs import EPS, Inputs

EAGER, COMPILED, PLAIN = "transformers eager", "transformers compiled", "plain PyTorch compiled"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _is_like_gemma(inputs: Inputs) -> bool:
    form, rotated = inputs.form, 2 * inputs.cos.shape[-1]
    return form.norm == GEMMA_NORM and not form.per_head and rotated in (0, form.head_dim)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2) if x.ndim == 4 else x


def _as_in_gemma(
    inputs: Inputs, name: str, make_norm: Callable[..., Any], rope: Callable[..., Any]
) -> Iterator[Contender]:
    """Norms and RoPE as transformers calls them. It leaves the query scale to attention."""
    norms = [make_norm(len(weight), EPS) for weight in inputs.weights]
    for norm, weight in zip(norms, inputs.weights, strict=True):
        norm.weight = torch.nn.Parameter(weight)
    cos, sin = inputs.full_tables(inputs.dtype)

    def stage(*tensors: Tensor) -> Sequence[Tensor]:
        ys = [norm(x) for norm, x in zip(norms, tensors, strict=False)]
        return rope(*ys, cos, sin) if inputs.form.rope else ys

    function, weights = compiled(stage) if name == COMPILED else stage, [n.weight for n in norms]
    return inputs.passes(name, function, weights, _heads_first, scales_queries=False)


def transformers(inputs: Inputs, name: str = EAGER) -> Iterator[Contender]:
    if _is_like_gemma(inputs):
        gemma = import_module("transformers.models.gemma3.modeling_gemma3")
        yield from _as_in_gemma(inputs, name, gemma.Gemma3RMSNorm, gemma.apply_rotary_pos_emb)


def plain(inputs: Inputs) -> Iterator[Contender]:
    def write(outs: list[Tensor], tensors: list[Tensor]) -> None:
        for out, y in zip(outs, inputs.formula(*tensors), strict=True):
            out.copy_(y)

    if inputs.case.op == "qk_norm":  # for rms_norm it is transformers' code
        yield from inputs.passes(PLAIN, compiled(inputs.formula))
    run = partial(compiled(write), inputs.outs, inputs.xs + inputs.weights)
    yield Contender(PLAIN, "out", run, lambda _: inputs.outs)


def functional(inputs: Inputs) -> Iterator[Contender]:
    """PyTorch's own norms, for the forms that are nothing more."""
    n, name = len(inputs.xs), f"{inputs.form.norm.kind}_norm"
    norm, offset = getattr(torch.nn.functional, name), inputs.form.norm.weight_offset

    def norms(*tensors: Tensor) -> list[Tensor]:
        xs = enumerate(tensors[:n])
        return [norm(x, x.shape[-1:], *tensors[n + i :: n], eps=EPS) for i, x in xs]

    if not inputs.form.rope:
        weights = [w + offset for w in inputs.weights[:n]] + inputs.weights[n:]
        yield from inputs.passes(f"F.{name}", norms, weights)


def liger(inputs: Inputs) -> Iterator[Contender]:
    """The norm and the RoPE that it patches into Gemma 3."""
    norm = import_module("liger_kernel.transformers.rms_norm").LigerRMSNormForGemma3
    rope = import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb

    class Norm(norm):  # type: ignore[misc, valid-type]
        """Its kernels want [B, T, H, d] in memory, and would copy the model's transposed views."""

        def forward(self, x: Tensor) -> Tensor:
            return _heads_first(super().forward(_heads_first(x)))

    if _is_like_gemma(inputs):
        own = copy.copy(inputs)
        own.upstream = [dy.clone() for dy in inputs.upstream]  # which it overwrites
        yield from _as_in_gemma(own, "Liger-Kernel", Norm, rope)


def flashinfer(inputs: Inputs) -> Iterator[Contender]:
    """A norm for each input, then RoPE in place from a table. It has no backward pass for these."""
    library, d = import_module("flashinfer"), inputs.xs[0].shape[-1]
    table = torch.cat([inputs.cos, inputs.sin], -1).flatten(0, 1)
    places = torch.arange(len(table), device=table.device)
    rows = [(x.view(-1, d), weight) for x, weight in zip(inputs.xs, inputs.weights, strict=False)]

    def stage() -> list[Tensor]:
        ys = [library.norm.gemma_rmsnorm(x, weight, EPS) for x, weight in rows]
        if inputs.form.rope:
            q, k = (y.view(len(table), -1) for y in ys)
            library.rope.apply_rope_with_cos_sin_cache_inplace(places, q, k, d, table)
        return ys

    if _is_like_gemma(inputs):
        yield next(inputs.passes("FlashInfer", lambda *_: stage(), scales_queries=False))
