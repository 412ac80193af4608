"""Running a model's Python code on proxies.

It gets to read anything, and each read becomes a line or a guard of the script. It gets to write
nothing, and to call only what is traced in turn, or is known to have no effect.
"""

import builtins
import dis
import importlib.util
import inspect
import itertools
import math
import numbers
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._frontends.torch.private import has_hooks, version_of
from ..classes import BASE, runs_our_forward
from ..hooks import origin
from . import private, tensors
from .graph import Graph
from .proxy import (
    ARITHMETIC,
    Call,
    Proxy,
    Unfusable,
    Value,
    call_with,
    example_of,
    mapped,
    value_of,
)
from .script import CONSTANTS, SINGLETONS, Script

_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float getattr hasattr int len list map max min "
    "range reversed round set setattr slice sorted str sum tuple zip"
)
# These reach their arguments through the methods of `Proxy` alone, so they can run as they are.
_TRANSPARENT = (*[getattr(builtins, name) for name in _BUILTINS.split()], partial, itertools.chain)
_QUERIES = (
    *filter(callable, vars(math).values()),
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype, torch.finfo),
    *(torch.get_default_dtype, torch.promote_types, torch.Size, id),
    torch.jit.is_scripting,  # type: ignore[attr-defined]
)
_GETTERS = ("get", "keys", "values", "items")
_MODES = (torch.autocast, torch.no_grad)
_FIXED_FACTS = ("dtype", "device", "ndim", "is_cuda", "is_cpu", "is_floating_point", "is_complex")
_LIBRARIES = ("torch.nn.modules.", "transformers.", "diffusers.", "enum")
_UNREADABLE = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "sets a global variable"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "matches a pattern"),
}
_NEVER_COMPARED = (tuple, MethodType, ModuleType, type, BuiltinFunctionType)  # or else guarded
_MISSING: Any = object()
_readers: dict[tuple[int, str], Callable[[], Any]] = {}  # of global variables


class Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": partial(tracer.import_, real)})
        self.tracer, self.real = tracer, real

    def __missing__(self, name: str) -> Any:
        reader = FunctionType(eval(f"lambda: {name}").__code__, self.real)
        read = _readers.setdefault((id(self.real), name), reader)
        self[name] = self.tracer.wrap(read(), f"{self.tracer.script.constant(read)}()")
        return self[name]


