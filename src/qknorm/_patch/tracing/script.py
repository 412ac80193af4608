"""Python source that is written a line at a time, and then compiled."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from . import programs
from .proxy import Call, Proxy, Unfusable, value_of

SINGLETONS = (type(None), type(...), bool)
CONSTANTS = (*SINGLETONS, str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_VARIABLE = re.compile(r"\bv\d+\b")

_equal: dict[str, object] = {}  # one object for each value, by its `repr`


class Script:
    def __init__(self) -> None:
        self.lines: list[tuple[str, str | None]] = []  # each with the variable that it sets
        self.known: dict[str, str] = {}

    @staticmethod
    def constant(value: object) -> str:
        if type(value) in (*SINGLETONS, int, str):
            return "..." if value is ... else repr(value)
        if isinstance(value, (tuple, torch.device, float, complex)):
            value = _equal.setdefault(repr(value), value)
        setattr(programs, name := f"c{id(value)}", value)
        return name

    def text(self, x: Any) -> str:
        cls = type(x)
        if cls is Proxy:
            return value_of(x).name
        if cls in (tuple, list):
            return ("({})" if cls is tuple else "[{}]").format(
                "".join(f"{self.text(y)}, " for y in x)
            )
        if cls is slice:
            return f"slice{self.text((x.start, x.stop, x.step))}"
        if cls is float and x - x == 0:
            return repr(x)
        if cls not in (*CONSTANTS, int, float, complex, type):
            raise Unfusable(f"passes a {cls.__name__} to code that qknorm cannot read")
        return self.constant(x)

    def call_text(self, call: Call) -> str:
        args = [
            *map(self.text, call.args),
            *[f"{k}={self.text(x)}" for k, x in call.kwargs.items()],
        ]
        if call.function is None:
            return f"{args[0]}.{call.name}({', '.join(args[1:])})"
        return f"{self.constant(call.function)}({', '.join(args)})"

    def assign(self, expression: str, under: str = "") -> str:
        """For what has no effect: it runs once, and only if something needs it."""
        if expression.isidentifier():
            return expression
        if (key := under + expression) not in self.known:
            name = self.known[key] = f"v{len(self.lines)}"
            self.lines.append((f"{under}{name} = {expression}", name))
        return self.known[key]

    def run(self, expression: str) -> str:
        """For what may write to a temporary."""
        name = f"v{len(self.lines)}"
        self.lines.append((f"{name} = {expression}", None))
        return name

    def guard(self, condition: str) -> None:
        if (line := (f"if not ({condition}): return None", None)) not in self.lines:
            self.lines.append(line)

    def compiled(self, parameters: Sequence[str], result: str) -> Callable[..., Any]:
        body, needed = [f"return {result}"], set(_VARIABLE.findall(result))
        for line, name in reversed(self.lines):
            if name is None or name in needed:
                body.append(line)
                needed.update(_VARIABLE.findall(line))
        source = "\n    ".join([f"def program({', '.join(parameters)}):", *reversed(body)])
        return _compiled(source)


@cache
def _compiled(source: str) -> Callable[..., Any]:
    names: dict[str, Any] = {}
    exec(compile(source, "<qknorm>", "exec"), vars(programs), names)
    return names["program"]
