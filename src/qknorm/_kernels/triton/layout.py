"""Where a call's tokens lie, in the one form that the kernels take.

They read rows of adjacent channels, aligned as in a new tensor, along at most three token axes.
Transposed, packed, sliced and broadcast tensors are all like that. Any other is staged through a
copy, so that one binary serves every layout and gives each the same bits.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from torch import Tensor

from ..._spec.call import Cache, Call, Results
from .arguments import Pointers, Strides
from .kinds import Kind, token_shape

Sizes = tuple[int, ...]
_TOKEN_AXES = 3
UNSTRIDED = ("q_weight", "k_weight", "q_bias", "k_bias", "k_scale", "v_scale")
CACHES = ("k_out", "v_out")


class Placement(NamedTuple):
    sizes: Sizes  # outer, middle, and the length of a row
    strides: Pointers  # `Strides` for each that has them
    staged: dict[str, tuple[Sizes, Sizes]]  # the shape and strides of each copy


def placement_of(kind: Kind, call: Call) -> Placement:
    tokens = token_shape(call)
    v, slots, k_cache, v_cache, *scales = call.cache or Cache(None, None, None, None)
    q_out, k_out = call.out or Results(None)
    written = q_out, k_cache if call.cache else k_out
    upstream = call.upstream or Results(None)
    given = Pointers(*call.operands, *upstream, *written, v, slots, v_cache, *scales)
    if call.settings.axes:  # a token's several positions take the place of heads
        given = given._replace(positions=given.positions.movedim(0, -1)[..., None])
    # These are indexed by a token's position or slot, and so have axes of their own.
    indexed = (("cos", "sin") if kind.looks_up() else ()) + (CACHES if call.cache else ())
    strides: dict[str, Sizes] = {}
    dense: dict[str, tuple[Sizes, Sizes]] = {}
    staged = []
    for name, x in given._asdict().items():
        if (entry := kind.entry(name)) is None:
            continue
        trailing = x.shape[-2:] if name == "positions" and call.settings.axes else entry.shape
        shape = tuple(x.shape) if name in UNSTRIDED + indexed else (*tokens, *trailing)
        dense[name] = shape, _dense_strides(shape, kind.channel_step(name))
        strides[name] = dense[name][1]
        if x is not None:  # as a result that is yet to be allocated is
            own = _broadcast_strides(x, shape)
            if _is_readable(kind, name, x, shape, own, strides[name]):
                strides[name] = own
            else:
                staged.append(name)

    by_token = [name for name in strides if name not in UNSTRIDED + indexed]
    axes = _merged(tokens, [strides[name] for name in by_token])
    if len(axes) > _TOKEN_AXES:
        staged += [name for name in by_token if strides[name] != dense[name][1]]
        strides |= {name: dense[name][1] for name in by_token}
        axes = _merged(tokens, [strides[name] for name in by_token])
    axes.sort()  # tiles lie along the longest, where they have the least padding
    padding = _TOKEN_AXES - len(axes)

    def strides_of(name: str) -> Strides | None:
        if name not in strides or name in UNSTRIDED:
            return None
        if name in indexed:
            own = strides[name][:-1] if name in CACHES else (strides[name][0], 0)
            return Strides._make((0,) * (len(Strides._fields) - len(own)) + own)
        own = strides[name]
        head = own[-2] if len(own) == len(tokens) + 2 else 0
        return Strides._make([0] * padding + [own[axis] for _, axis in axes] + [head])

    if call.settings.axes:  # a copy is made of them as they came
        shape, own = dense["positions"]
        dense["positions"] = (shape[-2], *shape[:-2]), (own[-2], *own[:-2])
    return Placement(
        (1,) * padding + tuple(size for size, _ in axes),
        Pointers(*map(strides_of, Pointers._fields)),
        {name: dense[name] for name in staged},
    )


def _dense_strides(shape: Sizes, step: int) -> Sizes:
    """Here and below, an axis of length 1 has the stride 0."""
    return tuple(step * prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape))


def _broadcast_strides(x: Tensor, shape: Sizes) -> Sizes:
    own = tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return (0,) * (len(shape) - len(own)) + own


def _is_readable(kind: Kind, name: str, x: Tensor, shape: Sizes, own: Sizes, dense: Sizes) -> bool:
    if name in ("positions", "slots"):
        return x.data_ptr() % x.itemsize == 0
    fixed = len(shape) if name in UNSTRIDED else 1  # the axes whose strides are compiled in
    alignment = kind.alignment(name)
    return (
        own[-fixed:] == dense[-fixed:]
        and x.data_ptr() % (alignment * x.itemsize) == 0
        and all(stride % alignment == 0 for stride in own[:-1])
    )


def _merged(tokens: Sizes, strides: Iterable[Sizes]) -> list[tuple[int, int]]:
    """The size and the innermost axis of each run of token axes that all arrays cross evenly."""
    axes: list[tuple[int, int]] = []
    for axis, size in enumerate(tokens):
        if size == 1:
            continue
        if axes and all(own[axes[-1][1]] == own[axis] * size for own in strides):
            size *= axes.pop()[0]
        axes.append((size, axis))
    return axes
