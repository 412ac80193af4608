"""The subclass for a norm, which runs it on the kernel whoever calls it."""

import inspect
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .classes import STATE, own_class
from .formula import Formula, identify
from .heads import Heads
from .hooks import runs_class_forward
from .replica import Unfusable

_ADVICE = ": to fuse it, express it as an nn.RMSNorm or nn.LayerNorm"


class NormPlan(NamedTuple):
    formula: Formula
    of_heads: bool  # whether it is a QK-norm


def find_plan(module: Any, of_heads: bool) -> NormPlan:
    if not runs_class_forward(module):
        raise Unfusable("has had its forward replaced: call qknorm.patch before what replaces it")
    if type(module).__module__.startswith("qknorm.") and own_class(module) is type(module):
        raise Unfusable("already runs on qknorm")
    if len(inspect.signature(own_class(module).forward).parameters) != 2:
        raise Unfusable(f"is a {type(module).__name__}, which takes more than one tensor{_ADVICE}")
    try:
        return NormPlan(identify(module), of_heads)
    except Unfusable as reason:
        raise Unfusable(f"cannot be replaced, since {reason}{_ADVICE}") from reason


def heads_of(plan: NormPlan, module: Any, x: object) -> Heads | None:
    """What the patched norm computes, in its result's dtype. None if its own code must run."""
    if not isinstance(x, Tensor):
        return None
    formula = plan.formula
    dtype = formula.result_dtype(module, x)
    if dtype != x.dtype and not (plan.of_heads and torch.is_autocast_enabled(x.device.type)):
        if dtype != torch.promote_types(dtype, x.dtype):
            return None
        x = x.to(dtype)
    return formula.heads(module, x)


def methods(base: Any) -> dict[str, Any]:
    own_forward = base.forward

    @wraps(own_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        plan = self.__dict__.get(STATE)
        is_plain_call = plan is not None and len(args) == 1 and not kwargs
        if is_plain_call and (heads := heads_of(plan, self, args[0])) is not None:
            if heads.x.is_contiguous() or not plan.formula.keeps_layout:
                return heads.run()
            if plan.of_heads:
                return _in_the_inputs_layout(heads)
        return own_forward(self, *args, **kwargs)

    return {"forward": forward}


def _in_the_inputs_layout(heads: Heads) -> Tensor:
    x = heads.x
    if x.stride(-1) != 1:  # such as keys that come out of a convolution
        return torch.empty_like(x).copy_(heads.run())
    if x.ndim > 2 and x.stride(-3) < x.stride(-2):
        swapped = heads.permuted([*range(x.ndim - 3), -2, -3, -1])
        assert swapped is not None
        return swapped.run().transpose(-3, -2)
    return heads.run()
