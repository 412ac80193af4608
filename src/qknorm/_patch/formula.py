"""What a norm module computes, found by trying it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._frontends.torch.private import has_hooks, members_of
from .._frontends.torch.tensors import for_input
from .._spec.settings import Norm
from .classes import own_class
from .heads import Heads
from .names import BIAS_NAMES, WEIGHT_NAMES
from .replica import Unfusable, agree, output_and_gradients, random, replica, unfusable_on_error

_TOLERANCE = 1e-5
_ANY_WIDTH = (16,)
_USUAL_EPS = (1e-6, 1e-5, 1e-8)  # for a module that has its own written into its forward


@dataclass(frozen=True)
class Formula:
    """It holds no tensor: FSDP, offloading and `to` swap a module's weights between calls.

    Attributes:
        eps: The module's attribute `eps_name`. None is `nn.RMSNorm`'s default, for which `norm`
            has the value that holds in every dtype but float64.
        shape: The last axes of the input, which are those of the weights. Empty if any will do.
        per_head: The module holds a list of norms, one for each head of `[B, H, T, d]`.
        dtype: Whose dtype the result has: the input's, the weight's, or the wider of the two.
        keeps_layout: Whether a permuted input gives a permuted result, which a later `view` may
            count on.
    """

    norm: Norm
    eps_name: str | None
    eps: float | None
    shape: tuple[int, ...]
    weight_name: str | None
    bias_name: str | None
    per_head: bool
    dtype: Literal["input", "wider", "weight"] = "input"
    keeps_layout: bool = False
    norms: dict[tuple[bool, bool], Norm] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "norms", _variants(self.norm))

    def heads(self, module: Any, x: Tensor) -> Heads | None:
        """None if the module has changed, or the input is of a kind that was not tried."""
        if self.per_head:
            return self._stacked(_parts(module), x)
        shape, last_axes = self.shape, x.shape[-len(self.shape) or -1 :]
        if not last_axes or (shape and last_axes != shape) or not self._holds_for(module, x):
            return None
        weight = for_input(getattr(module, self.weight_name), x) if self.weight_name else None
        bias = for_input(getattr(module, self.bias_name), x) if self.bias_name else None
        size = math.prod(shape) if self.norm.extent == "projection" else last_axes[-1]
        return Heads(x, weight, bias, self.norms, size, -2 if len(shape) == 2 else None)

    def _stacked(self, parts: list[Any], x: Tensor) -> Heads | None:
        if x.ndim != 4 or (x.shape[1], x.shape[3]) != self.shape:
            return None
        if any(has_hooks(part) or not self._holds_for(part, x) for part in parts):
            return None
        weight, bias = [
            for_input(torch.stack([getattr(part, name) for part in parts]), x) if name else None
            for name in (self.weight_name, self.bias_name)
        ]
        return Heads(x, weight, bias, self.norms, x.shape[-1], -3)

    def _holds_for(self, module: nn.Module, x: Tensor) -> bool:
        if self.eps_name is not None and getattr(module, self.eps_name) != self.eps:
            return False
        return x.is_floating_point() and (self.eps is not None or x.dtype != torch.float64)

    def result_dtype(self, module: Any, x: Tensor) -> torch.dtype:
        if self.dtype == "input" or self.weight_name is None:
            return x.dtype
        dtype = getattr(_parts(module)[0] if self.per_head else module, self.weight_name).dtype
        if self.dtype == "weight" or dtype == x.dtype:
            return dtype
        return torch.promote_types(x.dtype, dtype)


@cache
def _variants(norm: Norm) -> dict[tuple[bool, bool], Norm]:
    return {
        (spans, after): replace(norm, extent="projection" if spans else "head", after_rope=after)
        for spans, after in product((False, True), repeat=2)
    }


def _parts(module: nn.Module) -> list[Any]:
    children = list(members_of(module).children.values())
    is_list = len(children) == 1 and isinstance(children[0], nn.ModuleList)
    return list(children[0]) if is_list else [module]


def identify(module: nn.Module) -> Formula:
    """The formula that gives the module's results and gradients. Call it in a `sandbox`."""
    unknown = f"{type(module).__name__} is no RMSNorm or LayerNorm that qknorm computes"
    with unfusable_on_error(unknown):
        twin = replica(module)
        for formula in _candidates(twin):
            if all(_gives_the_same(formula, twin, x) for x in _inputs(formula)):
                return _with_dtype_and_layout(formula, twin)
    raise Unfusable(unknown)


