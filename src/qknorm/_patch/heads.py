"""A norm and a rotation that are yet to run, and the call of the op that runs them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._frontends.torch.tensors import for_input
from .._op import qk_norm, rms_norm
from .._spec.settings import FullTable, Norm, RopeTable


class Result(NamedTuple):
    """What the model's own code would return."""

    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # of its axes in memory, unless it is contiguous
    keeps_input: bool = False  # for the backward pass, which then fails if that is written to

    def fits(self, y: Tensor) -> bool:
        ordered = y if self.order is None else y.permute(self.order)
        return y.dtype is self.dtype and ordered.is_contiguous()

    def conformed(self, y: Tensor) -> Tensor:
        return y if self.fits(y) else self.empty(y).copy_(y)

    def empty(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x.new_empty(x.shape, dtype=self.dtype)
        return torch.empty_permuted(x.shape, self.order, dtype=self.dtype, device=x.device)


class Formula(NamedTuple):
    norms: Mapping[tuple[bool, bool], Norm]  # by whether it spans heads, and follows RoPE
    size: int  # how many values are normalised together


class Rotation(NamedTuple):
    """`cos` and `sin` broadcast against the heads, but for their last axis.

    Attributes:
        width: How many leading channels rotate. The tables have as many entries, or half of that.
        blocks: Into how many equal parts the last axis falls, each rotated by itself. With more
            than one, the tables have an axis for them before their last.
        head_axis: A negative axis along which the tables are broadcast, if there is one.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool
    width: int
    blocks: int
    head_axis: int | None


class Heads:
    """The norm of `x`, times `scale`. `x` may be another view than the one that the norm got.

    `head_axis` is negative, or None if the norm and its weights span the last axis alone.
    """

    __slots__ = ("bias", "formula", "head_axis", "scale", "weight", "x")

    def __init__(
        self, x: Tensor, formula: Any, weight: Any, bias: Any, head_axis: Any, scale: float = 1.0
    ) -> None:
        self.x, self.formula, self.weight, self.bias = x, formula, weight, bias
        self.head_axis, self.scale = head_axis, scale

    def on(self, x: Tensor, head_axis: int | None) -> "Heads":
        return Heads(x, self.formula, self.weight, self.bias, head_axis, self.scale)

    def on_copy(self, result: Result) -> "Heads":
        """For inputs that may be written to, which the op keeps for the backward pass."""
        tensors = (self.x, self.weight, self.bias)
        if not (
            torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        ):
            return self
        weight, bias = [x if x is None else x.clone() for x in tensors[1:]]
        x = self.x if result.keeps_input else self.x.clone()
        return Heads(x, self.formula, weight, bias, self.head_axis, self.scale)

    def reshaped(self, x: Tensor) -> "Heads | None":
        """None if the op could not tell from `x` which values go together."""
        if self.head_axis is not None:
            is_same = self.head_axis == -2 and x.shape[-2:] == self.x.shape[-2:]
            return self.on(x, -2) if is_same else None
        if x.ndim > 0 and x.shape[-1] == self.formula.size:
            return self.on(x, None)
        if x.ndim > 1 and x.shape[-2] * x.shape[-1] == self.formula.size:
            return self.on(x, -2)
        return None

    def pairs_with(self, k: "Heads", head_axis: int | None) -> bool:
        """Whether one call can do both."""
        q_shape, k_shape = [*self.x.shape], [*k.x.shape]
        if head_axis is None or len(q_shape) != len(k_shape):
            return False
        q_shape[head_axis] = k_shape[head_axis] = 1
        return (
            q_shape == k_shape
            and k.scale == 1
            and k.x.dtype is self.x.dtype
            and k.head_axis in (None, head_axis)
            and self.formula.norms is k.formula.norms
            and (self.formula.size == q_shape[-1]) == (k.formula.size == q_shape[-1])
        )


def run(
    heads: Sequence[Heads],
    result: Result,
    rotation: Rotation | None = None,
    after_rope: bool = False,
) -> list[Tensor]:
    """One call of the op, for queries alone or with their keys. The caller conforms the results."""
    q, k = heads[0], heads[1] if len(heads) == 2 else None
    x, axis, blocks, rope = q.x, q.head_axis, 1, None
    dtype = x.dtype
    # Under autocast, the attention call narrows the results again. So their input may stay narrow.
    if dtype is not result.dtype and (
        rotation is None or x.is_meta or not torch.is_autocast_enabled(x.device.type)
    ):
        x = x.to(dtype := torch.promote_types(dtype, result.dtype))
    if rotation is not None:
        axis, blocks = axis or rotation.head_axis, rotation.blocks
    elif axis is None and (norm := q.formula.norms[False, False]).kind == "rms" and q.scale == 1:
        return [_rms_norm(x, _operand(q.weight, x), norm, result.order)]
    x = _with_head_axis(x, axis, blocks)
    if rotation is not None:
        rope = _table(rotation, x, axis)
    ys = qk_norm(
        x,
        k and _with_head_axis(k.x if k.x.dtype is dtype else k.x.to(dtype), axis, blocks),
        _operand(q.weight, x),
        k and _operand(k.weight, x),
        rope=rope,
        query_scale=q.scale,
        norm=q.formula and q.formula.norms[bool(q.formula.size != x.shape[-1]), after_rope],
        q_bias=_operand(q.bias, x),
        k_bias=k and _operand(k.bias, x),
    )
    if axis is None or blocks > 1 or q.x.ndim < 3:
        return [y.view(h.x.shape) for y, h in zip(ys, heads, strict=False)]
    return [y if axis == -2 else y.transpose(axis, -2) for y in ys[: len(heads)]]


def rope_table(cos: Any, sin: Any, interleaved: bool, width: int) -> RopeTable:
    cls = FullTable if cos.shape[-1] == width else RopeTable
    if is_dynamo_compiling():
        return cls(cos=cos, sin=sin, rotary_dim=width, interleaved=interleaved)
    table = object.__new__(cls)  # a decode step would notice the checks of its constructor
    table.__dict__.update(cos=cos, sin=sin, rotary_dim=width, interleaved=interleaved)
    return table


def _rms_norm(x: Tensor, weight: Tensor | None, norm: Norm, order: Any) -> Tensor:
    """Heads that are a transposed view are read, and written, in the order of their memory."""
    if order is None or order[-1] != len(order) - 1:
        return rms_norm(x, weight, eps=norm.eps, weight_offset=norm.weight_offset)
    y = rms_norm(x.permute(order), weight, eps=norm.eps, weight_offset=norm.weight_offset)
    return y.permute([order.index(axis) for axis in range(len(order))])


def _operand(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return weight if weight is None or weight.dtype is x.dtype else for_input(weight, x)


def _with_head_axis(x: Tensor, axis: int | None, blocks: int) -> Tensor:
    """As the op takes it: `[..., T, H, d]`."""
    if axis is None or blocks > 1:
        x = x.unflatten(-1, (blocks, -1))
    elif axis != -2:
        x = x.transpose(axis, -2)
    return x if x.ndim > 2 else x[None]


def _table(rotation: Rotation, x: Tensor, axis: int | None) -> RopeTable:
    cos, sin, interleaved, width, blocks, _ = rotation
    if (shape := cos.shape) != sin.shape:
        cos, sin = torch.broadcast_tensors(cos, sin)
        shape = cos.shape
    if blocks == 1 and (axis is None or len(shape) < 3 or shape[axis] != 1 or shape[-2] != 1):
        cos, sin = _with_head_axis(cos, axis, 1), _with_head_axis(sin, axis, 1)
    if cos.ndim < 3 or cos.shape[-3] != x.shape[-3]:
        sizes = (*cos.shape[:-3], x.shape[-3], *cos.shape[-2:])
        cos, sin = cos.expand(sizes), sin.expand(sizes)
    return rope_table(_operand(cos, x), _operand(sin, x), interleaved, width)
