"""A tensor whose norm is deferred until RoPE is asked for, so that one pass does both."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .heads import Heads

METHODS = ("view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze", "contiguous")
METHODS += ("transpose", "permute", "to", "type_as", "float")  # type: ignore[assignment]
FACTS = ("shape", "ndim", "dtype", "device", "size", "dim")
"""With indexing, `*` and `torch.cat`, these are all that `rewrite.py` lets code ask of it."""


class Deferred:
    """Each method gives what the tensor's own would: still deferred if it can be, or else real.

    Attributes:
        parts: The norms to run. Several are joined along `axis`. With none, `compute` is all.
        channels: The slice of the last axis that is left, if one was taken.
        base: What this is a view of. Once that is real, this is the same view of it, so that a
            write to either shows in both.
        rotated: RoPE's result for whole heads, once it has turned a slice of their channels.
    """

    def __init__(
        self,
        parts: tuple[Heads, ...],
        compute: Callable[[], Tensor],
        base: "Deferred | None" = None,
        axis: int = 0,
        channels: slice | None = None,
    ) -> None:
        self.parts, self.compute, self.base = parts, compute, base
        self.axis, self.channels = axis, channels
        self.value: Tensor | None = None
        self.rotated: tuple[int, Tensor] | None = None

    def is_pending(self) -> bool:
        return self.value is None and (self.base is None or self.base.is_pending())

    def evaluate(self) -> Tensor:
        if self.value is None:
            self.value = self.compute()
        return self.value

    def heads(self) -> Heads | None:
        """The one norm that this still stands for, whole."""
        is_whole = len(self.parts) == 1 and self.channels is None
        return self.parts[0] if is_whole and self.is_pending() else None

    def for_copying(self) -> Tensor:
        """Its values, without computing those of its base that lie outside it."""
        if (heads := self.heads()) is not None:
            return heads.run()
        if self.channels is not None and self.base is not None and self.is_pending():
            rotated = self.base.rotated
            if rotated is not None and (self.channels.start or 0) >= rotated[0]:
                return rotated[1][..., self.channels]
        return self.evaluate()

    def _like(self) -> Tensor:
        return self.parts[0].x if self.parts and self.is_pending() else self.evaluate()

    @property
    def shape(self) -> torch.Size:
        if not self.parts or not self.is_pending():
            return self.evaluate().shape
        x = self.parts[0].x
        if len(self.parts) == 1:
            return x.shape if self.channels is None else x[..., self.channels].shape
        sizes = list(x.shape)
        sizes[self.axis] = sum([part.x.shape[self.axis] for part in self.parts])
        return torch.Size(sizes)

    @property
    def ndim(self) -> int:
        return self._like().ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._like().dtype

    @property
    def device(self) -> torch.device:
        return self._like().device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def _view(self, heads: Heads | None, change: Callable[[Tensor], Tensor]) -> Any:
        if heads is None:
            return change(self.evaluate())
        return Deferred((heads,), lambda: change(self.evaluate()), self)

    def _reshape(self, change: Callable[[Tensor], Tensor]) -> Any:
        heads = self.heads()
        return self._view(None if heads is None else heads.reshaped(change(heads.x)), change)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshape(lambda x: x.reshape(*args, **kwargs))

    def view(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or isinstance(args[0], torch.dtype):
            return self.evaluate().view(*args, **kwargs)
        return self.reshape(*args)  # the norm's input may have other strides than its result

    def unflatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshape(lambda x: x.unflatten(*args, **kwargs))

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshape(lambda x: x.flatten(*args, **kwargs))

    def unsqueeze(self, dim: int) -> Any:
        return self._reshape(lambda x: x.unsqueeze(dim))

    def squeeze(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshape(lambda x: x.squeeze(*args, **kwargs))

    def contiguous(self, **kwargs: Any) -> Any:
        return self._view(self.heads(), lambda x: x.contiguous(**kwargs))

    def transpose(self, dim0: int, dim1: int) -> Any:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def permute(self, *args: Any, dims: Any = None) -> Any:
        order = dims or (args if isinstance(args[0], int) else args[0])
        heads = self.heads()
        return self._view(
            None if heads is None else heads.permuted(order), lambda x: x.permute(*order)
        )

    def _convert(self, change: Callable[[Tensor], Tensor]) -> Any:
        """Widening the norm's input gives the same values as widening its result, or better."""
        if (heads := self.heads()) is not None:
            x = change(heads.x)
            if x.device == heads.x.device and x.dtype == heads.x.dtype:
                return self._view(heads, change)
            if x.device == heads.x.device and x.dtype == torch.float32 and heads.x.itemsize == 2:
                return defer(heads.widened(x.dtype))
        return change(self.evaluate())

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if "copy" in kwargs:
            return self.evaluate().to(*args, **kwargs)
        return self._convert(lambda x: x.to(*args, **kwargs))

    def type_as(self, other: Tensor) -> Any:
        return self._convert(lambda x: x.type_as(other))

    def __mul__(self, factor: Any) -> Any:
        if (heads := self.heads()) is None or type(factor) not in (int, float):
            return self.evaluate() * factor
        return defer(heads._replace(scale=heads.scale * factor))

    def __getitem__(self, index: Any) -> Any:
        heads = self.heads()
        cuts = None if heads is None else _cuts(index, heads.x.ndim)
        if heads is None or cuts is None or heads.head_axis in cuts:
            return self.evaluate()[index]
        if -1 not in cuts:
            return self._view(heads._replace(x=heads.x[index]), lambda x: x[index])
        if len(cuts) > 1 or cuts[-1].step is not None:
            return self.evaluate()[index]
        return Deferred(self.parts, lambda: self.evaluate()[index], self, channels=cuts[-1])

    def float(self) -> Any:
        return self._convert(lambda x: x.float())


def defer(heads: Heads) -> Deferred:
    return Deferred((heads,), lambda: heads.run())


def real(x: Any) -> Any:
    return x.evaluate() if isinstance(x, Deferred) else x


def cat(function: Any, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Flux joins its two streams between their norms and RoPE."""
    if function is not torch.cat or "out" in kwargs:
        return function(type(tensors)([real(x) for x in tensors]), *args, **kwargs)  # type: ignore[call-arg]
    found = [x.heads() if isinstance(x, Deferred) else None for x in tensors]
    parts = tuple([heads for heads in found if heads is not None])
    axis = args[0] if args else kwargs.get("dim", kwargs.get("axis", 0))
    if len(parts) == len(tensors) > 1 and all(h.x.dtype == parts[0].x.dtype for h in parts):
        return Deferred(parts, lambda: torch.cat([h.run() for h in parts], axis), axis=axis)
    return torch.cat([x.for_copying() if isinstance(x, Deferred) else x for x in tensors], axis)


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