def _candidates(module: Any) -> Iterator[Formula]:
    parts = _parts(module)
    first, per_head = parts[0], parts[0] is not module
    weights = dict(first.named_parameters())
    weight_name, bias_name = (
        next((name for name in names if name in weights), None)
        for names in (WEIGHT_NAMES, BIAS_NAMES)
    )
    if not _holds_only(module, parts, {weight_name, bias_name} - {None}):
        return
    eps_name = next((name for name in vars(first) if "eps" in name), None)
    shape = tuple(
        weights[weight_name].shape if weight_name else vars(first).get("normalized_shape", ())
    )
    shape = (len(parts), *shape) if per_head else shape
    if len(shape) > 2:
        return
    for eps, kind, offset, extent in product(
        _USUAL_EPS if eps_name is None else [getattr(first, eps_name)],
        ("layer",) if bias_name else ("rms", "layer"),
        (0.0, 1.0),
        ("head", "projection") if len(shape) == 2 and not per_head else ("head",),
    ):
        value = torch.finfo(torch.float32).eps if eps is None else eps
        norm = Norm(kind=kind, eps=value, weight_offset=offset, extent=extent)
        yield Formula(norm, eps_name, eps, shape, weight_name, bias_name, per_head)


def _holds_only(module: nn.Module, parts: list[Any], names: set[str | None]) -> bool:
    """Anything else that it holds could be neutral today, and count once it is trained."""
    values = [x for m in module.modules() for x in (vars(m) | members_of(m).buffers).values()]
    return (
        not any(torch.is_tensor(x) and x.ndim for x in values)
        and not any(members_of(part).children for part in parts)
        and all(dict(part.named_parameters()).keys() == names for part in parts)
        and len(list(module.parameters())) == len(parts) * len(names)
    )


def _inputs(formula: Formula) -> Iterator[Tensor]:
    """Of two ranks, since a module may count its axis from the front. Eps shows in a third."""
    sizes = torch.tensor([1, 100, formula.norm.eps**0.5 or 1], dtype=torch.float32)
    for leading in ((),) if formula.per_head else ((2,), (2, 2)):
        x = (random(*leading, *(formula.shape or _ANY_WIDTH), 3) + 0.5) * sizes
        x = x.movedim(-1, 0)
        if formula.per_head:
            x = torch.stack([x, x.flip(-1)], -2)
        yield x.contiguous()


def _gives_the_same(formula: Formula, twin: nn.Module, x: Tensor) -> bool:
    if (heads := formula.heads(twin, x.requires_grad_())) is None:
        return False
    leaves = [x, *twin.parameters()]
    expected = output_and_gradients(partial(own_class(twin).forward, twin, x), leaves)
    return agree(output_and_gradients(heads.run, leaves), expected, _TOLERANCE)


def _with_dtype_and_layout(formula: Formula, twin: nn.Module) -> Formula:
    own = partial(own_class(twin).forward, twin)
    x = list(_inputs(formula))[-1]
    permuted = x.transpose(0, 1).contiguous().transpose(0, 1)
    formula = replace(formula, keeps_layout=not own(permuted).is_contiguous())
    rules = ["input", "wider", "weight"]
    narrow, wide = torch.bfloat16, torch.float32
    for x_dtype, weight_dtype in ((narrow, wide), (wide, narrow), (narrow, narrow)):
        twin.to(weight_dtype)
        try:
            y = own(x := x.to(x_dtype))
        except RuntimeError:  # PyTorch's own norms refuse some mixtures
            continue
        options = [replace(formula, dtype=rule) for rule in rules]  # type: ignore[arg-type]
        rules = [f.dtype for f in options if f.result_dtype(twin, x) == y.dtype]
        heads = formula.heads(twin, x)  # an eps of None may depend on the dtype
        if not rules or heads is None or not agree([heads.run().float()], [y.float()], 2**-4):
            raise Unfusable(f"{type(twin).__name__} computes something else in 16 bits")
    return replace(formula, dtype=rules[0])  # type: ignore[arg-type]
