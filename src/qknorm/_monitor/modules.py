"""A model's modules: their names, their wrappers, and which of them is running."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._frontends.torch import private
from .._util.values import type_name

Caller = TypeVar("Caller")
_COMPILED = "_orig_mod"  # the name under which torch.compile's wrapper holds the module


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type_name(model)}")
    if isinstance(model, (nn.ModuleList, nn.ModuleDict)) and "forward" not in vars(type(model)):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be the module that each step calls"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, but must be the module that it was made from")
    private.check_module_fields()
    if private.is_compiled_in_place(model):
        raise ValueError(
            "model was compiled in place, where its passes cannot be counted: "
            "monitor the result of torch.compile(model) instead"
        )


def names_in(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: ".".join(p for p in name.split(".") if p != _COMPILED) or type(module).__name__
        for name, module in model.named_modules()
    }


def is_compiled(module: nn.Module) -> bool:
    return private.is_compiled_in_place(module) or private.has_compiled_forward(module)


def is_training(model: nn.Module) -> bool:
    """`eval()` on the model inside DDP does not reach the wrapper."""
    if isinstance(model, (nn.DataParallel, DistributedDataParallel)):
        return is_training(model.module)
    inner = private.child_of(model, _COMPILED)
    return model.training if inner is None else is_training(inner)


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def callers(cls: type[Caller]) -> Iterator[Caller]:
    """The objects of this class whose methods are running in this thread, innermost first.

    A hook on every module would tell as much, but fused layers step aside for hooks.
    """
    for frame in frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), cls):
            yield owner


def running_module() -> nn.Module | None:
    return next(callers(nn.Module), None)
