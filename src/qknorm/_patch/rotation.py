"""What a model's RoPE function computes, and running that together with a norm."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._frontends.torch.private import is_transformed
from .._frontends.torch.tensors import for_input
from .._spec.settings import RopeTable
from .deferred import Deferred
from .heads import Heads, run
from .replica import Unfusable
from .tables import holds_pairs

_OPTIONS = (type(None), bool, int, float, str)
_REARRANGED = "its RoPE gets the heads in another arrangement than its norm does"
_ROWS_FIT = {"all": operator.eq, "first": operator.ge, "last": operator.ge, "prefix": operator.le}


class RopeCall:
    """One call of a model's RoPE function.

    Attributes:
        callee: What a replica's call has in common with it: the function, a module's class, or
            the place where a nested function is defined.
        signature: All that can be said of the arguments without their sizes and values.
    """

    def __init__(
        self, label: str | None, function: Any, heads: list[Any], args: Any, kwargs: Any
    ) -> None:
        self.callee = label or _without_instance(function)
        self.function, self.heads, self.args, self.kwargs = function, heads, args, kwargs
        self.tables: list[Tensor] = []
        self.signature = (*kwargs, *[self._describe(x) for x in (*args, *kwargs.values())])

    def _describe(self, value: Any) -> Any:
        if isinstance(value, _OPTIONS):
            return value
        if value is self.heads[0] or value is self.heads[-1]:
            return ("heads", value.ndim)
        if isinstance(value, Tensor):
            self.tables.append(value)
            kind = "real" if value.is_floating_point() else "complex" if value.is_complex() else "?"
            return (kind, value.ndim)
        if isinstance(value, (tuple, list)):
            return ("sequence", *[self._describe(x) for x in value])
        return ("?",)


def _without_instance(function: Any) -> Any:
    if isinstance(function, MethodType):
        return function.__func__
    # The hub's `kernels` makes a function into a module, of a local class that cannot be pickled.
    is_module = isinstance(function, nn.Module) and "<locals>" not in type(function).__qualname__
    return type(function) if is_module else function


@dataclass(frozen=True)
class Rotation:
    """How a RoPE function reads its tables.

    Attributes:
        order: Of two tables, or of the two halves of one.
        columns: Where a table holds the angle of each pair a second time, if it does.
        axes: A letter for each axis of a table but the last: Batch, Tokens, Heads, or 1.
        rows: Which rows of a longer table are used, or "prefix" if a shorter one leaves the first
            tokens as they are.
        head_axis: -2 for `[B, T, H, d]`, and -3 for `[B, H, T, d]`.
        partial: Whether some channels are left as they are.
        widens: Whether a wider table widens the result.
    """

    order: Literal["cos, sin", "sin, cos", "complex"]
    columns: Literal["halves", "neighbours", "once"]
    interleaved: bool
    backwards: bool
    axes: str
    rows: Literal["all", "first", "last", "prefix"]
    head_axis: int
    partial: bool
    widens: bool = False

    @property
    def token_axis(self) -> int:
        return -3 if self.head_axis == -2 else -2

    def fits(self, heads: Sequence[Any], tables: Sequence[Tensor]) -> bool:
        """Whether the sizes relate as they did when the function was probed."""
        sizes = tables[0].shape
        width = sizes[-1] // 2 if len(tables) == 1 and self.order != "complex" else sizes[-1]
        channels = 2 * width if self.columns == "once" else width
        if sizes != tables[-1].shape or channels % 2:
            return False
        for x in heads:
            shape = x.shape
            if not (0 < channels < shape[-1] if self.partial else channels == shape[-1]):
                return False
            for axis, size in zip(self.axes, sizes, strict=False):
                if axis == "T":
                    fits = _ROWS_FIT[self.rows](size, shape[self.token_axis])
                elif axis == "1":
                    fits = size == 1
                else:
                    fits = size == 1 or size == shape[0 if axis == "B" else self.head_axis]
                if not fits:
                    return False
        return True

    def cos_sin(self, tables: Sequence[Tensor], x: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """As the op takes them: `[..., T, pairs]`, or with a head axis before the last."""
        if self.order == "complex":
            cos, sin = tables[0].real, tables[0].imag
        else:
            pair = tables if len(tables) == 2 else tables[0].chunk(2, -1)
            cos, sin = pair if self.order == "cos, sin" else pair[::-1]
        sin = self._arranged(sin, x, tokens, 0.0)
        return self._arranged(cos, x, tokens, 1.0), -sin if self.backwards else sin

    def _arranged(self, table: Tensor, x: Tensor, tokens: int, neutral: float) -> Tensor:
        if self.columns != "once":
            half = table.shape[-1] // 2
            table = table[..., :half] if self.columns == "halves" else table[..., ::2]
        axes = self.axes.replace("1", "")
        if axes != self.axes:
            table = table[tuple([0 if axis == "1" else slice(None) for axis in self.axes])]
        if self.rows != "all":
            table = table.movedim(axes.index("T"), -1)
            spare = table.shape[-1] - tokens
            if self.rows == "prefix":
                table = torch.nn.functional.pad(table, (-spare, 0), value=neutral)
            else:
                table = table[..., :tokens] if self.rows == "first" else table[..., spare:]
            table = table.movedim(-1, axes.index("T"))
        if "H" in axes:
            table = table.transpose(-3, -2) if axes.endswith("HT") else table
            table = table[None] if table.ndim < x.ndim else table
        return for_input(table, x) if table.device == x.device else for_input(table.to(x.device), x)

    def table(self, cos: Tensor, sin: Tensor, x: Tensor) -> RopeTable:
        channels = 2 * cos.shape[-1]
        rotary_dim = None if channels == x.shape[-1] else int(channels)
        return RopeTable(cos=cos, sin=sin, rotary_dim=rotary_dim, interleaved=self.interleaved)

    def apply(
        self, inputs: Sequence[Deferred], tables: Sequence[Tensor], after_rope: bool
    ) -> list[Tensor]:
        """The norm and RoPE of each input, in one pass over it."""
        self._check(inputs, tables)
        token_axis = self.token_axis
        parts = [x.parts for x in inputs]
        if self.widens:
            parts = [tuple([self._widened(h, tables[0]) for h in each]) for each in parts]
        q, k = parts[0], parts[-1]
        if len(parts) == 2 and len(q) == len(k) == 1 and q[0].pairs_with(k[0], token_axis):
            x = q[0].x
            rope = self.table(*self.cos_sin(tables, x, x.shape[token_axis]), x)
            results = run(q + k, self.head_axis, rope, after_rope)
        else:
            results = [self._joined(each, tables, after_rope) for each in parts]
        return [_same_channels(x, y) for x, y in zip(inputs, results, strict=True)]

    def _check(self, inputs: Sequence[Deferred], tables: Sequence[Tensor]) -> None:
        for x in inputs:
            is_joined_by_tokens = len(x.parts) == 1 or x.axis % x.ndim == x.ndim + self.token_axis
            if not is_joined_by_tokens or (x.channels is not None and x.channels.start):
                raise Unfusable(_REARRANGED)
            for heads in x.parts:
                if heads.head_axis is not None and heads.head_axis != self.head_axis:
                    raise Unfusable(_REARRANGED)
        if is_transformed():
            raise Unfusable("it runs under torch.func or forward mode")
        if torch.is_grad_enabled() and any(table.requires_grad for table in tables):
            raise Unfusable(
                "its RoPE tables need a gradient, which the kernels do not compute: "
                "freeze what makes them"
            )
        if self.columns != "once" and not holds_pairs(tables, self.columns):
            raise Unfusable(
                "its RoPE tables differ between the two channels of a pair: "
                "only tables with one angle for each pair can be fused"
            )

    def _widened(self, heads: Heads, table: Tensor) -> Heads:
        x = heads.x
        if table.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
            return heads
        return heads.widened(torch.promote_types(x.dtype, table.dtype.to_real()))

    def _joined(self, parts: Sequence[Heads], tables: Sequence[Tensor], after_rope: bool) -> Tensor:
        token_axis, x = self.token_axis, parts[0].x
        lengths = [heads.x.shape[token_axis] for heads in parts]
        cos, sin = self.cos_sin(tables, x, sum(lengths))
        if len(parts) == 1:
            return run(parts, self.head_axis, self.table(cos, sin, x), after_rope)[0]
        rows = -3 if "H" in self.axes else -2
        pieces = zip(parts, cos.split(lengths, rows), sin.split(lengths, rows), strict=True)
        results = [run([h], self.head_axis, self.table(c, s, x))[0] for h, c, s in pieces]
        return torch.cat(results, token_axis)


def _same_channels(x: Deferred, y: Tensor) -> Tensor:
    """Phi hands RoPE the channels that it turns, and joins the others on afterwards."""
    if x.channels is None or x.base is None:
        return y
    turned = y[..., x.channels]
    x.base.rotated = turned.shape[-1], y
    return turned
