"""A copy of a function in which some global names mean something else.

Replacing the names in the function's own module would reach every model in the process, and break
their pickles: transformers' layers hold the RoPE function, which pickle looks up by name.
"""

from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any


def can_rebind(function: Any) -> bool:
    """Whether it is a Python function, and each decorator keeps what it wraps in its closure."""
    inner = getattr(function, "__wrapped__", None)
    return isinstance(function, FunctionType) and (
        inner is None
        or (any(_holds(cell, inner) for cell in function.__closure__ or ()) and can_rebind(inner))
    )


def with_globals(function: Any, namespace: dict[str, Any]) -> Any:
    """Decorators keep their own globals. They are copied too, each around the copy within."""
    code, closure = function.__code__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        code = code.replace()  # unchanged, but torch.compile caches by a code object's identity
    else:
        rebound = CellType(with_globals(inner, namespace))
        closure = tuple(rebound if _holds(cell, inner) else cell for cell in closure)
        namespace = function.__globals__
    copy = FunctionType(code, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
