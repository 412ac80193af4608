"""Telling, for the report, whether a layer's RoPE will be fused.

The layer's rewritten code runs on proxies and fake tensors, up to its last RoPE call. Nothing that
a patched model computes depends on this: each real call is traced and guarded for itself.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..classes import own_class
from ..heads import Heads, Result
from ..tracing import private, tensors
from ..tracing.cache import FAILS, in_isolation
from ..tracing.graph import OTHER_SHAPE, AxisIsFixed
from ..tracing.proxy import Call, Proxy, Value, example_of, mapped
from ..tracing.script import Script
from ..tracing.tracer import Globals, Tracer
from . import source
from .attention import Plan, norms_of, processor_of
from .deferred import Deferred
from .inputs import Guess, Inputs, is_linear
from .rewrite import PLAN
from .rotation import NO_ROTATION
from .steps import Steps

OWN_CODE = (
    "its RoPE is not one function that takes the result of a call like `self.q_norm(q)`: "
    "write it so, with `rope` or `rotary` in the function's name"
)
CANNOT_TELL = (
    "patch could not make up arguments for it, so its first call decides: "
    "that fuses its RoPE too, or warns with the reason"
)
_DOUBTFUL = (FAILS, NO_ROTATION, OTHER_SHAPE, str(AxisIsFixed()))
_UNKNOWN: Any = object()


class _Finished(BaseException):
    pass


class _DrySteps(Steps):
    def __init__(self, tracer: "_DryTracer") -> None:
        super().__init__({}, True, False)
        self.tracer, self.rope_calls, self.fused_calls = tracer, 0, 0
        self.complaints: list[str] = []

    def start(self) -> Steps:
        return self

    def own(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.call_real(function, args, kwargs)

    def compute(self, heads: Sequence[Heads], result: Result, rotation: Any = None, *_: Any) -> Any:
        self.fused_calls += rotation is not None and heads[0].formula is not None
        return [result.empty(h.x) for h in heads]

    def unfused(self, reason: str) -> None:
        self.complaints.append(reason)

    def pre_hooks(self, module: nn.Module, x: Tensor) -> Tensor:
        return x

    def rope(self, *args: Any, **kwargs: Any) -> Any:
        self.rope_calls += 1
        return super().rope(*args, **kwargs)

    def finish(self, *values: Any) -> Any:
        raise _Finished


class _NoScript(Script):
    def text(self, x: Any) -> str:
        return "_"

    constant = text  # type: ignore[assignment]


class _DryTracer(Tracer):
    """Writes go nowhere, and what cannot be followed gives a value that is unknown."""

    def __init__(self, device: torch.device) -> None:
        super().__init__({}, False)
        self.script, self.device = _NoScript(), device
        self.unknown = Proxy(Value(self, _UNKNOWN, "_", object))
        self.is_lost = False  # whether a norm or RoPE has met such a value

    def handle(self, step: str, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(example_of(args[0]), "__name__", None) if step == "call" else None
        if not any(x.example is _UNKNOWN for x in Call("", None, args, kwargs).values()):
            try:
                if (result := super().handle(step, *args, **kwargs)) is not self.unknown:
                    return result
            except Exception as error:
                if step == "getattribute" and isinstance(error, AttributeError):
                    raise  # for `hasattr`
        self.is_lost |= name in ("norm", "rope")
        return args[0](0) if step == "decide" else None if step == "exit" else self.unknown

    def wrap(self, x: Any, expression: str, is_known: bool = False) -> Any:
        return self.unknown if x is _UNKNOWN else super().wrap(x, expression, is_known)

    def fake(self, x: Tensor, name: str) -> Tensor:
        return tensors.stand_in(x, x.shape, self.device)

    def check_code(self, code: CodeType) -> None:
        pass

    def setattr(self, proxy: Proxy, name: str, x: Any) -> None:
        self.writes[id(example_of(proxy)), name] = self._real(x)

    def getattribute(self, proxy: Proxy, name: str) -> Any:
        if isinstance(owner := example_of(proxy), (Steps, Deferred)):
            return self.wrap(getattr(owner, name), "_")
        return super().getattribute(proxy, name)

    def operate(self, function: Any, *args: Any) -> Any:
        if any(isinstance(example_of(x), Deferred) for x in args):
            return self.wrap(function(*self._real(args)), "_")
        return super().operate(function, *args)

    def apply(self, call: Call) -> Any:
        return self.wrap(call.run(), "_")

    def call(self, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        function = example_of(proxy)
        if isinstance(getattr(function, "__self__", None), (Steps, Deferred)):
            real = self._real(args)
            result = function(*real, **self._real(kwargs))
            is_passed_on = function.__name__ in ("callee", "owner", "operand") and result is real[2]
            return args[2] if is_passed_on else self.wrap(result, "_")
        return super().call(proxy, *args, **kwargs)

    def call_module(self, proxy: Proxy, args: Any, kwargs: Any) -> Any:
        module = example_of(proxy)
        if is_linear(module):
            x = example_of(args[0])
            return self.wrap(x.new_empty(*x.shape[:-1], module.out_features), "_")
        return self.wrap(own_class(module).forward, "_")(proxy, *args, **kwargs)

    def call_real(self, function: Any, args: Any, kwargs: Any) -> Any:
        keywords = {name: self.wrap(x, "_") for name, x in kwargs.items()}
        return self._real(self.wrap(function, "_")(*self.wrap(args, "_"), **keywords))

    def _real(self, tree: Any) -> Any:
        """A function that the code has defined holds proxies too."""
        if type(tree) is FunctionType and type(tree.__globals__) is Globals:
            cells = tuple(CellType(self._real(x.cell_contents)) for x in tree.__closure__ or ())
            names, defaults = tree.__globals__.real, self._real(tree.__defaults__)
            return FunctionType(tree.__code__, names, None, defaults, cells)
        if type(tree) in (tuple, list):
            return type(tree)(map(self._real, tree))
        return mapped(example_of, tree)


class DryRuns:
    """Remembers the arguments that suited one layer, to spare the next the search."""

    def __init__(self) -> None:
        self.guesses: dict[object, list[Guess]] = {}

    def why_not_fused(self, layer: Any, plan: Plan) -> str | None:
        processor = processor_of(layer)
        owners = [layer] if processor is None else [processor, layer]
        function, code = plan.attention.inner, plan.attention.code

        def search() -> str | None:
            with private.fake_mode(), torch.no_grad():
                weights = (p for norm in norms_of(layer).values() for p in norm.parameters())
                like = next(weights, next(layer.parameters(), torch.empty(())))
                like = torch.empty(like.shape, dtype=like.dtype, device=like.device)
                inputs = Inputs(layer, function, len(owners), like)
                run = partial(_run, function, code, owners, inputs)
                for has_context in (True, False) if inputs.context_names else (False,):
                    key = (code, has_context, *[type(child) for child in layer.children()])
                    steps = self._best(key, inputs, partial(run, has_context))
                    if steps is not None and steps.rope_calls:
                        return next(iter(steps.complaints), None if steps.fused_calls else OWN_CODE)
                    verdicts.append(steps)
            return None if any(verdicts) and inputs.is_complete else CANNOT_TELL

        verdicts: list[Any] = []
        with suppress(Exception):  # such as for a layer without projections
            return in_isolation(search)
        return CANNOT_TELL

    def _best(self, key: object, inputs: Inputs, run: Any) -> _DrySteps | None:
        """Tables of a wrong shape may get through the code, and make it no rotation."""
        best, chosen = None, []
        for guess in self.guesses.get(key, inputs.guesses()):
            if (steps := run(guess)) is not None:
                is_doubtful = any(x in y for x in _DOUBTFUL for y in steps.complaints)
                if best is None or not is_doubtful:
                    best, chosen = steps, [guess]
                if not is_doubtful:
                    break
        self.guesses[key] = chosen
        return best


def _run(
    function: Any,
    code: CodeType,
    owners: list[Any],
    inputs: Inputs,
    has_context: bool,
    guess: Guess,
) -> _DrySteps | None:
    tracer = _DryTracer(inputs.like.device)
    steps = _DrySteps(tracer)
    try:
        copy = source.with_code(function, code, {PLAN: steps})
        result = tracer.call_real(copy, tuple(owners), inputs.arguments(guess, has_context))
    except _Finished:
        result = None
    except Exception:
        return None
    is_lost = tracer.is_lost or (result is _UNKNOWN and not steps.rope_calls)
    return None if is_lost else steps
