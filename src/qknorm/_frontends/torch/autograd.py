"""Eager autograd. Only the inputs are saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._spec.call import Arrays, Operands, Settings, Wanted
from ..._spec.settings import Array
from .gradients import gradients

_NO_GRADIENTS = (None,) * (len(Operands._fields) - len(Wanted._fields))


class QKNorm(torch.autograd.Function):
    """Joins results that a kernel has made to the graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Settings, Wanted], results: Arrays, *operands: Array) -> Any:
        ctx.settings, ctx.needed = _, needed = call
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        q, k = results
        if not (needed.q or needed.q_weight or needed.q_bias):
            ctx.mark_non_differentiable(q)
        elif not (needed.k or needed.k_weight or needed.k_bias or k is None):
            ctx.mark_non_differentiable(k)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Array) -> Arrays:
        found = gradients(ctx.settings, ctx.saved_tensors, upstream, ctx.needed)
        return None, None, *found, *_NO_GRADIENTS


def attacher(settings: Settings, operands: Operands) -> Callable[..., Arrays]:
    """A function of `(results, *operands)`, for operands that require gradients as these do."""
    needed = [x is not None and x.requires_grad for x in operands[: len(Wanted._fields)]]
    return partial(_apply, (settings, Wanted(*needed)))


# `QKNorm.apply` would first spend microseconds on functorch, whose calls never come this way.
_apply = super(torch.autograd.Function, QKNorm).apply
