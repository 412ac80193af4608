"""A copy of a function that looks some things up under other names. Its instructions stay."""

from collections.abc import Mapping
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any


def renamed(function: Any, names: Mapping[str, str]) -> Any:
    """Decorators are copied too, each around the copy within."""
    if not isinstance(function, FunctionType):
        return function
    code, closure = function.__code__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        code = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
    elif closure:
        replacement = CellType(renamed(inner, names))
        closure = tuple(replacement if _holds(cell, inner) else cell for cell in closure)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
