"""Finding the plan under which an attention layer gives the results that it gives unfused."""

import enum
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._frontends.torch.private import tree_map_only
from . import classes, hooks, norms
from .attention import Plan, norms_of, processor_of
from .inputs import Guess, Inputs
from .names import ROPE, TABLES, is_norm_name
from .replica import (
    Unfusable,
    agree,
    output_and_gradients,
    outputs,
    processor_replica,
    replica,
    unfusable_on_error,
)
from .rewrite import Rewritten, rewritten
from .rope_probe import find_rotation
from .rotation import RopeCall, Rotation
from .steps import Steps, Verified

_TOLERANCE = 1e-4
_PLAIN = (type(None), bool, int, float, str, enum.Enum, Tensor, list, tuple, set, dict)
_BY_HAND = "to fuse its RoPE, call qknorm.qk_norm in its code"
_OWN_CODE = (
    "its RoPE is not one function that takes the normalised heads and the tables: "
    "make it one, with `rope` or `rotary` in its name"
)
_CANNOT_RUN = f"the probe could not make up arguments that it accepts: {_BY_HAND}"


def rotaries_near(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules that may make a layer's tables: those of the nearest ancestor that has any."""
    while True:
        children = list(model.get_submodule(name).children())
        children += [m for c in children if isinstance(c, nn.ModuleDict) for m in c.values()]
        found = [child for child in children if ROPE.search(type(child).__name__)]
        if found or not name:
            return found
        name = name.rpartition(".")[0]


class _Learning(Steps):
    """Probes each RoPE call that it does not know, and notes what became of every call."""

    def __init__(self, verified: Sequence[Verified]) -> None:
        super().__init__(verified)
        self.fused_calls = 0
        self.reasons: list[str] = []

    def rotation_of(self, call: RopeCall) -> Rotation | None:
        rotation = super().rotation_of(call)
        if rotation is None:
            if not call.tables or "'?'" in repr(call.signature):
                raise Unfusable(
                    "its RoPE function takes other arguments than heads, tables and plain options: "
                    "pass it cos and sin, or one complex table"
                )
            if (rotation := find_rotation(call)) is None:
                raise Unfusable(f"its RoPE function is no rotation that qknorm knows: {_BY_HAND}")
            self.verified.append(Verified(call.callee, call.signature, rotation))
        self.fused_calls += 1
        return rotation

    def unfused(self, reason: str) -> None:
        self.reasons.append(reason)


class Probe:
    """Remembers what it has found for one layer, to spare the next the search."""

    def __init__(self) -> None:
        self.verified: dict[object, list[Verified]] = {}
        self.guesses: dict[object, list[Guess]] = {}

    def find_plan(self, layer: Any, rotaries: Sequence[nn.Module]) -> Plan | None:
        """For a layer whose norms are patched. None if it has no RoPE.

        Raises:
            Unfusable: It has RoPE, or may have, which must run its own code.
        """
        cls, processor = classes.own_class(layer), processor_of(layer)
        function = cls.forward if processor is None else type(processor).__call__
        if set(layer.children()) <= set(norms_of(layer).values()):
            raise Unfusable(f"it holds the norms alone, so any RoPE is outside it: {_BY_HAND}")
        if not _may_rotate(function):
            return None
        _check_reachable(layer, processor)
        code = rewritten(function)
        if code is None or rewritten(cls.forward) is None:
            raise Unfusable(
                "its source code cannot be read, or has changed since it was imported: "
                "import it afresh from a file"
            )
        if not code.rope_calls:
            raise Unfusable(_OWN_CODE)
        with unfusable_on_error(_CANNOT_RUN):
            verified = self._verify(layer, processor, code, rotaries)
        return (
            Plan(cls, None if processor is None else type(processor), verified)
            if verified
            else None
        )

    def _verify(
        self, layer: Any, processor: Any, code: Rewritten, rotaries: Sequence[nn.Module]
    ) -> list[Verified]:
        """Compare a replica of the whole layer, fused and unfused, in its results and gradients."""
        twin, steps = replica(layer), _Learning(self.verified.get(code, ()))
        owners = [twin] if processor is None else [processor_replica(processor), twin]
        own, fused = (partial(f, *owners) for f in (code.function, code.using(steps)))
        inputs = Inputs(twin, own, rotaries)
        kind = (code, tuple(name for name, _ in twin.named_children()))
        examples = _examples([self.guesses.get(kind, []), *inputs.guesses()], inputs, own)
        self.guesses[kind] = list(dict.fromkeys(guess for guess, _ in examples))
        weights = [p for norm in norms_of(twin).values() for p in norm.parameters()]
        leaves = [inputs.x, *inputs.contexts.values(), *weights]
        expected = [output_and_gradients(partial(own, **x), leaves) for _, x in examples]
        for name, norm in norms_of(twin).items():
            classes.install(norm, norms.methods, vars(getattr(layer, name)).get(classes.STATE))
        reasons: dict[Guess, str] = {}
        for (guess, arguments), wanted in zip(examples, expected, strict=True):
            steps.reasons.clear()
            with unfusable_on_error(f"its code fails on the fused step's results: {_BY_HAND}"):
                found = output_and_gradients(partial(fused, **arguments), leaves)
            if not _agree(found, wanted):
                raise Unfusable(f"the fused step gave other results than its own code: {_BY_HAND}")
            if steps.reasons:
                reasons[guess] = steps.reasons[0]
        # Of made-up tables, a layer may accept some that no model would give it.
        left = [guess for guess in self.guesses[kind] if guess not in reasons]
        if reasons and not (left and left[0].is_made_up and steps.fused_calls):
            raise Unfusable(next(iter(reasons.values())))
        if not steps.fused_calls and any(_needs_positions(own, inputs, x) for _, x in examples):
            raise Unfusable(_OWN_CODE)
        self.verified[code], self.guesses[kind] = steps.verified, left
        return steps.verified if steps.fused_calls else []


def _needs_positions(own: Callable[..., Any], inputs: Inputs, arguments: dict[str, Any]) -> bool:
    here, there = (outputs(own(**x)) for x in (arguments, inputs.at_other_positions(arguments)))
    return not torch.equal(here, there)


def _examples(
    groups: Iterable[list[Guess]], inputs: Inputs, own: Callable[..., Any]
) -> list[tuple[Guess, dict[str, Any]]]:
    """One call for each shape of table that the layer accepts, from the first group with any."""
    for guesses in groups:
        if examples := _accepted(guesses, inputs, own):
            return examples
    raise Unfusable(_CANNOT_RUN)


def _accepted(
    guesses: Iterable[Guess], inputs: Inputs, own: Callable[..., Any]
) -> list[tuple[Guess, dict[str, Any]]]:
    examples, tried = [], set()
    for guess in guesses:
        for arguments in inputs.calls(guess):
            shapes = repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype), arguments))
            kind = (shapes, guess.axes if guess.form == "own" else None)
            if kind in tried:
                continue
            tried.add(kind)
            try:
                with torch.no_grad():
                    if outputs(own(**arguments)).isfinite().all():
                        examples.append((guess, arguments))
            except Exception:
                continue
    return examples


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """The gradients count as one, since some are zero but for rounding, as a key bias's is."""
    a, b = ([y, outputs(gradients)] for y, *gradients in (found, expected))
    return agree(a, b, _TOLERANCE)


def _may_rotate(function: Any) -> bool:
    """Whether anything in the code is named like RoPE or its tables, or it is out of sight."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not any(map(is_norm_name, code.co_names)):
        return True
    return any(map(TABLES.search, code.co_names + code.co_varnames + code.co_cellvars))


def _check_reachable(layer: nn.Module, processor: Any) -> None:
    if not hooks.runs_class_forward(layer):
        raise Unfusable("its forward has been replaced: call qknorm.patch before what replaces it")
    for name, norm in norms_of(layer).items():
        if reason := hooks.why_must_be_called(norm):
            raise Unfusable(f"{name} {reason}")
    for name, value in getattr(processor, "__dict__", {}).items():
        if not (isinstance(value, _PLAIN) or name == "_parallel_config"):
            raise Unfusable(
                f"its processor holds `{name}`, which a trial run could disturb: "
                "use a processor that holds plain values alone"
            )
