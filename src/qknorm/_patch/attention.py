"""The subclass for an attention layer: the model's own forward, calling the fused steps."""

import inspect
from functools import wraps
from typing import Any

from torch import nn

from .._frontends.torch.private import child_of, has_hooks
from .classes import STATE, runs_class_forward
from .families import NORM_NAMES, QUERY_NORM_NAMES, ROPE_NAME, TABLES_ARGUMENT
from .fusion import FusedNorm, Plan, fused_rope, this_thread
from .rebind import rebound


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
    """`forward`, `_qknorm_forward` (which takes the plan to follow), and the norms' stand-ins."""
    with_fused_rope = rebound(own_forward, ROPE_NAME, fused_rope)
    arguments = list(inspect.signature(own_forward).parameters)[1:]
    place = arguments.index(TABLES_ARGUMENT) if TABLES_ARGUMENT in arguments else None

    def planned_forward(self: nn.Module, plan: Plan | None, args: Any, kwargs: Any) -> Any:
        if plan is None:
            order, run = None, own_forward
        elif plan.rotation is None or (
            place is not None  # some models turn RoPE off for a layer by giving it no tables
            and (args[place] if place < len(args) else kwargs.get(TABLES_ARGUMENT)) is None
        ):
            order, run = "norm alone", own_forward
        else:
            order, run = "rope first" if plan.norm.after_rope else "norm first", with_fused_rope
        outer, this_thread.order = this_thread.order, order
        try:
            return run(self, *args, **kwargs)
        finally:
            this_thread.order = outer

    @wraps(own_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plan = self.__dict__.get(STATE)
        applies = plan is not None and _plan_applies(plan, self)
        return planned_forward(self, plan if applies else None, args, kwargs)

    return {"forward": forward, "_qknorm_forward": planned_forward, "__getattr__": _getattr}


def _getattr(self: Any, name: str) -> Any:
    found = type(self)._qknorm_base.__getattr__(self, name)
    if name in NORM_NAMES and this_thread.order and found is not None and STATE in self.__dict__:
        return FusedNorm(self._qknorm, found)
    return found
