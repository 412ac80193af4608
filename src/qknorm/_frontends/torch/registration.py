"""The operators `qknorm::forward` and `backward`, for torch.compile and export.

Exported programs name these operators, so their schemas may only gain arguments with defaults.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._spec.call import Arrays, Call, Operands, Results, Settings, Wanted
from ..._spec.validate import check_operands, check_positions
from . import direct, router, tensors
from .gradients import check_backward, gradients

ARGUMENTS = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? positions, Tensor? cos, Tensor? sin, "
    "int kind, float eps, float weight_offset, bool whole_projection, bool after_rope, "
    "SymInt rotary_dim, bool interleaved, float base, float factor, float query_scale, "
    "bool has_head_axis, float magnitude=1.0, float[]? frequencies=None, int[]? axes=None"
)
_OPERANDS = len(Operands._fields)


def unpack(arguments: Sequence[Any]) -> tuple[Settings, Operands]:
    fields: list[Any] = [tuple(x) if type(x) is list else x for x in arguments[_OPERANDS:]]
    return Settings(*fields), Operands(*arguments[:_OPERANDS])


# Anyone can call an operator, so these validate before the kernel reads raw memory.
def _forward(*arguments: Any) -> list[Tensor]:
    settings, operands = unpack(arguments)
    results = direct.lookup_and_run(operands, None, None, (settings,), False, get_num_threads())
    if results is None:
        check_operands(tensors, settings, operands)
        results = router.run(Call(settings, operands), (settings,), in_operator=True)
    return [y for y in results if y is not None]


def _backward(dq: Tensor | None, dk: Tensor | None, wanted: list[bool], *rest: Any) -> list[Tensor]:
    settings, operands = unpack(rest)
    upstream, options = Results(dq, dk), (settings, *wanted)
    found = direct.lookup_and_run(operands, None, upstream, options, False, get_num_threads())
    if found is None:
        _check_wanted(operands, upstream, wanted)
        check_backward(settings, operands, upstream)
        call = Call(settings, operands, None, upstream, Wanted(*wanted))
        found = router.run(call, options, in_operator=True)
    return [gradient for gradient in found if gradient is not None]


def _check_wanted(operands: Operands, upstream: Results, wanted: list[bool]) -> None:
    sides = [dy is not None for dy in upstream]
    possible = [side and x is not None for side, x in zip(sides * 3, operands, strict=False)]
    if not any(sides) or wanted[:2] != sides or any(map(bool.__gt__, wanted, possible)):
        raise ValueError(f"wanted is {wanted}, but the gradients that can be had are {possible}")


def _forward_shapes(q: Tensor, k: Tensor | None, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k) if x is not None]


def _backward_shapes(dq: Any, dk: Any, wanted: list[bool], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, w in zip(rest, wanted, strict=False) if w]


def _checked_positions(positions: Tensor, length: int | None) -> Tensor:
    """For plain code in a trace on the CPU, which could not refuse a position otherwise."""
    check_positions(positions.numpy(), length)
    return positions.clone()


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.settings, operands = unpack(inputs)
    ctx.save_for_backward(*operands)


def _differentiate(ctx: Any, upstream: list[Tensor]) -> Arrays:
    needs = Operands(*ctx.needs_input_grad[:_OPERANDS])
    if needs.cos or needs.sin:
        raise RuntimeError(
            "this program was traced with a RopeTable that needed no gradient, but now it does: "
            "trace it again with such a table"
        )
    needed = Wanted(*needs[: len(Wanted._fields)])
    found = gradients(ctx.settings, ctx.saved_tensors, Results(*upstream), needed)
    return found + (None,) * (len(ctx.needs_input_grad) - len(found))


def define(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qknorm::{name}", shapes, lib=library)


library = torch.library.Library("qknorm", "DEF")
define(f"forward({ARGUMENTS}) -> Tensor[]", _forward, _forward_shapes)
define(
    f"backward(Tensor? dq, Tensor? dk, bool[] wanted, {ARGUMENTS}) -> Tensor[]",
    _backward,
    _backward_shapes,
)
define(
    "checked_positions(Tensor positions, SymInt? length) -> Tensor",
    _checked_positions,
    lambda positions, length: positions.clone(),
)
torch.library.register_autograd("qknorm::forward", _differentiate, setup_context=_save, lib=library)