class Tracer:
    """`writes` are attributes that have other values than their objects show, by id and name."""

    def __init__(self, writes: Mapping[tuple[int, str], Any], is_compiling: bool) -> None:
        self.writes, self.is_compiling = dict(writes), is_compiling
        self.script = Script()
        self.graphs: list[Graph] = []
        self.seen: dict[int, tuple[Any, str, Any]] = {}  # each object, its name and its proxy
        self.modes: list[str] = []  # the code for each `with` that is open
        self.entered: list[Any] = []
        self.compares_objects = False

    def trace(self, call: Any, fixed: int | None) -> Any:
        """The last of `args` go by those `keywords`, and `heads` are the indices of the heads.

        The script takes the same four arguments. `fixed` is an axis that is not to be free.
        """
        function, args, keywords, heads = call
        script, proxies = self.script, []
        script.guard(f"(len(args), keywords, heads) == {len(args), keywords, heads}")
        for i, x in enumerate(args):
            name = script.assign(f"args[{i}]")
            if i in heads:  # which stand for other values than the same tensor does elsewhere
                self.graphs.append(Graph(self, self.fake(x, name), name, fixed))
                self.seen[-i] = x, name, None
            proxies.append(self.graphs[-1].input if i in heads else self.wrap(x, name))
        device = args[heads[0]].device.type if heads else "meta"
        has_autocast = torch.amp.is_autocast_available(device) and (
            device != "cpu" or self._query(private.is_any_autocast_enabled)  # which is quicker
        )
        if has_autocast and self._query(torch.is_autocast_enabled, device):
            self._query(torch.get_autocast_dtype, device)
        result = call_with(self.wrap(function, "function"), proxies, keywords)
        if self.compares_objects:  # `is` goes to no method of a proxy
            for (x, a, _), (y, b, _) in itertools.combinations(self.seen.values(), 2):
                if type(x) is type(y) and a != b and type(x) not in _NEVER_COMPARED:
                    script.guard(f"{a} is not {b}")
        return result

    def handle(self, step: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, step)(*args, **kwargs)

    def wrap(self, x: Any, expression: str, is_known: bool = False) -> Any:
        """What the code gets for an object. `is_known` says that its type needs no guard."""
        script, x = self.script, private.number_of(x)
        cls, name = type(x), script.assign(expression)
        if cls in CONSTANTS:
            script.guard(f"{name} {'is' if cls in SINGLETONS else '=='} {script.constant(x)}")
            return x
        if issubclass(cls, numbers.Number):
            if not is_known:
                classes = (int, torch.SymInt) if type(x) is int else (cls,)
                script.guard(f"type({name}) in {script.text(classes)}")
            return Proxy(Value(self, x, name, cls))
        if id(x) in self.seen and cls not in (tuple, torch.Size):
            if name != self.seen[id(x)][1]:
                script.guard(f"{name} is {self.seen[id(x)][1]}")
            return self.seen[id(x)][2]
        result = self._wrap_object(x, name, is_known)
        self.seen[id(x)] = x, name, result
        return result

    def _wrap_object(self, x: Any, name: str, is_known: bool) -> Any:
        script, cls = self.script, type(x)
        if issubclass(cls, Tensor):
            return Proxy(Value(self, self.fake(x, name), name, cls))
        is_bound = cls is BuiltinFunctionType and type(x.__self__) not in (ModuleType, type(None))
        if (
            issubclass(cls, (type, ModuleType, Enum, BuiltinFunctionType)) and not is_bound
        ) or _is_among(x, _QUERIES) or tensors.is_operator(x):  # fmt: skip
            script.guard(f"{name} is {script.constant(x)}")
            is_error = cls is type and x.__module__ == "builtins" and issubclass(x, Exception)
            if is_error or _is_among(x, _TRANSPARENT):
                return x
        elif not is_known:
            script.guard(f"type({name}) is {script.constant(cls)}")
        if is_bound:
            script.guard(f"{name}.__name__ == {x.__name__!r}")
        if cls in (tuple, torch.Size):
            script.guard(f"len({name}) == {len(x)}")
            return tuple(self.wrap(y, f"{name}[{i}]", cls is not tuple) for i, y in enumerate(x))
        return Proxy(Value(self, x, name, cls))

    def fake(self, x: Tensor, name: str) -> Tensor:
        """With each tensor's dtype, device and rank guarded, so are those of all that follow."""
        is_plain, constant = type(x) in private.PLAIN_TENSORS, self.script.constant
        test = f"in {constant(private.PLAIN_TENSORS)}" if is_plain else f"is {constant(type(x))}"
        self.script.guard(f"type({name}) {test}")
        if not is_plain and type(x).__name__ != "DTensor":
            raise Unfusable(f"uses a {type(x).__name__}")
        place = "is_cpu" if x.is_cpu else f"device == {constant(x.device)}"
        for fact in (f"dtype is {constant(x.dtype)}", f"ndim == {x.ndim}", place):
            self.script.guard(f"{name}.{fact}")
        return tensors.stand_in(x, tensors.shape_of(x), x.device).requires_grad_(x.requires_grad)

    def constant(self, proxy: Proxy) -> Any:
        """Its value, which from now on it must keep."""
        value = value_of(proxy)
        if isinstance(value.example, Tensor):
            raise Unfusable("decides by the values of a tensor")
        if isinstance(value.example, (list, tuple)):
            return mapped(self.constant, list(proxy))  # type: ignore[call-overload]
        if isinstance(value.example, numbers.Number):
            number = getattr(value.example, "item", lambda: value.example)()  # such as NumPy's
            self.script.guard(f"{value.name} == {self.script.text(number)}")
            return number
        if not isinstance(value.example, (type, Enum)):
            raise Unfusable(f"uses a {value.cls.__name__} as a value")
        return value.example

    def decide(self, function: Any, proxy: Proxy, *args: Any) -> Any:
        """For what Python wants a plain value of: `if`, `len`, `range` and the like."""
        value = value_of(proxy)
        if isinstance(value.example, Tensor):
            return (
                int(self.getattribute(proxy, "shape")[0])
                if function is len
                else self.constant(proxy)
            )
        if function not in (bool, len):
            return function(self.constant(proxy), *args)
        _check_methods(value.cls, "__bool__", "__len__")
        answer = function(value.example)
        self.script.guard(f"{function.__name__}({value.name}) == {answer}")
        return answer

    def iter(self, proxy: Proxy) -> Iterator[Any]:
        value = value_of(proxy)
        if isinstance(value.example, Tensor):
            return iter(self.apply(Call("unbind", None, (proxy,), {})))
        if not hasattr(value.cls, "__len__"):
            raise Unfusable(f"uses up a {value.cls.__name__}")
        _check_methods(value.cls, "__iter__", "__len__")
        return iter(self.wrap(tuple(value.example), f"tuple({value.name})", is_known=True))

    def operate(self, function: Any, *args: Any) -> Any:
        call = Call(function.__name__.strip("_"), function, args, {})
        is_lookup = call.name in ("getitem", "contains")
        if any(isinstance(example_of(x), Tensor) for x in args[: 1 if is_lookup else 2]):
            return self.apply(call)
        first = example_of(args[0])
        if isinstance(first, numbers.Number) and call.name[1:] in ARITHMETIC:  # n += 1
            call = Call(call.name[1:], getattr(operator, f"__{call.name[1:]}__"), args, {})
        if tensors.writes(call) or isinstance(first, defaultdict):
            raise Unfusable(f"changes a {type(first).__name__}")
        for value in call.values():
            if isinstance(value.example, Tensor):
                raise Unfusable("decides by the values of a tensor")
            _check_methods(value.cls, f"__{call.name}__", f"__r{call.name}__", "__missing__")
        return self.wrap(call.run(), self.script.call_text(call), isinstance(first, (int, float)))

    def getattribute(self, proxy: Proxy, name: str) -> Any:
        value = value_of(proxy)
        owner, expression = value.example, f"{value.name}.{name}"
        if not name.isidentifier():
            raise Unfusable(f"reads `{name}`")
        if name == "__class__":
            return self._type(proxy)
        if isinstance(owner, Tensor):
            return self._tensor_attribute(proxy, name)
        if (id(owner), name) in self.writes:
            return self.wrap(self.writes[id(owner), name], expression)
        found = inspect.getattr_static(owner, name, _MISSING)
        if type(found) is property and not isinstance(owner, type):
            return self.wrap(found.fget, f"type({value.name}).{name}.fget")(proxy)
        if name in _GETTERS and isinstance(owner, (dict, ContextVar)):
            _check_methods(value.cls, name)
            return partial(self._query, name, proxy)
        _check_methods(type(found), "__get__")
        _check_methods(value.cls, "__getattribute__", *["__getattr__"] * (found is _MISSING))
        if (x := getattr(owner, name, _MISSING)) is _MISSING:
            self.script.guard(f"not hasattr({value.name}, {name!r})")
            raise AttributeError(name)
        return self.wrap(x, expression)

    def _tensor_attribute(self, proxy: Proxy, name: str) -> Any:
        value = value_of(proxy)
        x = value.example
        if name in _FIXED_FACTS or name == "dim":
            return getattr(x, name)
        if name == "shape":
            if value.graph is not None:
                return value.graph.shape(x)
            sizes = self.script.assign(f"{value.name}.shape")
            return tuple(self.wrap(n, f"{sizes}[{i}]", True) for i, n in enumerate(x.shape))
        if name == "size":
            shape = self._tensor_attribute(proxy, "shape")
            return lambda dim=None: shape if dim is None else shape[dim]
        if name == "numel":
            return lambda: math.prod(self._tensor_attribute(proxy, "shape"))
        if callable(getattr(Tensor, name, None)):
            return lambda *args, **kwargs: self.handle(
                "apply", Call(name, None, (proxy, *args), kwargs)
            )
        if value.graph is None and name == "requires_grad":
            return self.wrap(x.requires_grad, f"{value.name}.{name}")
        if name not in ("real", "imag", "T", "mT", "data"):
            raise Unfusable(f"reads `{name}` of a tensor")
        return self.apply(Call(name, getattr, (proxy, name), {}))

    def setattr(self, proxy: Proxy, name: str, x: Any) -> None:
        raise Unfusable(f"sets `{name}`")

    def apply(self, call: Call) -> Any:
        """An operation on tensors. Those in a list of the model's get their guards too."""
        call = call.converted(lambda x: [*x] if isinstance(example_of(x), list) else x)
        is_cast = call.name in ("to", "type_as") and len(call.args) == 2
        if is_cast and isinstance(x := example_of(call.args[1]), Tensor):  # its values go unread
            call = Call("to", None, (call.args[0], x.device, x.dtype), call.kwargs)
        graph = next((x.graph for x in call.values() if x.graph is not None), None)
        if graph is None:
            return self._apply_in_script(call)
        if any(text.endswith("()") for text in self.modes):
            raise Unfusable("turns gradients off")
        return graph.apply(call)

    def _apply_in_script(self, call: Call) -> Any:
        if tensors.STATEFUL.search(call.name):
            raise Unfusable(f"calls `{call.name}`")
        text = self.script.call_text(call)
        given = [x.example for x in call.values() if isinstance(x.example, Tensor)]
        versions = [version_of(x) for x in given]
        try:
            result: Any = None if tensors.writes(call) else call.run()
        except private.NEEDS_VALUES:
            raise Unfusable("decides by the values of a tensor") from None
        if tensors.writes(call) or versions != [version_of(x) for x in given]:
            raise Unfusable("writes to a tensor in place")
        results = result if type(result) in (tuple, list) else [result]
        if not all(isinstance(y, Tensor) for y in results):
            raise Unfusable(f"calls `{call.name}`")
        if call.name in tensors.CASTS and result is given[0]:
            return call.args[0]
        self._query(torch.get_default_dtype)
        modes = ", ".join(self.modes)
        name = self.script.assign(text, modes and f"with {modes}: ")
        if results is result:
            self.script.guard(f"len({name}) == {len(results)}")
            return tuple(
                Proxy(Value(self, y, f"{name}[{i}]", Tensor)) for i, y in enumerate(result)
            )
        if call.name == "squeeze":
            self.script.guard(f"{name}.ndim == {result.ndim}")
        return Proxy(Value(self, result, name, Tensor, made_by=None if modes else call))

    def _query(self, function: Any, *args: Any) -> Any:
        """A call without effect, of a function or by name of the first argument's method."""
        call = (
            Call(function, None, args, {})
            if type(function) is str
            else Call("", function, args, {})
        )
        if any(isinstance(x.example, Tensor) for x in call.values()):
            raise Unfusable("looks a tensor up")
        return self.wrap(call.run(), self.script.call_text(call))

    def call(self, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        value, read = value_of(proxy), partial(self.getattribute, proxy)
        function = value.example
        if function is torch.compiler.is_compiling:
            return self.wrap(self.is_compiling, f"{value.name}()")
        if _is_among(function, _QUERIES) and not kwargs:
            return self._query(function, *args)
        if tensors.is_operator(function):
            return self.apply(Call(function.__name__, function, args, kwargs))
        if value.cls is FunctionType:
            return self._call_function(function, value.name, args, kwargs)
        if value.cls is MethodType:
            return read("__func__")(read("__self__"), *args, **kwargs)
        if value.cls is partial:
            return read("func")(*read("args"), *args, **{**read("keywords"), **kwargs})
        if isinstance(function, nn.Module) and value.cls.__call__ is nn.Module.__call__:
            return self.call_module(proxy, args, kwargs)
        if isinstance(function, type) and issubclass(function, _MODES):
            return self._mode(Call("", function, args, kwargs).converted(self.constant).run())
        for builtin, own in ((isinstance, self._is), (type, self._type), (super, self._super)):
            if function is builtin:
                return own(*args)
        if type(method := inspect.getattr_static(value.cls, "__call__", None)) is FunctionType:
            return self.wrap(method, f"type({value.name}).__call__")(proxy, *args, **kwargs)
        raise Unfusable(f"calls `{getattr(function, '__name__', value.cls.__name__)}`")

    def call_module(self, proxy: Proxy, args: Any, kwargs: Any) -> Any:
        value = value_of(proxy)
        module = value.example
        if self._query(has_hooks, proxy):
            raise Unfusable(f"runs a hook on a {value.cls.__name__}")
        self.script.guard(
            f"type({value.name}).__call__ is {self.script.constant(nn.Module.__call__)}"
        )
        if self._query(runs_our_forward, proxy) and "forward" not in vars(module):
            self.script.guard(f"{value.name}.forward is not None")  # for `torch.compile` to guard
            self.script.guard(f"'forward' not in {value.name}.__dict__")
            return getattr(self._type(proxy), BASE).forward(proxy, *args, **kwargs)
        return self.getattribute(proxy, "forward")(*args, **kwargs)

    def _call_function(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        code, script = function.__code__, self.script
        script.guard(f"{name}.__code__ is {script.constant(code)}")
        if "<locals>" not in code.co_qualname:
            script.guard(f"{name}.__globals__ is {script.constant(function.__globals__)}")
        self.check_code(code)
        read = (
            f"{script.constant(private.contents_of)}({{}})"
            if self.is_compiling
            else "{}.cell_contents"
        )
        contents = [
            self.wrap(cell.cell_contents, read.format(f"{name}.__closure__[{i}]"))
            for i, cell in enumerate(function.__closure__ or ())
        ]
        cells = tuple(map(CellType, contents))
        defaults = function.__defaults__ and self.wrap(
            function.__defaults__, f"{name}.__defaults__"
        )
        copy = FunctionType(
            code.replace(), Globals(self, function.__globals__), None, defaults, cells
        )
        if function.__kwdefaults__:
            copy.__kwdefaults__ = {**self.wrap(function.__kwdefaults__, f"{name}.__kwdefaults__")}
        result = copy(*args, **kwargs)
        for variable, cell, before in zip(code.co_freevars, cells, contents, strict=True):
            if cell.cell_contents is not before:
                self.setattr(before, variable, None)
        return result

    def check_code(self, code: CodeType) -> None:
        """For what Python does without asking a proxy."""
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            if step.opname in _UNREADABLE:
                raise Unfusable(_UNREADABLE[step.opname])
            if step.opname.startswith("CHECK_E") or (
                (before.opname, step.opname) == ("PUSH_EXC_INFO", "POP_TOP")
            ):
                raise Unfusable("catches exceptions")
            self.compares_objects |= step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self.check_code(inner)

    def _type(self, x: Any) -> Any:
        if type(x) is not Proxy or isinstance(example_of(x), Tensor):
            raise Unfusable("asks for the exact type of a tensor or a value")
        return self.wrap(value_of(x).cls, f"type({value_of(x).name})")

    def _is(self, x: Any, classes: Any) -> bool:
        classes = mapped(self.constant, classes)
        if type(x) is not Proxy:
            if type(x) is tuple and issubclass(torch.Size, classes) != isinstance(x, classes):
                raise Unfusable("tells a torch.Size from a tuple")
            return isinstance(x, classes)
        value = value_of(x)
        kinds = (*private.PLAIN_TENSORS, value.cls) if isinstance(value.example, Tensor) else ()
        if len({issubclass(cls, classes) for cls in kinds}) > 1:
            raise Unfusable("asks for the exact type of a tensor or a value")
        return issubclass(value.cls, classes)

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe()
            while type(frame.f_globals) is not Globals:
                frame = frame.f_back  # type: ignore[assignment]
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self, *args)

    def import_(self, real: Any, name: str, _: Any, __: Any, names: Any, level: int) -> Any:
        name = importlib.util.resolve_name("." * level + name, real.get("__package__"))
        if name not in sys.modules:
            raise Unfusable(f"imports `{name}`")
        module = sys.modules[name if names else name.partition(".")[0]]
        return self.wrap(module, self.script.constant(module))

    @contextmanager
    def _mode(self, mode: Any) -> Iterator[None]:
        """`no_grad`, or autocast turned off. It may be a proxy."""
        if type(example_of(mode)) is torch.no_grad:
            call = Call("", torch.no_grad, (), {})
        elif isinstance(example_of(mode), torch.autocast) and not getattr(mode, private.IS_ENABLED):
            call = Call("", torch.autocast, (mode.device,), {"enabled": False})
        else:
            raise Unfusable(f"runs under `{type(example_of(mode)).__name__}`")
        self.modes.append(self.script.call_text(call))
        with call.run():
            yield
        self.modes.pop()

    def enter(self, proxy: Proxy) -> None:
        self.entered.append(self._mode(proxy))
        self.entered[-1].__enter__()

    def exit(self, proxy: Proxy, *error: Any) -> None:
        self.entered.pop().__exit__(*error)


class _Super:
    def __init__(self, tracer: Tracer, cls: Proxy, instance: Proxy) -> None:
        self._parts = tracer, cls, instance

    def __getattr__(self, name: str) -> Callable[..., Any]:
        tracer, cls, instance = self._parts
        classes = value_of(instance).cls.__mro__
        owner = next(x for x in classes[classes.index(example_of(cls)) + 1 :] if name in vars(x))
        if type(vars(owner)[name]) is not FunctionType:
            raise Unfusable(f"reads `super().{name}`")
        expression = f"super{tracer.script.text((cls, instance))}.{name}.__func__"
        return partial(tracer.wrap(vars(owner)[name], expression), instance)


def _is_among(x: object, others: Sequence[object]) -> bool:
    return any(x is other for other in others)


def _check_methods(cls: type, *names: str) -> None:
    """These are about to run as they are, so they must be Python's own or a known library's."""
    for name in names:
        method = inspect.getattr_static(cls, name, None)
        if type(method) is FunctionType and not origin(method).startswith(_LIBRARIES):
            raise Unfusable(f"runs `{cls.__name__}.{name}`")
