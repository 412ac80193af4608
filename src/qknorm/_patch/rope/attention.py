"""The subclass for an attention layer, which runs the rewritten copy of its own code."""

import dis
import inspect
import re
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from torch import nn

from ..._frontends.torch.private import members_of
from ..classes import STATE, own_class
from ..names import QUERY_NORM, is_norm_name
from ..report import warn_unfused
from ..tracing.cache import Site
from ..tracing.proxy import Unfusable
from . import source
from .rewrite import PLAN, rewritten
from .steps import Steps

_WRITES = re.compile(r"^STORE_S(UB|LI)|^BINARY_OP.*=|(ATTR|METHOD) \w*[^_]_ |'(inplace|out)'")
_CHANGED = "its code has been replaced: call qknorm.patch again"


def norms_of(layer: nn.Module) -> dict[str, nn.Module]:
    """The norms of a layer's queries and keys. Empty if it is no attention layer with QK-norm."""
    norms = {
        name: child
        for name, child in members_of(layer).children.items()
        if is_norm_name(name) and child is not None and not isinstance(child, nn.Identity)
    }
    if list(norms) == ["ln_q"]:
        return {}  # Qwen-VL's, which has no attention after it
    return norms if any(map(QUERY_NORM.fullmatch, norms)) else {}


def processor_of(layer: nn.Module) -> Any:
    """diffusers keeps a layer's code in this object, which users swap."""
    processor = getattr(layer, "processor", None)
    return processor if callable(processor) and not inspect.isroutine(processor) else None


def code_of(layer: nn.Module) -> Any:
    """That which does its attention, or None."""
    processor = processor_of(layer)
    function = own_class(layer).forward if processor is None else type(processor).__call__
    return getattr(inspect.unwrap(function), "__code__", None)


def writes_in_place(layer: nn.Module) -> bool:
    """Whether its code or its children show any sign of that."""
    steps = dis.get_instructions(code) if (code := code_of(layer)) else ()
    return any(getattr(child, "inplace", False) is True for child in layer.modules()) or any(
        _WRITES.search(f"{step.opname} {step.argval} {step.argrepr}") for step in steps
    )


class _Copy:
    """A rewritten function, which stands for its original for as long as that stays the same."""

    def __init__(self, original: Any, plan: "Plan") -> None:
        self.original, self.inner = original, inspect.unwrap(original)
        if not isinstance(self.inner, FunctionType):
            raise Unfusable(source.UNREADABLE)
        self.own_code, self.defaults = self.inner.__code__, self.inner.__defaults__
        self.code, self.has_rope_call = rewritten(self.inner, self.own_code, plan.rope_names)
        self.function = source.with_code(original, self.code, {PLAN: plan})
        if self.function is None:
            raise Unfusable("a decorator hides its code: call qknorm.patch before what wraps it")

    def instead_of(self, function: Any) -> Any:
        is_same = function is self.original and self.inner.__code__ is self.own_code
        if is_same and self.inner.__defaults__ == self.defaults:
            return self.function
        warn_unfused("a layer's RoPE", _CHANGED)
        return function


class Plan:
    """A layer's rewritten code, and what it has traced. A copy or a pickle of it is made anew."""

    def __init__(
        self, cls: Any, processor_class: Any, rope_names: frozenset[str], writes: bool, warns: bool
    ) -> None:
        self.cls, self.processor_class, self.rope_names = cls, processor_class, rope_names
        self.writes, self.warns = writes, warns  # it does not if the report has given the reason
        self.sites: dict[str, Site] = {}
        self.forward = self.attention = _Copy(cls.forward, self)
        if processor_class is not None:
            self.attention = _Copy(processor_class.__call__, self)

    def __reduce__(self) -> Any:
        arguments = self.cls, self.processor_class, self.rope_names, self.writes, self.warns
        return _plan_or_none, arguments

    def start(self) -> Steps:
        return Steps(self.sites, self.warns, self.writes)

    def processor(self, processor: Any) -> Any:
        if type(processor) is not self.processor_class:
            return processor
        return partial(self.attention.instead_of(type(processor).__call__), processor)


def _plan_or_none(*arguments: Any) -> Plan | None:
    try:
        return Plan(*arguments)
    except Unfusable as reason:
        warn_unfused("a layer's RoPE", str(reason))
        return None


def forward_method(base: Any) -> Callable[..., Any]:
    @wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plan = self.__dict__.get(STATE)
        function = base.forward if plan is None else plan.forward.instead_of(base.forward)
        return function(self, *args, **kwargs)

    return forward
