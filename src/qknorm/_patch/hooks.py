"""What stands between the call of a module and the forward of its class."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._frontends.torch.private import has_other_hooks, pre_hooks_of

NOT_COPIED = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl")


def forward_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The places in which accelerate and diffusers keep the forward that they have wrapped."""
    yield module.__dict__, "forward"
    if isinstance(module.__dict__.get("forward"), partial):
        yield module.__dict__, "_old_forward"
        for link in getattr(module.__dict__.get("_diffusers_hook"), "_fn_refs", ()):
            yield from ((vars(link), name) for name in ("forward", "original_forward"))


def is_class_forward(value: object, module: nn.Module) -> bool:
    return getattr(value, "__func__", None) is type(module).forward


def runs_class_forward(module: nn.Module) -> bool:
    return "forward" not in module.__dict__ or any(
        is_class_forward(place.get(name), module) for place, name in forward_slots(module)
    )


def why_must_be_called(norm: nn.Module) -> str | None:
    """The fused step reads a norm's weights and never calls it. What would notice that?"""
    if has_other_hooks(norm):
        return "has a hook, which must see the heads before RoPE: remove it to fuse the two"
    forward = norm.__dict__.get("forward")
    if forward is None or is_class_forward(forward, norm):
        return None
    hook: Any = norm.__dict__.get("_hf_hook")
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
    if only_moves and isinstance(forward, partial) and "_diffusers_hook" not in norm.__dict__:
        return None
    return "is offloaded or wrapped by itself: offload whole blocks to fuse its RoPE"


def run_pre_hooks(norm: nn.Module, x: Tensor) -> Tensor:
    """transformers' tensor parallelism puts one on each norm."""
    for hook in list(pre_hooks_of(norm).values()):
        if (result := hook(norm, (x,))) is not None:
            (x,) = result if isinstance(result, tuple) else (result,)
    return x
