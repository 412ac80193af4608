"""The operators `qknorm::forward`, `backward` and `into_cache`, for torch.compile and export.

Exported programs name these operators, so their schemas may only gain arguments with defaults.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._kernels.cpu import kernel
from ..._spec.call import Arrays, Cache, Call, Operands, Results, Settings, Wanted
from ..._spec.outputs import check_writes
from ..._spec.validate import check_cache, check_operands
from . import router, tensors
from .gradients import check_backward, gradients

_ARGUMENTS = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? positions, Tensor? cos, Tensor? sin, "
    "int kind, float eps, float weight_offset, bool whole_projection, bool after_rope, "
    "SymInt rotary_dim, bool interleaved, float base, float factor, float query_scale, "
    "bool has_head_axis, float magnitude=1.0, float[]? frequencies=None, int[]? axes=None"
)
_OPERANDS = len(Operands._fields)


def _unpack(arguments: Sequence[Any]) -> tuple[Settings, Operands]:
    settings = Settings(*[tuple(x) if type(x) is list else x for x in arguments[_OPERANDS:]])
    return settings, Operands(*arguments[:_OPERANDS])


# Anyone can call an operator, so these three validate before the kernel reads raw memory.
def _forward(*arguments: Any) -> list[Tensor]:
    settings, operands = _unpack(arguments)
    results = kernel.lookup_and_run(operands, None, None, (settings,), False, get_num_threads())
    if results is None:
        check_operands(tensors, settings, operands)
        results = router.run(Call(settings, operands), (settings,), in_operator=True)
    return [y for y in results if y is not None]


def _backward(dq: Tensor | None, dk: Tensor | None, wanted: list[bool], *rest: Any) -> list[Tensor]:
    settings, operands = _unpack(rest)
    upstream, options = Results(dq, dk), (settings, *wanted)
    found = kernel.lookup_and_run(operands, None, upstream, options, False, get_num_threads())
    if found is None:
        _check_wanted(operands, upstream, wanted)
        check_backward(settings, operands, upstream)
        call = Call(settings, operands, None, upstream, Wanted(*wanted))
        found = router.run(call, options, in_operator=True)
    return [gradient for gradient in found if gradient is not None]


def _into_cache(v: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Tensor:
    settings, operands = _unpack(rest)
    cache, options = Cache(v, slots, k_cache, v_cache), (settings,)
    results = kernel.lookup_and_run(operands, None, None, options, False, get_num_threads(), cache)
    if results is None:
        call = Call(settings, operands, cache=cache)
        check_operands(tensors, settings, operands)
        check_cache(tensors, operands, cache)
        check_writes(tensors, call)
        results = router.run(call, options, in_operator=True)
    return results[0]


def _check_wanted(operands: Operands, upstream: Results, wanted: list[bool]) -> None:
    sides = [dy is not None for dy in upstream]
    possible = [side and x is not None for side, x in zip(sides * 3, operands, strict=False)]
    if not any(sides) or wanted[:2] != sides or any(map(bool.__gt__, wanted, possible)):
        raise ValueError(f"wanted is {wanted}, but the gradients that can be had are {possible}")


def _forward_shapes(q: Tensor, k: Tensor | None, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k) if x is not None]


def _backward_shapes(dq: Any, dk: Any, wanted: list[bool], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, w in zip(rest, wanted, strict=False) if w]


def _query_shape(v: Any, slots: Any, k_cache: Any, v_cache: Any, q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(q.shape)


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.settings, operands = _unpack(inputs)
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


_library = torch.library.Library("qknorm", "DEF")
_library.define(f"forward({_ARGUMENTS}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.define(
    f"backward(Tensor? dq, Tensor? dk, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    "into_cache(Tensor v, Tensor slots, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    f"{_ARGUMENTS}) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("into_cache", _into_cache, "CompositeExplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("qknorm::forward", _forward_shapes, lib=_library)
torch.library.register_fake("qknorm::backward", _backward_shapes, lib=_library)
torch.library.register_fake("qknorm::into_cache", _query_shape, lib=_library)
torch.library.register_autograd(
    "qknorm::forward", _differentiate, setup_context=_save, lib=_library
)
