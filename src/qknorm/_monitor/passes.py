"""Where a model's forward passes begin and end, in each thread."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn

from .._frontends.torch.private import current_graph_task_id
from .transformers_layers import is_model

Around = Generator[None, None, None]
"""The pass runs at its one `yield`. It is resumed if the pass returns, and closed if it fails."""


class _Hook:
    """Does nothing in a copy or a pickle of the model, in compiled code, or in a recomputation."""

    def __init__(self, action: Callable[[nn.Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or self._action is None:
            return
        if current_graph_task_id() == -1:  # no backward pass is under way
            self._action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@contextmanager
def following(model: nn.Module, around: Callable[[nn.Module, nn.Module], Around]) -> Iterator[None]:
    """Each outermost pass runs inside `around(root, called)`.

    The module that was called is `root`, or a replica of it that `nn.DataParallel` made.
    """
    under_way: dict[int, tuple[nn.Module, Around]] = {}

    def take(called: nn.Module) -> Around | None:
        found = under_way.get(get_ident())
        return under_way.pop(get_ident())[1] if found and found[0] is called else None

    def begin(root: nn.Module, called: nn.Module) -> None:
        abandon(called)  # Ctrl-C ends a pass without a hook
        if get_ident() not in under_way:
            next(started := around(root, called))
            under_way[get_ident()] = called, started

    def finish(called: nn.Module) -> None:
        if started := take(called):
            next(started, None)

    def abandon(called: nn.Module) -> None:
        if started := take(called):
            started.close()

    # A wrapper's `generate` calls the transformers model inside it, and not the wrapper.
    roots = {model, *filter(is_model, model.modules())}
    roots |= {m.module for m in model.modules() if isinstance(m, nn.DataParallel)}
    try:
        with ExitStack() as hooks:
            for root in roots:
                hooks.enter_context(root.register_forward_pre_hook(_Hook(partial(begin, root))))
                hooks.enter_context(root.register_forward_hook(_Hook(finish)))
                hooks.enter_context(root.register_forward_hook(_Hook(abandon), always_call=True))
            yield
    finally:
        while under_way:
            _, (_, started) = under_way.popitem()
            started.close()
