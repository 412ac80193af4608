"""Code that runs although the source does not name it: hooks, wrappers and properties."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .._frontends.torch.private import (
    has_hooks,
    has_other_hooks,
    pre_hooks_of,
    run_while_compiling,
)

# Their layers compute a result from their input, and their hooks move, cast and shard tensors.
_QUANTIZERS = ("bitsandbytes.", "torchao.", "transformers.integrations.", "diffusers.quantizers.")
_KNOWN_LAYERS = ("torch.nn.modules.", "peft.tuners.", *_QUANTIZERS)
_KNOWN_HOOKS = ("torch.", "accelerate.", "transformers.", "diffusers.", "peft.", "qknorm.")
_LINEAR_FORWARD, _MODULE_GETATTR = nn.Linear.forward, nn.Module.__getattr__
_BARE = nn.Module()  # which has only the hooks that are on all modules


def origin(function: Any) -> str:
    """The module that holds its code, whatever `functools.wraps` has made it say."""
    if isinstance(function, partial):
        function = function.func
    if isinstance(function, MethodType):
        function = function.__func__
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return getattr(function, "__module__", None) or ""


def forward_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The places in which accelerate and diffusers keep the forward that they have wrapped."""
    yield module.__dict__, "forward"
    if isinstance(module.__dict__.get("forward"), partial):
        yield module.__dict__, "_old_forward"
        for link in getattr(module.__dict__.get("_diffusers_hook"), "_fn_refs", ()):
            yield from ((vars(link), name) for name in ("forward", "original_forward"))


def is_class_forward(value: Any, module: nn.Module) -> bool:
    return getattr(value, "__func__", None) is type(module).forward and value.__self__ is module


def runs_class_forward(module: nn.Module) -> bool:
    return "forward" not in module.__dict__ or any(
        is_class_forward(place.get(name), module) for place, name in forward_slots(module)
    )


def why_must_be_called(norm: nn.Module) -> str | None:
    """The fused step reads a norm's weights and never calls it. What would notice that?"""
    if has_hooks(norm) and (has_other_hooks(norm) or not _are_known(pre_hooks_of(norm))):
        return "has a hook, which must see the heads before RoPE: remove it to fuse the two"
    if type(norm).__call__ is not nn.Module.__call__:
        return "has a __call__ of its own: move that code into its forward"
    forward = norm.forward  # `torch.compile` guards this read, and not the test below
    if "forward" not in norm.__dict__ or is_class_forward(forward, norm):
        return None
    hook: Any = norm.__dict__.get("_hf_hook")
    if origin(forward) == origin(type(hook)) == "accelerate.hooks":
        only_moves = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
        if only_moves and is_class_forward(norm.__dict__["_old_forward"], norm):
            return None
    if hook is None and "_diffusers_hook" not in norm.__dict__:
        return "has had its forward replaced: restore it to fuse its RoPE"
    return "is offloaded by itself: offload whole blocks or models to fuse its RoPE"


def run_pre_hooks(norm: nn.Module, x: Tensor) -> Tensor:
    """transformers' tensor parallelism puts one on each norm."""
    for hook in list(pre_hooks_of(norm).values()):
        if (result := hook(norm, (x,))) is not None:
            (x,) = result if isinstance(result, tuple) else (result,)
    return x


def is_known_layer(module: Any) -> bool:
    """Whether it is a library's, such as a projection, and writes to no tensor but its own."""
    state, forward = module.__dict__, type(module).forward
    if forward is _LINEAR_FORWARD and "forward" not in state and not has_hooks(module):
        return not state["_modules"]
    wrappers = [state[name] for name in ("forward", "_hf_hook") if name in state]
    return (
        origin(forward).startswith(_KNOWN_LAYERS)
        and not (state.get("inplace") or has_hooks(_BARE))
        and _are_known(dict(enumerate(wrappers)), pre_hooks_of(module), module._forward_hooks)
        and all(is_known_layer(child) for child in module.children())
    )


@run_while_compiling
def computes_attribute(cls: Any, name: str) -> bool:
    """Whether reading it from an instance may run code, as a property does."""
    kind: Any = FunctionType
    for base in cls.__mro__:  # a failed `getattr` is slow
        if name in base.__dict__:
            kind = type(base.__dict__[name])
            break
    return (
        (kind is not FunctionType and hasattr(kind, "__get__"))
        or getattr(cls, "__getattr__", _MODULE_GETATTR) is not _MODULE_GETATTR
        or type(cls.__getattribute__) is FunctionType
    )


def _are_known(*hooks: dict[int, Any]) -> bool:
    return all(origin(hook).startswith(_KNOWN_HOOKS) for each in hooks for hook in each.values())
