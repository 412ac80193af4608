"""A copy of a forward that calls other functions in place of some global ones.

Replacing them in its own module would reach every model in the process, and break their pickles:
transformers' layers hold the RoPE function, which pickle looks up by name.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch.compiler import assume_constant_result


def can_rebind(function: Any) -> bool:
    """Whether it is a Python function, and each decorator keeps what it wraps in its closure."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return isinstance(function, FunctionType)
    cells = getattr(function, "__closure__", None) or ()
    return any(_holds(cell, inner) for cell in cells) and can_rebind(inner)


def rebound(function: Any, names: re.Pattern[str], wrapper: Callable[..., Any]) -> Any:
    """Where `function` calls a global `f(...)` whose name matches, it gets `wrapper(f, ...)`."""
    if not can_rebind(function):
        return function
    inner = inspect.unwrap(function)
    own, used = inner.__globals__, inspect.getclosurevars(inner).globals
    wrapped = {n: partial(wrapper, own[n]) for n in used if names.search(n) and callable(own[n])}
    namespace = own | wrapped
    namespace.pop("__name__", None)  # torch.compile would read the module of that name instead
    copy = _with_globals(function, namespace)

    @assume_constant_result  # so that torch.compile runs it while tracing
    def follow_monkey_patches() -> None:
        namespace.update({name: own[name] for name in used} | wrapped)

    def call(*args: Any, **kwargs: Any) -> Any:
        follow_monkey_patches()
        return copy(*args, **kwargs)

    return call


def _with_globals(function: Any, namespace: dict[str, Any]) -> Any:
    """Decorators keep their own globals. They are copied too, each around the copy within."""
    code, closure = function.__code__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        code = code.replace()  # unchanged, but torch.compile caches by a code object's identity
    else:
        replacement = CellType(_with_globals(inner, namespace))
        closure = tuple(replacement if _holds(cell, inner) else cell for cell in closure)
        namespace = function.__globals__
    copy = FunctionType(code, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
