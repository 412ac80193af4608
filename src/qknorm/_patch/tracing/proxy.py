"""What traced code gets in place of each object. Whatever it does to one goes to the tracer."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "contains")
_OTHERS = (*_COMPARISONS, "neg", "pos", "abs", "invert", "getitem", "setitem", "delitem")


class Unfusable(Exception):
    """Says what the code does for which it must run as it is, as in "sets `cos`"."""


class Call(NamedTuple):
    """Without a function, it is of the first argument's method of that name."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def converted(self, convert: Callable[[Any], Any]) -> "Call":
        return self._replace(args=mapped(convert, self.args), kwargs=mapped(convert, self.kwargs))

    def values(self) -> list["Value"]:
        found: list[Value] = []
        self.converted(lambda x: found.append(value_of(x)))
        return found

    def run(self) -> Any:
        _, function, args, kwargs = self.converted(example_of)
        if function is None:
            function, args = getattr(args[0], self.name), args[1:]
        return function(*args, **kwargs)


@dataclass(eq=False)
class Value:
    """What a proxy stands for.

    Attributes:
        example: The object itself, or for a tensor a fake one.
        name: The expression that gives it in the script, or in its graph.
        graph: For a tensor that was computed from the heads.
        is_temporary: Such a tensor shares no memory with an input, whatever their strides.
        made_by: For any other tensor that the code computed.
    """

    tracer: Any
    example: Any
    name: str
    cls: type
    graph: Any = None
    is_temporary: bool = False
    made_by: Call | None = None


class Proxy:
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        object.__setattr__(self, "value", value)


def value_of(proxy: Proxy) -> Value:
    return object.__getattribute__(proxy, "value")


def example_of(x: Any) -> Any:
    return value_of(x).example if type(x) is Proxy else x


def mapped(convert: Callable[[Any], Any], tree: Any) -> Any:
    """With each proxy in it converted."""
    cls = type(tree)
    if cls in (tuple, list):
        return cls([mapped(convert, x) for x in tree])
    if cls is dict:
        return {key: mapped(convert, x) for key, x in tree.items()}
    if cls is slice:
        return slice(*mapped(convert, (tree.start, tree.stop, tree.step)))
    return convert(tree) if cls is Proxy else tree


def call_with(function: Any, args: Sequence[Any], keywords: Sequence[str]) -> Any:
    """The last of the arguments go by those keywords."""
    count = len(args) - len(keywords)
    return function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))


def _hand_over(special: str, step: str, *leading: Any, is_reflected: bool = False) -> None:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        operands = (*args, self) if is_reflected else (self, *args)
        return value_of(self).tracer.handle(step, *leading, *operands, **kwargs)

    setattr(Proxy, f"__{special}__", method)


for _name in (*ARITHMETIC, *_OTHERS, *[f"i{x}" for x in ARITHMETIC]):
    _hand_over(_name, "operate", getattr(operator, f"__{_name}__"))
for _name in ARITHMETIC:
    _hand_over(f"r{_name}", "operate", getattr(operator, f"__{_name}__"), is_reflected=True)
for _function in (bool, int, float, len, hash, round, format, str, repr, operator.index):
    _hand_over(_function.__name__, "decide", _function)
for _name in ("getattribute", "setattr", "call", "iter", "enter", "exit"):
    _hand_over(_name, _name)
