"""The op itself as a contender, and the copy that is its limit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.cpu import kernel
from ..._op import qk_norm, rms_norm
from ..._spec.settings import Rope, RopeTable
from .forms import OTHERS
from .grid import AVX2, LARGE_BYTES, LIMIT, OURS, PACKED, TRANSPOSED, Contender, Mode
from .inputs import Inputs


def call(inputs: Inputs, tensors: Sequence[Tensor], out: Any = None) -> Callable[[], Any]:
    """The op on the inputs and then the weights in `tensors`."""
    if inputs.case.op == "rms_norm":
        (x, weight), y = tensors, out and out[0]
        return lambda: (rms_norm(x, weight, out=y),)
    q, k, q_weight, k_weight, q_bias, k_bias = (*tensors, None, None)[:6]
    norm, scale, positions = inputs.form.norm, inputs.scales[0], None
    rope: Rope | RopeTable | None = inputs.form.rope
    if rope and inputs.form.table:
        pairing: dict[str, Any] = {"rotary_dim": rope.rotary_dim, "interleaved": rope.interleaved}
        rope = RopeTable(cos=inputs.cos, sin=inputs.sin, **pairing)
    elif rope:
        positions = inputs.positions
    return lambda: qk_norm(
        q, k, q_weight, k_weight, rope=rope, positions=positions, query_scale=scale, norm=norm,
        q_bias=q_bias, k_bias=k_bias, out=out,
    )  # fmt: skip


def passes(inputs: Inputs) -> dict[Mode, Contender]:
    tensors = inputs.xs + inputs.weights
    leaves = [x.detach().requires_grad_() for x in tensors]
    runs = [
        Contender(OURS, "forward", call(inputs, tensors), setting=torch.no_grad),
        Contender(OURS, "out", call(inputs, tensors, tuple(inputs.outs)), setting=torch.no_grad),
        Contender(OURS, "train", inputs.training(call(inputs, leaves), leaves)),
    ]
    return {run.mode: run for run in runs}


def qknorm(inputs: Inputs) -> Iterator[Contender]:
    """Large inputs of Gemma's also run on AVX2, and in other layouts."""
    xs, weights, out = inputs.xs, inputs.weights, tuple(inputs.outs)
    yield from (runs := list(passes(inputs).values()))
    if inputs.bytes < LARGE_BYTES or inputs.case.model in OTHERS:
        return
    if xs[0].is_cpu and kernel.selected_isa() == "avx512":
        avx2 = partial(on_instruction_set, "avx2")
        yield from (Contender(AVX2, run.mode, run.run, setting=avx2) for run in runs[1:])
    if inputs.case.op == "qk_norm":
        transposed = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in xs]
        packed = torch.cat([*xs, xs[1]], 2).split([x.shape[2] for x in (*xs, xs[1])], 2)[:2]
        for name, views in ((TRANSPOSED, transposed), (PACKED, packed)):
            yield Contender(
                name, "out", call(inputs, [*views, *weights], out), setting=torch.no_grad
            )


@contextmanager
def on_instruction_set(name: str) -> Iterator[None]:
    before = kernel.selected_isa()
    kernel.select_isa(name)
    try:
        yield
    finally:
        kernel.select_isa(before)


def limit(inputs: Inputs) -> Iterator[Contender]:
    xs, outs, upstream = inputs.xs, inputs.outs, inputs.upstream
    if inputs.case.op == "qk_norm":
        (q, k), (q_out, k_out), (dq, dk) = xs, outs, upstream
        yield Contender(LIMIT, "forward", lambda: (q.clone(), k.clone()))
        yield Contender(LIMIT, "out", lambda: (q_out.copy_(q), k_out.copy_(k)))
        yield Contender(LIMIT, "train", lambda: (q.clone(), k.clone(), q + dq, k + dk))
    else:
        (x,), (out,), (dy,) = xs, outs, upstream
        yield Contender(LIMIT, "forward", lambda: x.clone())
        yield Contender(LIMIT, "out", lambda: out.copy_(x))
        yield Contender(LIMIT, "train", lambda: (x.clone(), x + dy))
