"""A model's modules: their names and wrappers, which is running, and where passes begin and end."""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._frontends.torch import private
from .._util.values import type_name
from .intercept import loaded

Around = Generator[None, None, None]
"""A pass runs at its one `yield`. It is resumed if the pass returns, and closed if it fails."""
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


def callers(cls: type) -> Iterator[Any]:
    """The objects of this class whose methods are running in this thread, innermost first.

    A hook on every module would tell as much, but fused layers step aside for hooks.
    """
    for frame in frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), cls):
            yield owner


def running_module() -> nn.Module | None:
    return next(callers(nn.Module), None)


class _Hook:
    """Does nothing in a copy or a pickle of the model, in compiled code, or in a recomputation."""

    def __init__(self, action: Callable[[nn.Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or self._action is None:
            return
        if private.current_graph_task_id() == -1:  # no backward pass is under way
            self._action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@contextmanager
def following(model: nn.Module, around: Callable[[nn.Module, nn.Module], Around]) -> Iterator[None]:
    """Each outermost pass runs inside `around(root, called)`.

    The module that was called is `root`, or a replica of it that `nn.DataParallel` made.
    """
    under_way: dict[int, tuple[nn.Module, Around]] = {}

    def end(called: nn.Module, returned: bool = False) -> None:
        if get_ident() in under_way and under_way[get_ident()][0] is called:
            _, started = under_way.pop(get_ident())
            next(started, None) if returned else started.close()

    def begin(root: nn.Module, called: nn.Module) -> None:
        end(called)  # Ctrl-C ends a pass without a hook
        if get_ident() not in under_way:
            next(started := around(root, called))
            under_way[get_ident()] = called, started

    # A wrapper's `generate` calls the transformers model inside it, and not the wrapper.
    pretrained = loaded("transformers.modeling_utils", "PreTrainedModel")
    roots = {model, *(m for m in model.modules() if isinstance(m, pretrained))}
    roots |= {m.module for m in model.modules() if isinstance(m, nn.DataParallel)}
    try:
        with ExitStack() as hooks:
            for root in roots:
                hooks.enter_context(root.register_forward_pre_hook(_Hook(partial(begin, root))))
                hooks.enter_context(root.register_forward_hook(_Hook(partial(end, returned=True))))
                hooks.enter_context(root.register_forward_hook(_Hook(end), always_call=True))
            yield
    finally:
        while under_way:
            _, (_, started) = under_way.popitem()
            started.close()
