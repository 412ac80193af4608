"""Finding the plan under which an attention layer gives the results that it gives unfused."""

import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from . import attention, classes, inputs
from .deferred import UnfusedWarning
from .families import ROPE_NAME, ROTATIONS
from .formula import identify
from .fusion import Plan
from .replica import Unfusable, agree, output_and_gradients, replica, unfusable_on_error

_TOLERANCE = 1e-4


def rotaries_near(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules that may make a layer's tables: those of the nearest ancestor that has any."""
    while True:
        children = list(model.get_submodule(name).children())
        children += [m for c in children if isinstance(c, nn.ModuleDict) for m in c.values()]
        found = [child for child in children if ROPE_NAME.search(type(child).__name__)]
        if found or not name:
            return found
        name = name.rpartition(".")[0]


def find_plan(layer: nn.Module, rotaries: Sequence[nn.Module], likely: Container[Plan]) -> Plan:
    """Compare a replica of the whole layer, fused and unfused, in its result and gradients."""
    start = _plan_without_rope(layer)
    with unfusable_on_error("the probe could not run it"):
        twin = replica(layer)
        examples, reuses_norms = _examples(twin, rotaries)
        start = replace(start, reuses_norms=reuses_norms)
        arguments = examples[0][0]
        moved = twin.forward(**inputs.at_other_positions(arguments))
        rotates = not agree([moved[0]], [twin.forward(**arguments)[0]], 0.0)

    def refuse(*_: object) -> None:
        raise Unfusable("it calls its norms outside its own forward")

    for norm in attention.norms_of(twin).values():
        norm.register_forward_pre_hook(refuse)
    reasons = []
    for plan in sorted(_with_rope(start), key=lambda p: p not in likely) if rotates else [start]:
        try:
            with unfusable_on_error("its forward does not run fused"):
                _check(twin, plan, examples)
            return plan
        except Unfusable as reason:
            reasons.append(reason)
    raise reasons[0]


def _plan_without_rope(layer: nn.Module) -> Plan:
    if not classes.runs_class_forward(layer):
        raise Unfusable("its forward has been replaced")
    norms = attention.norms_of(layer)
    for name, norm in norms.items():
        if reason := attention.why_must_be_called(norm):
            raise Unfusable(f"{name} {reason}")
    formula, *others = {identify(norm) for norm in norms.values()}
    if others:
        raise Unfusable("its queries and keys have different kinds of norm, or a different eps")
    return Plan(tuple((name, type(norm)) for name, norm in norms.items()), formula, formula.norm)


def _with_rope(plan: Plan) -> Iterator[Plan]:
    for rotation, after, extent, heads_first in product(
        ROTATIONS, (False, True), ("head", "projection"), (True, False)
    ):
        norm = replace(plan.norm, after_rope=after, extent=extent)  # type: ignore[arg-type]
        yield replace(plan, norm=norm, rotation=rotation, heads_first=heads_first)


Example = tuple[dict[str, Any], list[Tensor]]  # arguments, and the unfused output and gradients


def _leaves(twin: nn.Module, arguments: dict[str, Any]) -> list[Tensor]:
    given = [x for x in arguments.values() if torch.is_tensor(x) and x.requires_grad]
    return given + [p for norm in attention.norms_of(twin).values() for p in norm.parameters()]


def _examples(twin: nn.Module, rotaries: Sequence[nn.Module]) -> tuple[list[Example], bool]:
    """One for each form of table that the layer accepts, and if it normalises more than q and k."""
    examples, errors, called, most_uses = [], [], [], 0
    for norm in attention.norms_of(twin).values():
        norm.register_forward_hook(lambda *_: called.append(True))
    for arguments in inputs.candidate_arguments(twin, rotaries):
        run = partial(twin.forward, **arguments)
        try:
            examples.append((arguments, output_and_gradients(run, _leaves(twin, arguments))))
        except Exception as error:
            errors.append(error)
        most_uses = max(most_uses, len(called))
        called.clear()
    if not examples:
        raise errors[0] if errors else Unfusable("the probe could not get its RoPE tables")
    if not most_uses:
        raise Unfusable("it does not call its norms")
    return examples, most_uses > 2


def _check(twin: Any, plan: Plan, examples: Sequence[Example]) -> None:
    classes.install(twin, attention.methods, plan)
    for arguments, expected in examples:
        run = partial(twin._qknorm_forward, plan, (), arguments)
        try:
            with warnings.catch_warnings(action="error", category=UnfusedWarning):
                found = output_and_gradients(run, _leaves(twin, arguments))
        except UnfusedWarning as warning:
            raise Unfusable(str(warning).partition(": ")[2]) from None
        if not agree(found, expected, _TOLERANCE):
            raise Unfusable("the fused step gave results that differ from those of its own code")
