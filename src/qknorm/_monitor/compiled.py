"""Compiled code cannot be watched, so it runs eagerly, but for FlexAttention's kernel.

Run eagerly, FlexAttention would hold the whole matrix of logits. And users keep the function
itself, or what `torch.compile` made of it, so that no name of it can be replaced. Its code can.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch

from ..torch._observe import announce
from . import private
from .alarms import warn
from .modules import frames
from .observer import unwatched
from .shared import Shared, wrapped

_FILE = "torch.nn.attention.flex_attention"
FLEX_CALL = "call of flex_attention"


def _redirected_flex() -> AbstractContextManager[object]:
    flex: Any = getattr(sys.modules.get(_FILE), "flex_attention", None)
    flex = inspect.unwrap(flex)
    if getattr(flex, "__module__", None) != _FILE:  # it is not loaded, or has been replaced
        return nullcontext()
    return wrapped("__code__", lambda _: _redirection(flex), flex)


@contextmanager
def _eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), FLEX.used_by(EAGER):
        yield


FLEX, EAGER = Shared(_redirected_flex), Shared(_eager)


@cache
def _redirection(flex: FunctionType) -> CodeType:
    """Code that hands the call to `_run`. The compiler remembers its parameters, so they stay."""
    original = FunctionType(flex.__code__, flex.__globals__, flex.__name__)
    run = torch.compiler.disable(_run)

    def instead(given: dict[str, Any]) -> Any:
        return original(**given) if torch.compiler.is_compiling() else run(original, given)

    flex.__globals__["_qknorm_instead"] = instead
    spec = inspect.getfullargspec(original)
    given = ", ".join(f"{name!r}: {name}" for name in spec.args + spec.kwonlyargs)
    parameters = ", ".join([*spec.args, "*", *spec.kwonlyargs])
    code: CodeType = eval(f"lambda {parameters}: _qknorm_instead({{{given}}})").__code__
    private.skip_code(code)
    private.skip_code(instead.__code__)
    return code


def _run(flex: Callable[..., Any], given: dict[str, Any]) -> Any:
    """As the user's code would have: by the innermost `torch.compile` that it is under, if any."""
    compiler = private.compiler_of(frames())
    attend = compiler(flex) if compiler else flex
    with unwatched():
        result = _despite_eager(attend, flex, given) if EAGER.users else attend(**given)
    announce(FLEX_CALL, given | {"fused": compiler and private.is_inductor(compiler)})
    return result


def _despite_eager(attend: Callable[..., Any], flex: Callable[..., Any], given: Any) -> Any:
    with EAGER.lock, torch.compiler.set_stance("default"), private.without_recompile_limit():
        try:
            return attend(**given)
        except private.compile_error() as error:
            result = flex(**given)  # which raises if the fault is the call's own
            warn(f"FlexAttention runs unfused, as it did not compile alone: {type(error).__name__}")
            return result
