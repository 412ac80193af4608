"""The subclass for an RMSNorm outside the query/key stage."""

import inspect
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .classes import STATE, runs_class_forward
from .formula import Formula, identify
from .replica import Unfusable, replica, unfusable_on_error


class NormPlan(NamedTuple):
    formula: Formula
    promotes: bool  # whether a wider weight widens the result, as in Llama's `weight * x`


def methods(own_forward: Any) -> dict[str, Any]:
    @wraps(own_forward)
    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        plan = self.__dict__.get(STATE)
        # A permuted input gives a permuted result in PyTorch, which a later `view` may count on.
        plain = not kwargs and args[0].is_contiguous()
        if plan is None or not plain or not plan.formula.has_eps_of(self):
            return own_forward(self, *args, **kwargs)
        (x,) = args
        if plan.promotes and x.dtype != self.weight.dtype:
            x = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        return plan.formula.run(self, x)

    return {"forward": forward}


def find_plan(module: Any) -> NormPlan:
    if not runs_class_forward(module) or len(inspect.signature(module.forward).parameters) != 1:
        raise Unfusable("its forward was replaced, or takes more than one tensor")
    formula = identify(module)
    shape = module.weight.shape if formula.has_weight else getattr(module, "normalized_shape", [16])
    x = torch.ones(1, 1, *shape, dtype=torch.bfloat16)
    with unfusable_on_error("it does not run in bfloat16"):
        twin = replica(module)
        promotes = twin.forward(x).dtype != x.dtype
        if twin.to(x.dtype).forward(x).dtype != x.dtype:
            raise Unfusable("its result has a dtype of its own")
    return NormPlan(formula, promotes)
