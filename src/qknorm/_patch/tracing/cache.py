"""The programs that tracing has made, and the choice of one for a call."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._frontends.torch.private import (
    is_intercepted,
    is_tracing,
    is_transformed,
    run_while_compiling,
)
from . import private, programs
from .graph import AxisIsFixed
from .proxy import Unfusable
from .script import Script
from .tracer import Tracer

Recognise = Callable[[Tracer, Any], str]
"""Takes a finished trace and what the code returned. Gives the expression for the program to
return, or raises `Unfusable`."""

FAILS = "fails on tensors without values"
_PARAMETERS = ("function", "args", "keywords", "heads")
_MOST_TRACES = 32  # for one place in one module
_MOST_PROGRAMS = 64  # for one function

# No program holds a tensor or an instance of the model's, so all layers and copies share them.
_programs: dict[object, deque[Any]] = defaultdict(lambda: deque(maxlen=_MOST_PROGRAMS))
_latest = threading.local()


class Site:
    """One place that calls a function. A copy or a pickle of it starts afresh."""

    def __init__(self) -> None:
        self.program: Any = _no_program
        self.refusals: deque[Any] = deque()  # not shared: one may cover calls that would do
        self.traces, self.failure = 0, ""

    def __reduce__(self) -> Any:
        return Site, ()

    def look_up(self, recognise: Recognise, *call: Any) -> Any:
        """For a call as in `_PARAMETERS`: what was recognised, or a string that says why not."""
        if not is_intercepted() and (found := _attempt(self.program, call)) is not None:
            return found
        if is_transformed():
            return "runs under torch.func or forward mode"
        if is_dynamo_compiling():  # which then guards all that the program reads
            private.while_compiling(_trace_for_compiler, (recognise, call))
            found = getattr(programs, _latest_name())(*call)
            return "reads something that torch.compile does not show" if found is None else found
        if is_tracing():
            return "runs under torch.jit.trace"
        return self._search(recognise, call)

    def _search(self, recognise: Recognise, call: Any) -> Any:
        function = call[0].__func__ if type(call[0]) is MethodType else call[0]
        known = _programs[
            recognise, function.__code__ if type(function) is FunctionType else type(function)
        ]
        for program in (self.program, *known, *self.refusals):
            if (found := _attempt(program, call)) is not None:
                self.program = program
                return found
        if self.traces < _MOST_TRACES:
            self.traces += 1
            program = _traced(recognise, call, None, is_compiling())
            if (found := _attempt(program, call)) is not None:
                (self.refusals if type(found) is str else known).appendleft(program)
                return found
            self.failure = FAILS
        return self.failure or f"has been called in over {_MOST_TRACES} different ways"


def in_isolation(action: Callable[[], Any], device_type: str = "cpu") -> Any:
    """In a thread of its own, which none of the caller's modes, hooks or tracers reach."""
    has_gradients = torch.is_grad_enabled()
    autocast = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in filter(torch.amp.is_autocast_available, ["cpu", "cuda", device_type])
    ]

    def run() -> Any:
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        return action()

    with ThreadPoolExecutor(1, private.THREAD_NAME) as pool:
        return pool.submit(copy_context().run, run).result()


def _no_program(*call: Any) -> None:
    return None


def _attempt(program: Any, call: Any) -> Any:
    try:
        return program(*call)
    except Exception:  # as for an attribute that is gone. A real error, the code itself raises
        return None


def _traced(recognise: Recognise, call: Any, writes: Any, compiling: bool) -> Any:
    """A refusal is a program too, which returns the reason. An error makes none."""
    heads = [call[1][i] for i in call[-1]]
    is_for_compiler = writes is not None

    def trace() -> Any:
        refusal = None
        for fixed in (None, *range(-2, -min([x.ndim for x in heads], default=0) - 1, -1)):
            tracer = Tracer(writes or {}, compiling)
            try:
                with private.fake_mode():
                    result = tracer.trace(call, fixed)
                return tracer.script.compiled(_PARAMETERS, recognise(tracer, result))
            except Unfusable as reason:
                # A refusal is always safe, and the compiler cannot guard all that leads to one.
                script = Script() if is_for_compiler else tracer.script
                refusal = refusal or script.compiled(_PARAMETERS, repr(str(reason)))
                if fixed is None and not isinstance(reason, AxisIsFixed):
                    break
            except Exception:
                if fixed is None:
                    break
        return refusal or _no_program

    return in_isolation(trace, *[x.device.type for x in heads[:1]])


def _trace_for_compiler(request: Any, writes: Any) -> None:
    recognise, call = request
    _latest.name = Script.constant(_traced(recognise, call, writes, True))


@run_while_compiling
def _latest_name() -> str:
    return _latest.name
