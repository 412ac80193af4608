"""Giving one module a subclass of its own class, and taking it away again.

A subclass, unlike a `forward` set on the instance, follows the module through every kind of copy.
It keeps the class's name, which transformers, accelerate and PEFT go by. What it needs to know of
the instance is in the attribute `_qknorm`; without that it runs the model's own forward. A call
reads that attribute once, so another thread may change it at any time.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from .hooks import forward_slots, is_class_forward

Methods = Callable[[Any], dict[str, Any]]
"""Makes a subclass's attributes from the class that it overrides."""

STATE, BASE, _FORWARD = "_qknorm", "_qknorm_base", "_qknorm_forward"


def own_class(module: object) -> Any:
    """The class whose forward the module runs when it is not patched."""
    return getattr(type(module), BASE, type(module))


def runs_our_forward(module: nn.Module) -> bool:
    """Whether its class has ours, and nobody has overridden or replaced that since."""
    return type(module).forward is getattr(type(module), _FORWARD, None)


def install(module: nn.Module, methods: Methods, state: object) -> None:
    base: Any = type(module)
    if not hasattr(base, BASE):
        _set_class(module, _subclass(base, methods))
    module.__dict__[STATE] = state


def remove(module: nn.Module) -> None:
    """A class that was put on top of ours, as `fully_shard` does, has to stay."""
    module.__dict__.pop(STATE, None)
    if base := vars(type(module)).get(BASE):
        _set_class(module, base)


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    for place, name in forward_slots(module):
        if is_class_forward(place.get(name), module):
            place[name] = MethodType(cls.forward, module)
    module.__class__ = cls


@cache
def _subclass(base: Any, methods: Methods) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not subclass:
            return base.__reduce_ex__(self, protocol)
        return _unpickle, (base, methods), self.__getstate__()

    attributes = {"__doc__": base.__doc__, "__reduce_ex__": reduce, BASE: base} | methods(base)
    subclass = type(base.__name__, (base,), attributes | {_FORWARD: attributes["forward"]})
    return subclass


def _unpickle(base: Any, methods: Methods) -> nn.Module:
    return object.__new__(_subclass(base, methods))
