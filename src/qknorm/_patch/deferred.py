"""A tensor whose norm, or whose rotation, is deferred until the other is asked for."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from .._frontends.torch.private import tree_map_only

_BETWEEN = "its forward has `{}` between the norm and RoPE"


class UnfusedWarning(RuntimeWarning):
    """A call took a path that the probe did not see. Its result is the model's own."""


class DeferredOp:
    """The norm or rotation still to be applied. Every view of a deferred tensor shares it."""

    def __init__(self, *inputs: Any, may_run_alone: bool = False) -> None:
        self.inputs, self.pending, self.may_run_alone = inputs, True, may_run_alone


class DeferredTensor:
    """Follows changes of shape. Used in any other way, it runs the model's own code after all."""

    def __init__(self, x: Tensor, op: DeferredOp, compute: Callable[[], Tensor]) -> None:
        self.x, self.op, self.compute = x, op, compute
        self.ndim, self.shape = x.ndim, x.shape
        self.value: Tensor | None = None

    def _map(self, change: Callable[[Tensor], Tensor]) -> "DeferredTensor":
        return DeferredTensor(change(self.x), self.op, lambda: change(self.evaluate()))

    def reshape(self, *shape: Any) -> "DeferredTensor":
        return self._map(lambda x: x.reshape(*shape))

    view = reshape

    def transpose(self, a: int, b: int) -> "DeferredTensor":
        return self._map(lambda x: x.transpose(a, b))

    def to(self, target: Any) -> "DeferredTensor":
        return self._map(lambda x: x.to(target))

    def evaluate(self) -> Tensor:
        if self.value is None:
            self.op.pending = False
            self.value = self.compute()
        return self.value

    def materialize(self, reason: str) -> Tensor:
        if self.op.pending and not (self.op.may_run_alone or is_compiling()):
            warnings.warn(f"qknorm ran a layer unfused: {reason}", UnfusedWarning, stacklevel=1)
        return self.evaluate()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.materialize(_BETWEEN.format(name)), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = materialize_all((args, kwargs or {}), _BETWEEN.format(function.__name__))
        return function(*args, **kwargs)


def materialize_all(values: Any, reason: str) -> Any:
    return tree_map_only(DeferredTensor, lambda x: x.materialize(reason), values)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function, reason = getattr(operator, name), _BETWEEN.format(name)
    return lambda *args: function(*materialize_all(args[::-1] if reflected else args, reason))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(DeferredTensor, f"__{_name}__", _operator(_name))
    setattr(DeferredTensor, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("neg", "getitem", "setitem"):
    setattr(DeferredTensor, f"__{_name}__", _operator(_name))
