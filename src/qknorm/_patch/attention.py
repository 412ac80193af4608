"""The subclass for an attention layer, which runs the rewritten copy of its own code."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch import nn

from .._frontends.torch.private import members_of
from .classes import STATE
from .names import QUERY_NORM, is_norm_name
from .rewrite import rewritten
from .steps import Steps, Verified


def norms_of(layer: nn.Module) -> dict[str, nn.Module]:
    """The norms of a layer's queries and keys. Empty if it is no attention layer with QK-norm."""
    norms = {
        name: child
        for name, child in members_of(layer).children.items()
        if is_norm_name(name) and child is not None and not isinstance(child, nn.Identity)
    }
    if list(norms) == ["ln_q"]:
        return {}  # Qwen-VL's, which has no attention after it
    return norms if any(map(QUERY_NORM.fullmatch, norms)) else {}


def processor_of(layer: nn.Module) -> Any:
    """diffusers keeps a layer's code in this object, which users swap."""
    processor = getattr(layer, "processor", None)
    return processor if callable(processor) and not inspect.isroutine(processor) else None


class Plan:
    """How one attention layer's RoPE is fused. A copy or a pickle of it is made anew."""

    def __init__(self, cls: Any, processor_class: Any, verified: Sequence[Verified]) -> None:
        self.cls, self.processor_class, self.steps = cls, processor_class, Steps(verified)
        self.forward = _using(cls.forward, self.steps)
        if processor_class is not None:
            self.steps.processor_class = processor_class
            self.steps.processor_call = _using(processor_class.__call__, self.steps)

    def __reduce__(self) -> Any:
        return Plan, (self.cls, self.processor_class, self.steps.verified)

    def __deepcopy__(self, memo: object) -> "Plan":
        return Plan(self.cls, self.processor_class, self.steps.verified)


def _using(function: Any, steps: Steps) -> Callable[..., Any]:
    code = rewritten(function)
    return function if code is None else code.using(steps)


def forward_method(own_forward: Any) -> Callable[..., Any]:
    @wraps(own_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plan = self.__dict__.get(STATE)
        return (own_forward if plan is None else plan.forward)(self, *args, **kwargs)

    return forward
