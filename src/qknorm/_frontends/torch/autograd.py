"""Eager autograd. Only the inputs are saved."""

from collections.abc import Callable
from typing import Any

import torch

from ..._spec.call import Operands, Results, Settings
from ..._spec.settings import Array
from . import ops
from .gradients import gradients


class QKNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, results: Results, *operands: Array) -> Results:
        ctx.settings = settings
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        q, k, q_weight, k_weight, q_bias, k_bias = ctx.needs_input_grad[2:8]
        if not (q or q_weight or q_bias):
            ctx.mark_non_differentiable(results[0])
        elif not (k or k_weight or k_bias or results[1] is None):
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, dq: Array, dk: Array) -> Operands:
        needs = ctx.needs_input_grad[2:8]
        found = gradients(ctx.settings, ctx.saved_tensors, (dq, dk), needs, ops.backward)
        return None, None, *found, None, None, None


attach: Callable[..., Results] = super(torch.autograd.Function, QKNorm).apply
"""`attach(settings, results, *operands)` joins results that a kernel has made to the graph.

`QKNorm.apply` would first spend microseconds on functorch, whose calls never come this way.
"""
