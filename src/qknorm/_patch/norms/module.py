"""The subclass for a norm, which runs it on the kernel whoever calls it."""

import inspect
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..classes import STATE, own_class
from ..heads import run
from ..hooks import runs_class_forward
from ..report import warn_unfused
from ..tracing.cache import FAILS, Site, in_isolation
from ..tracing.private import fake_mode
from .formula import recognise_norm

_ANY_WIDTH = (16,)


class NormSite(Site):
    """`copies_input` is for an input that may be written to before the backward pass."""

    def __init__(self, copies_input: bool) -> None:
        super().__init__()
        self.copies_input = copies_input

    def __reduce__(self) -> Any:
        return NormSite, (self.copies_input,)


def norm_call(site: Site, module: Any, x: Tensor) -> Any:
    """The `Heads` and the `Result` of a call, or a string that says why its own code must run."""
    return site.look_up(recognise_norm, own_class(module).forward, (module, x), (), (1,))


def why_not_fusable(module: nn.Module) -> str | None:
    """As far as can be told before its first call. That is looked at again."""
    name = type(module).__name__
    if not runs_class_forward(module):
        return "has had its forward replaced: call qknorm.patch before what replaces it"
    if own_class(module).__module__.startswith("qknorm."):
        return "already runs on qknorm"
    advice = "to fuse it, make it an nn.RMSNorm or nn.LayerNorm"
    if len(inspect.signature(own_class(module).forward).parameters) != 2:
        return f"is a {name}, which takes more than one tensor: {advice}"
    found = in_isolation(lambda: _on_made_up_input(module))
    return f"cannot be replaced, since {name} {found}: {advice}" if isinstance(found, str) else None


def _on_made_up_input(module: Any) -> Any:
    parts = [m for m in module.modules() if next(m.parameters(recurse=False), None) is not None]
    weight = next(module.parameters(), torch.empty(()))
    shape = weight.shape or getattr(module, "normalized_shape", None) or getattr(module, "dim", 0)
    shape = (
        tuple(shape) if isinstance(shape, list | tuple) else _ANY_WIDTH if shape < 2 else (shape,)
    )
    shapes = [(2, 3, *shape[-2:]), (2, len(parts) if len(parts) > 1 else shape[0], 3, shape[-1])]
    with fake_mode():
        inputs = [torch.empty(x, dtype=weight.dtype, device=weight.device) for x in shapes]
        reasons = []
        for x in inputs:
            if not isinstance(found := norm_call(Site(), module, x), str):
                return found
            reasons.append(found)
    return min(reasons, key=FAILS.__eq__)


def methods(base: Any) -> dict[str, Any]:
    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        site = self.__dict__.get(STATE)
        given, keywords = ((*args, *kwargs.values()), (*kwargs,)) if kwargs else (args, ())
        if site is not None and len(given) == 1 and isinstance(given[0], Tensor):
            found = site.look_up(recognise_norm, base.forward, (self, *given), keywords, (1,))
            if type(found) is not str:
                heads, result = found
                if site.copies_input and not result.keeps_input and torch.is_grad_enabled():
                    heads = heads.on_copy(result)
                return result.conformed(run([heads], result)[0])
            if found:
                warn_unfused(f"a {base.__name__}", f"it {found}")
        return base.forward(self, *args, **kwargs)

    return {"forward": forward}
