"""A tensor whose norm is deferred until RoPE is asked for, so that one pass does both."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..heads import Heads, Result, Rotation

_RESHAPES = ("view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze")
METHODS = (*_RESHAPES, "contiguous", "transpose", "permute", "to", "type_as", "float")
FACTS = ("shape", "ndim", "dtype", "device", "size", "dim")
"""With indexing, `*`, `/` and `torch.cat`, these are all that rewritten code can ask of it."""

MOVE_IT = "to fuse the two, move that before the norm or after RoPE"
_REGROUPS = "regroups the channels"

Change = Callable[[Tensor], Tensor]


class Deferred:
    """Each method gives what the tensor's own would: still deferred if it can be, or else real.

    Attributes:
        like: A tensor with the shape, strides and dtype that the model's code would have.
        parts: The norms to run. Several are joined along `axis`.
        base: What this was made from, by `change`. Once that is real, this is made from it in the
            same way, so that a write to a view shows in both.
        casts: The dtypes that it has had before its present one.
        channels: The slice of the last axis that is left, if one was taken.
        rotated: RoPE's result for whole heads, once it has turned so many of their channels.
        rotation: In a layer whose norm follows RoPE, it is that which waits.
    """

    base: "Deferred | None" = None
    change: Change
    axis = 0
    casts: tuple[torch.dtype, ...] = ()
    channels: slice | None = None
    rotated: tuple[int, Tensor] | None = None
    rotation: Rotation | None = None
    value: Tensor | None = None

    def __init__(self, steps: Any, like: Tensor, parts: tuple[Heads, ...], result: Result) -> None:
        self.steps, self.like, self.parts, self.result = steps, like, parts, result

    def is_pending(self) -> bool:
        return self.value is None and (self.base is None or self.base.is_pending())

    def root(self) -> "Deferred":
        return self if self.base is None else self.base.root()

    def evaluate(self, copies_input: bool = False) -> Tensor:
        if self.value is None and self.base is not None:
            self.value = self.change(self.base.evaluate(copies_input))
        elif self.value is None:
            parts = [h.on_copy(self.result) if copies_input else h for h in self.parts]
            ys = [self.steps.compute([h], self.result, self.rotation)[0] for h in parts]
            self.value = self.result.conformed(ys[0] if len(ys) == 1 else torch.cat(ys, self.axis))
        return self.value

    def heads(self) -> Heads | None:
        """The one norm that this still stands for, whole."""
        is_whole = len(self.parts) == 1 and self.channels is None and self.rotation is None
        return self.parts[0] if is_whole and self.is_pending() else None

    def for_copying(self) -> Tensor:
        """Its values, without computing those of its base that lie outside it."""
        if self.base is not None and not self.casts and self.is_pending():
            if (heads := self.heads()) is not None:
                return self.steps.compute([heads], Result(self.dtype))[0].to(self.dtype)
            if self.channels and self.base.rotated and self.channels.start >= self.base.rotated[0]:
                return self.base.rotated[1][..., self.channels].to(self.dtype)
        return self.evaluate()

    def _tensor(self) -> Tensor:
        return self.like if self.is_pending() else self.evaluate()

    shape = property(lambda self: self._tensor().shape)
    ndim = property(lambda self: self._tensor().ndim)
    dtype = property(lambda self: self._tensor().dtype)
    device = property(lambda self: self._tensor().device)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def _derived(self, what: str, heads: Heads | None, change: Change, like: Any = None) -> Any:
        if heads is None:
            if self.is_pending():
                what = "works on the heads" if self.rotation else what
                self.steps.reasons.append(f"its code {what} between the norm and RoPE: {MOVE_IT}")
            return change(self.evaluate())
        if like is None:
            like = heads.x if self.like is self.parts[0].x else change(self.like)
        new = Deferred(self.steps, like, (heads,), self.result)
        new.base, new.change, new.casts = self, change, self.casts
        return new

    def _reshaped(self, change: Change) -> Any:
        if (heads := self.heads()) is None or (like := change(self.like)).dtype != self.like.dtype:
            return self._derived(_REGROUPS, None, change)
        x = like if self.like is heads.x else heads.x.reshape(like.shape)
        return self._derived(_REGROUPS, heads.reshaped(x), change, like)

    def contiguous(self, **kwargs: Any) -> Any:
        heads, like = None if kwargs else self.heads(), self.like
        like = like if like.is_contiguous() else like.new_empty(like.shape)
        return self._derived(_REGROUPS, heads, lambda x: x.contiguous(**kwargs), like)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if (heads := self.heads()) is not None:
            x, axis = heads.x.transpose(dim0, dim1), heads.head_axis
            a, b = dim0 % x.ndim - x.ndim, dim1 % x.ndim - x.ndim
            heads = (
                None if -1 in (a, b) else heads.on(x, b if axis == a else a if axis == b else axis)
            )
        return self._derived(_REGROUPS, heads, lambda x: x.transpose(dim0, dim1))

    def permute(self, *args: Any, dims: Any = None) -> Any:
        order = tuple(dims or (args if isinstance(args[0], int) else args[0]))
        if (heads := self.heads()) is not None:
            axes = [axis % len(order) - len(order) for axis in order]
            head_axis = heads.head_axis and axes.index(heads.head_axis) - len(axes)
            heads = heads.on(heads.x.permute(order), head_axis) if axes[-1] == -1 else None
        return self._derived(_REGROUPS, heads, lambda x: x.permute(order))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        dtype, device = self.dtype, self.device
        for x in (*args, *kwargs.values()):
            dtype, where = (x, device) if isinstance(x, torch.dtype) else (dtype, x)
            dtype, where = (x.dtype, x.device) if isinstance(x, Tensor) else (dtype, where)
            if where != device or not dtype.is_floating_point:
                return self._derived("moves the heads", None, lambda y: y.to(*args, **kwargs))
        if dtype == self.dtype:
            return self
        like = torch.empty_like(self.like, dtype=dtype)
        new = self._derived("casts part of the heads", self.heads(), lambda y: y.to(dtype), like)
        if isinstance(new, Deferred):
            new.casts = (*self.casts, self.dtype)
        return new

    def type_as(self, other: Tensor) -> Any:
        return self.to(other)

    def _scaled(self, factor: Any, change: Change) -> Any:
        if (
            (h := self.heads()) is None
            or type(factor) not in (int, float)
            or not abs(factor) < 1e30
        ):
            return self._derived("scales the heads by a tensor, or in part", None, change)
        scaled = Heads(h.x, h.formula, h.weight, h.bias, h.head_axis, h.scale * factor)
        return self._derived("", scaled, change, torch.empty_like(self.like))

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(factor, lambda x: x * factor)

    def __rmul__(self, factor: Any) -> Any:
        return self._scaled(factor, lambda x: factor * x)

    def __truediv__(self, divisor: Any) -> Any:
        is_number = type(divisor) in (int, float) and divisor != 0
        return self._scaled(1 / divisor if is_number else None, lambda x: x / divisor)

    def __getitem__(self, index: Any) -> Any:
        heads = self.heads()
        cuts = None if heads is None else _cuts(index, heads.x.ndim)
        if heads is not None and cuts is not None and heads.head_axis not in cuts:
            if -1 not in cuts:
                return self._derived(
                    "", heads.on(heads.x[index], heads.head_axis), lambda x: x[index]
                )
            if len(cuts) == 1 and cuts[-1].step is None:
                new = self._derived("", heads, lambda x: x[index], self.like[index])
                new.channels = slice(*cuts[-1].indices(heads.x.shape[-1])[:2])
                return new
        return self._derived("picks from the heads", None, lambda x: x[index])

    def float(self) -> Any:
        return self.to(torch.float32)


def _reshape_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._reshaped(lambda x: getattr(x, name)(*args, **kwargs))


for _name in _RESHAPES:
    setattr(Deferred, _name, _reshape_method(_name))


def joined(tensors: Sequence[Any], dim: int = 0) -> Any:
    """`torch.cat`. Flux joins its two streams between their norms and RoPE."""
    found = [x.heads() if isinstance(x, Deferred) and not x.casts else None for x in tensors]
    parts, first = tuple([heads for heads in found if heads is not None]), tensors[0]
    if len(parts) == len(tensors) > 1 and -first.ndim <= dim < first.ndim:
        axis = dim % first.ndim - first.ndim
        others = [(x.shape[:axis], x.shape[axis:][1:], x.dtype) for x in tensors]
        if axis != -1 and all(x == others[0] for x in others):
            shape = list(first.shape)
            shape[axis] = sum([x.shape[axis] for x in tensors])
            new = Deferred(first.steps, first.like.new_empty(shape), parts, Result(first.dtype))
            new.axis = axis
            return new
    return torch.cat([x.for_copying() if isinstance(x, Deferred) else x for x in tensors], dim)


def _cuts(index: Any, ndim: int) -> dict[int | None, slice] | None:
    """The slices that take less than all, by their negative axes. None for any other index."""
    items = index if isinstance(index, tuple) else (index,)
    cuts: dict[int | None, slice] = {}
    axis = -ndim
    for item in items:
        if item is Ellipsis:
            axis += ndim - len(items)
        elif not isinstance(item, slice):
            return None
        elif not (item.start is None and item.stop is None and item.step is None):
            cuts[axis] = item
        axis += 1
    return cuts
