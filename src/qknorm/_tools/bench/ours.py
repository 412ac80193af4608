"""The op itself as a contender, and the copy that is its limit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.cpu import kernel
from ..._op import qk_norm, qk_norm_into_cache, rms_norm
from ..._spec.settings import RopeTable
from . import torch_peers
from .case import Contender
from .forms import GEMMAS
from .inputs import Inputs
from .report import COPY, OURS

_BLOCK = 16  # of a paged cache


def call(inputs: Inputs, tensors: Sequence[Tensor], out: Any = None) -> Callable[[], Any]:
    """The op on the inputs and then the weights in `tensors`."""
    if inputs.case.op == "rms_norm":
        return lambda: (rms_norm(*tensors, out=out and out[0]),)
    q, k, q_weight, k_weight, q_bias, k_bias = (*tensors, None, None)[:6]
    form, norm, scale = inputs.form, inputs.form.norm, inputs.scales[0]
    rope: Any = form.rope
    positions = inputs.positions if rope and not form.table else None
    if form.table == "half":
        rope = RopeTable(cos=inputs.cos, sin=inputs.sin, interleaved=inputs.interleaved)
    elif form.table:
        cos, sin = inputs.full_tables(inputs.dtype if form.table == "like q" else torch.float32)
        rope = RopeTable.from_full(cos, sin, inputs.interleaved)
    return lambda: qk_norm(
        q, k, q_weight, k_weight, rope=rope, positions=positions, query_scale=scale, norm=norm,
        q_bias=q_bias, k_bias=k_bias, out=out,
    )  # fmt: skip


def qknorm(inputs: Inputs) -> Iterator[Contender]:
    if inputs.case.op == "into_cache":
        yield from into_cache(inputs)
        return
    tensors = inputs.xs + inputs.weights
    leaves = [x.detach().requires_grad_() for x in tensors]
    forward, grad, upstream = call(inputs, leaves), torch.autograd.grad, inputs.upstream
    yield Contender(OURS, "forward", call(inputs, tensors))
    yield Contender(OURS, "out", call(inputs, tensors, tuple(inputs.outs)))
    yield Contender(OURS, "train", lambda: [*(ys := forward()), *grad(ys, leaves, upstream)])
    if "backward" in inputs.case.modes:
        again = partial(grad, forward(), leaves, upstream, retain_graph=True)
        yield Contender(OURS, "backward", again)


def copy(inputs: Inputs) -> Iterator[Contender]:
    xs, outs, upstream = inputs.xs, inputs.outs, inputs.upstream
    if inputs.case.op == "into_cache":
        xs, outs = [inputs.packed], [torch.zeros_like(inputs.packed)]
    elif inputs.case.device != "cpu":  # a second launch would cost a share of so short a copy
        xs, outs, upstream = ([torch.cat([*map(torch.flatten, x)])] for x in (xs, outs, upstream))
    clone, add = Tensor.clone, Tensor.add
    yield Contender(COPY, "forward", lambda: [*map(clone, xs)], None)
    yield Contender(COPY, "out", lambda: [*map(Tensor.copy_, outs, xs)], None)
    yield Contender(COPY, "train", lambda: [*map(clone, xs), *map(add, xs, upstream)], None)
    if inputs.case.tokens == 1 and len(xs) == 2:  # where even the loop's time shows
        (q, k), (q_out, k_out) = xs, outs
        yield Contender(COPY, "forward", lambda: (q.clone(), k.clone()), None)
        yield Contender(COPY, "out", lambda: (q_out.copy_(q), k_out.copy_(k)), None)
    if "backward" in inputs.case.modes:  # as many bytes as x, dy and dx together
        yield Contender(COPY, "backward", torch.cat([*xs, xs[0][: len(xs[0]) // 2]]).clone, None)


def another_form(inputs: Inputs, model: str | None = None) -> Iterator[Contender]:
    """On the same memory, and timed by the byte. By default, the one before the slash."""
    case = replace(inputs.case, model=model or inputs.case.model.partition("/")[0])
    other = Inputs(case.sized(case.size) if case.size else case)
    for contender in (c for c in qknorm(other) if c.mode in case.modes):
        other.check(contender, whole=False)
        share = other.case.bytes / inputs.case.bytes
        yield contender._replace(name=case.model, results=None, calls=share)


def on_avx2(inputs: Inputs) -> Iterator[Contender]:
    @contextmanager
    def narrower() -> Iterator[None]:
        kernel.select_isa("avx2")
        try:
            yield
        finally:
            kernel.select_isa("avx512")

    if kernel.selected_isa() == "avx512":
        yield from (c._replace(name=f"{OURS}, AVX2", setting=narrower) for c in qknorm(inputs))


def layouts(inputs: Inputs) -> Iterator[Contender]:
    """Long inputs of Gemma's, on AVX2 and as views."""
    if inputs.case.model in GEMMAS and inputs.case.tokens > 1 and inputs.case.op == "qk_norm":
        yield from (c for c in on_avx2(inputs) if c.mode != "forward")
        transposed = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs.xs]
        views = {"transposed": transposed, "packed QKV": inputs.unpack(inputs.packed)[:2]}
        for name, xs in views.items():
            run = call(inputs, [*xs, *inputs.weights], tuple(inputs.outs))
            yield Contender(f"{OURS}, {name}", "out", run)


def into_cache(
    inputs: Inputs,
    name: str = OURS,
    *,
    apart: bool = False,
    dtype: torch.dtype | None = None,
    spare_blocks: int = 0,
    compiled: bool = False,
) -> Iterator[Contender]:
    """Packed QKV into shuffled blocks of one pool: in one call, or in `qk_norm` and scatters."""
    case, (q, k, v), (q_out, k_out) = inputs.case, inputs.unpack(inputs.packed), inputs.outs
    blocks = case.batch * -(-case.tokens // _BLOCK)
    drawn = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
    slots = (drawn.view(case.batch, -1, 1) * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    slots = slots[:, : case.tokens].contiguous().to(case.device)
    pool = k.new_zeros(2, blocks + spare_blocks, _BLOCK, *k.shape[2:], dtype=dtype)
    (k_cache, v_cache), (q_weight, k_weight) = pool, inputs.weights
    settings: dict[str, Any] = {"rope": inputs.form.rope, "positions": inputs.positions}
    settings["query_scale"] = inputs.scales[0]

    def fused() -> None:
        qk_norm_into_cache(
            q, k, v, q_weight, k_weight, k_cache=k_cache, v_cache=v_cache, slots=slots, out=q_out,
            **settings,
        )  # fmt: skip

    places, bits = slots.flatten(), torch.uint8 if dtype else k.dtype  # FP8 has no index_copy_
    cast = [torch.empty_like(x, dtype=dtype) for x in (k_out, v)] if dtype else [k_out, v]
    k_slots, v_slots, k_rows, v_rows = (x.view(bits).flatten(0, 1) for x in (*pool, *cast))

    def separate() -> None:
        qk_norm(q, k, q_weight, k_weight, out=(q_out, k_out), **settings)
        if dtype:
            cast[0].copy_(k_out)
            cast[1].copy_(v)
        k_slots.index_copy_(0, places, k_rows)
        v_slots.index_copy_(0, places, v_rows)

    def results(_: None) -> list[Tensor]:
        if not torch.equal(v_slots[slots], v.to(pool.dtype).view(bits)):
            raise ArithmeticError(f"{name} is wrong on {case}: the cached values differ")
        return [q_out, k_slots[slots].view(pool.dtype)]

    run = separate if apart else torch_peers.compiled(fused) if compiled else fused
    yield Contender(name, "out", run, results, reset=pool.zero_)
