"""Compiled code cannot be watched, so it runs eagerly, but for FlexAttention's kernel.

Run eagerly, FlexAttention would hold the whole matrix of logits. And users keep the function
itself, or what `torch.compile` made of it, so that no name of it can be replaced. Its code can.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch

from .._frontends.torch import private
from ..torch._observe import announce
from .alarms import warn
from .intercept import Shared, loaded, unwatched, wrapped
from .modules import frames

_FILE = "torch.nn.attention.flex_attention"


def _redirected_flex() -> AbstractContextManager[object]:
    flex = inspect.unwrap(loaded(_FILE, "flex_attention"))
    is_pytorchs = getattr(flex, "__module__", None) == _FILE  # it is loaded, and not replaced
    return wrapped("__code__", lambda _: _redirection(flex), flex if is_pytorchs else None)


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
    owners = (f.f_locals.get("self") for f in frames() if "self" in f.f_code.co_freevars)
    compiler = next((owner for owner in owners if isinstance(owner, private.Compiler)), None)
    attend = compiler(flex) if compiler else flex
    with unwatched():
        result = _despite_eager(attend, flex, given) if EAGER.users else attend(**given)
    announce("FlexAttention", given | {"fused": compiler and private.is_inductor(compiler)})
    return result


def _despite_eager(attend: Callable[..., Any], flex: Callable[..., Any], given: Any) -> Any:
    with EAGER.lock, torch.compiler.set_stance("default"), private.without_recompile_limit():
        try:
            return attend(**given)
        except private.CompileError as error:
            result = flex(**given)  # which raises if the fault is the call's own
            warn(f"FlexAttention runs unfused, as it did not compile alone: {type(error).__name__}")
            return result
