"""A tensor whose norm, or whose rotation, has been put off until the other is asked for."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only


class UnfusedWarning(RuntimeWarning):
    """A call took a path that the probe did not see. Its result is the model's own."""


class Debt:
    """What was put off. Every view of a waiting tensor shares it."""

    def __init__(self, *details: Any) -> None:
        self.details = details
        self.is_open = True


class Waiting:
    """Follows changes of shape. Used in any other way, it runs the model's own code after all."""

    def __init__(self, x: Tensor, debt: Debt, compute: Callable[[], Tensor]) -> None:
        self.x = x
        self.debt = debt
        self.compute = compute
        self.value: Tensor | None = None

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def shape(self) -> Size:
        return self.x.shape

    def reshape(self, *shape: Any) -> "Waiting":
        return Waiting(self.x.reshape(*shape), self.debt, lambda: self._own().reshape(*shape))

    view = reshape

    def transpose(self, a: int, b: int) -> "Waiting":
        return Waiting(self.x.transpose(a, b), self.debt, lambda: self._own().transpose(a, b))

    def to(self, target: Any) -> "Waiting":
        return Waiting(self.x.to(target), self.debt, lambda: self._own().to(target))

    def _own(self) -> Tensor:
        if self.value is None:
            self.debt.is_open = False
            self.value = self.compute()
        return self.value

    def settle(self, reason: str) -> Tensor:
        if self.debt.is_open and not is_compiling():
            warnings.warn(f"qknorm ran a layer unfused: {reason}", UnfusedWarning, stacklevel=1)
        return self._own()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.settle(_between(name)), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = settled((args, kwargs or {}), _between(function.__name__))
        return function(*args, **kwargs)


def settled(values: Any, reason: str) -> Any:
    return tree_map_only(Waiting, lambda waiting: waiting.settle(reason), values)


def _between(operation: str) -> str:
    return f"its forward has `{operation}` between the norm and RoPE"


def _add_operator(name: str) -> None:
    function = getattr(operator, name)
    setattr(Waiting, f"__{name}__", lambda *args: function(*settled(args, _between(name))))
    if name not in ("neg", "getitem", "setitem"):
        setattr(Waiting, f"__r{name}__", lambda a, b: function(*settled((b, a), _between(name))))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "neg", "getitem", "setitem"):
    _add_operator(_name)
