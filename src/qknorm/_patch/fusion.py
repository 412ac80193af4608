"""What a patched forward calls in place of its norms and its RoPE function.

Whichever of the two comes first returns a `DeferredTensor`, and the second does both in one pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._frontends.torch.tensors import for_input
from .._op import qk_norm
from .._spec.settings import Norm, RopeTable
from .deferred import DeferredOp, DeferredTensor, materialize_all
from .families import Rotation
from .formula import Formula


@dataclass(frozen=True)
class Plan:
    """How one attention layer is fused."""

    norm_classes: tuple[tuple[str, type[nn.Module]], ...]  # the name and class of each of its norms
    formula: Formula  # what each of them computes
    norm: Norm  # the same, as it acts on the heads that RoPE sees
    rotation: Rotation | None = None  # None for a layer without RoPE
    heads_first: bool = False  # whether RoPE sees [B, H, T, d], not [B, T, H, d]
    reuses_norms: bool = False  # on heads that RoPE never sees, such as T5Gemma 2's cross keys


def norm_first(plan: Plan, norm: nn.Module, x: Tensor) -> DeferredTensor:
    op = DeferredOp(plan, norm, may_run_alone=plan.reuses_norms)
    return DeferredTensor(x, op, lambda: plan.formula.run(norm, x) if op.may_run_alone else norm(x))


def rope_last(own_rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    heads, tables = _heads_and_tables(args, kwargs)
    reason = "its RoPE function gets a tensor that does not come straight from a norm"
    if all(isinstance(x, DeferredTensor) and x.op.pending for x in heads):
        plan, norms = heads[0].op.inputs[0], [x.op.inputs[1] for x in heads]
        try:
            results = _fused(plan, [x.x for x in heads], norms, tables)
            return results if len(heads) == 2 else results[0]
        except (ValueError, TypeError) as error:
            reason = str(error)
    for x in heads:
        if isinstance(x, DeferredTensor):
            x.op.may_run_alone = False  # RoPE does see this one
    args, kwargs = materialize_all((args, kwargs), reason)
    return own_rope(*args, **kwargs)


def rope_first(own_rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    heads, tables = _heads_and_tables(args, kwargs)
    own = partial(own_rope, *args, **kwargs)
    if len(heads) == 1:
        return DeferredTensor(heads[0], DeferredOp(*tables), own)
    q = DeferredTensor(heads[0], DeferredOp(*tables), lambda: own()[0])
    return q, DeferredTensor(heads[1], DeferredOp(*tables), lambda: own()[1])


def norm_last(plan: Plan, norm: nn.Module, x: Any) -> Tensor:
    if isinstance(x, DeferredTensor) and x.op.pending:
        try:
            return _fused(plan, [x.x], [norm], x.op.inputs)[0]
        except (ValueError, TypeError) as error:
            x = x.materialize(str(error))
    return plan.formula.run(norm, x.evaluate() if isinstance(x, DeferredTensor) else x)


def _heads_and_tables(args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Tensor]]:
    """Families call `(q, k, cos, sin)`, `(x, cos, sin)` or `(q, k, table)`, with options after."""
    arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, (Tensor, DeferredTensor))]
    count = 2 if arrays[1].ndim == arrays[0].ndim else 1
    return arrays[:count], arrays[count:]  # type: ignore[return-value]


def _fused(
    plan: Plan, heads: Sequence[Tensor], norms: Sequence[nn.Module], tables: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    assert plan.rotation is not None
    if plan.heads_first:
        heads = [x.transpose(-3, -2) for x in heads]
    formula, q, k = plan.formula, heads[0], heads[1] if len(heads) == 2 else None
    cos, sin = plan.rotation.cos_sin(tables)
    channels = 2 * cos.shape[-1]
    rope = RopeTable(
        cos=for_input(cos, q),
        sin=for_input(sin, q),
        rotary_dim=None if channels == q.shape[-1] else int(channels),
        interleaved=plan.rotation.interleaved,
    )
    results = qk_norm(
        q,
        k,
        formula.weight(norms[0], q),
        None if k is None else formula.weight(norms[1], k),
        rope=rope,
        norm=plan.norm,
        q_bias=formula.bias(norms[0], q),
        k_bias=None if k is None else formula.bias(norms[1], k),
    )[: len(heads)]
    return tuple([y.transpose(-3, -2) for y in results]) if plan.heads_first else results
