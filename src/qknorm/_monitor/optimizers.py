"""Steps that end with those of the optimizers, also where a `GradScaler` skips them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._util.values import type_name
from .intercept import Shared, wrapped
from .steps import Monitor


class OptimizerMonitor(Monitor):
    """A step ends once each optimizer has stepped."""

    def __init__(self, optimizer: object, *settings: Any) -> None:
        super().__init__(*settings)
        listed = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
        if not (given := [*map(_innermost, listed)]):
            raise ValueError("optimizer is empty, but must hold at least one optimizer")
        for each in given:
            if not isinstance(each, Optimizer):
                raise TypeError(
                    "optimizer must be a torch.optim.Optimizer, a list of them, or None, "
                    f"but got {type_name(each)}"
                )
        self._optimizers = set(given)
        self._stepping: set[Optimizer] = set()
        self._done: set[Optimizer] = set()

    def __enter__(self) -> Self:
        super().__enter__()
        hooks = before, after = tuple(map(torch.compiler.disable, (self._before, self._after)))
        for optimizer in self._optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(before))
            self._hooks.enter_context(optimizer.register_step_post_hook(after))
        self._hooks.enter_context(_SCALERS.used_by(hooks))
        return self

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping |= {optimizer} & self._optimizers

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        """The hooks run twice around a scaler's step, and where a `step` calls its base class's."""
        if optimizer in self._stepping:
            self._stepping.remove(optimizer)
            self._done.add(optimizer)
            if self._done == self._optimizers:
                self.end_step()

    def _next_step(self) -> None:
        self._done.clear()
        super()._next_step()


def _innermost(optimizer: Any) -> Any:
    """The wrappers of accelerate and Lightning run no hooks themselves."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def hooked(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        for before, _ in (hooks := _SCALERS.users.copy()):
            before(_innermost(optimizer))
        result = step(scaler, optimizer, *args, **kwargs)
        for _, after in hooks:
            after(_innermost(optimizer))
        return result

    return hooked


_SCALERS = Shared(lambda: wrapped("step", _with_hooks, GradScaler))
