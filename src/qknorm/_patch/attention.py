"""The subclass for an attention layer: the model's own forward, calling the fused steps."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn

from .._frontends.torch.private import child_of, has_hooks
from . import fusion
from .classes import STATE, runs_class_forward
from .families import NORM_NAMES, QUERY_NORM_NAMES, ROPE_NAME, TABLES_ARGUMENT
from .fusion import Plan
from .renaming import renamed


def norms_of(layer: nn.Module) -> dict[str, nn.Module]:
    """The norms of a layer's queries and keys. Empty if it is no attention layer with QK-norm."""
    found = {name: child_of(layer, name) for name in NORM_NAMES}
    norms = {k: v for k, v in found.items() if v is not None and not isinstance(v, nn.Identity)}
    return norms if norms.keys() & QUERY_NORM_NAMES else {}


def why_must_be_called(norm: nn.Module) -> str | None:
    """The fused step reads a norm's weights and never calls it. What would notice that?"""
    if has_hooks(norm):
        return "has a hook, which expects it to be called"
    if "forward" not in norm.__dict__:
        return None
    if not runs_class_forward(norm):
        return "has had its forward replaced"
    hook = norm.__dict__.get("_hf_hook")
    if hook is not None and (type(hook).__name__ != "AlignDevicesHook" or hook.offload):
        return "is offloaded, or has another accelerate hook that expects it to be called"
    return None


def _plan_applies(plan: Plan, layer: nn.Module) -> bool:
    for name, cls in plan.norm_classes:
        norm = child_of(layer, name)
        if type(norm) is not cls or why_must_be_called(norm) or not plan.formula.has_eps_of(norm):
            return False
    return True


def methods(own_forward: Any) -> dict[str, Any]:
    """`forward`, `_qknorm_forward` (which takes the plan to follow), and the norms' stand-ins.

    Each order of norm and RoPE has a copy of the forward, so that a call changes no state. Inside
    a checkpointed block, torch.compile allows no such change.
    """
    inner = inspect.unwrap(own_forward)
    used = inner.__code__.co_names if inspect.isfunction(inner) else ()
    attributes: dict[str, Any] = {}

    def calling(norm_step: Callable[..., Any], rope_step: Callable[..., Any] | None) -> Any:
        names = {n: f"_qknorm_{norm_step.__name__}_{n}" for n in used if n in NORM_NAMES}
        attributes.update({new: _norm_method(norm_step, name) for name, new in names.items()})
        for name in used:
            if rope_step and ROPE_NAME.search(name) and callable(inner.__globals__.get(name)):
                # A new private name in the model's file, which only this copy looks up. A copy of
                # the file's globals would go stale.
                names[name] = f"_qknorm_{rope_step.__name__}_{name}"
                inner.__globals__[names[name]] = partial(rope_step, inner.__globals__[name])
        return renamed(own_forward, names)

    norm_then_rope = calling(fusion.norm_first, fusion.rope_last)
    rope_then_norm = calling(fusion.norm_last, fusion.rope_first)
    norm_alone = calling(fusion.norm_last, None)
    arguments = list(inspect.signature(own_forward).parameters)[1:]
    place = arguments.index(TABLES_ARGUMENT) if TABLES_ARGUMENT in arguments else None

    def fused_forward(self: nn.Module, plan: Plan, args: Any, kwargs: Any) -> Any:
        if plan.rotation is None or (
            place is not None  # some models turn RoPE off for a layer by giving it no tables
            and (args[place] if place < len(args) else kwargs.get(TABLES_ARGUMENT)) is None
        ):
            return norm_alone(self, *args, **kwargs)
        return (rope_then_norm if plan.norm.after_rope else norm_then_rope)(self, *args, **kwargs)

    @wraps(own_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plan = self.__dict__.get(STATE)
        if plan is None or not _plan_applies(plan, self):
            return own_forward(self, *args, **kwargs)
        return fused_forward(self, plan, args, kwargs)

    return attributes | {"forward": forward, "_qknorm_forward": fused_forward}


def _norm_method(step: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda self, x: step(self._qknorm, child_of(self, name), x)
