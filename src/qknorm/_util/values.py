"""Checks of single values. Each returns the value as the plain Python type."""

import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

_INFINITY = float("inf")


def type_name(value: object) -> str:
    if value is None:
        return "None"
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    return name if package == "builtins" else f"{package}.{name}"


def number(name: str, value: Any, sign: Literal["any", "positive", "non-negative"]) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, but got {type_name(value)}")
    try:
        value = float(value)
    except OverflowError:
        value = _INFINITY
    if not -_INFINITY < value < _INFINITY:
        raise ValueError(f"{name} must be finite, but got {value}")
    if (sign == "positive" and value <= 0) or (sign == "non-negative" and value < 0):
        raise ValueError(f"{name} must be {sign}, but got {value}")
    return value


def each(name: str, value: Any, check: Callable[..., Any], *limits: object) -> tuple[Any, ...]:
    """Checks the items of a sequence, or of any framework's array with one axis."""
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Sequence) or isinstance(items, (str, bytes, bytearray)):
        raise TypeError(f"{name} must be a sequence of numbers, but got {type_name(value)}")
    if len(items) == 0:
        raise ValueError(f"{name} must hold at least one number, but is empty")
    return tuple(check(f"{name}[{i}]", item, *limits) for i, item in enumerate(items))


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, but got {type_name(value)}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {type_name(value)}")
    return value


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, but got {type_name(value)}")
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, but got {value!r}")
    return value


def file_path(name: str, value: Any, expected: str = "a string or a path") -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be {expected}, but got {type_name(value)}")
    return Path(value)


def optional_path(name: str, value: Any) -> Path | None:
    return None if value is None else file_path(name, value, "a path or None")
