"""Finding the rotation that a model's RoPE function does, by trying it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from .._frontends.torch.private import tree_map_only
from .._op import qk_norm
from .deferred import Deferred
from .replica import agree, output_and_gradients, outputs, random
from .rotation import RopeCall, Rotation

_TOLERANCE = 1e-5


def find_rotation(call: RopeCall) -> Rotation | None:
    """The function gets random heads and tables, shaped like those of `call`."""
    tables = call.tables
    if len(tables) not in (1, 2) or len(call.heads) > 2:
        return None
    if {x.ndim for x in call.heads} not in ({3}, {4}):
        return None
    heads = [random(*x.shape).requires_grad_() for x in call.heads]
    for columns in ("once",) if tables[0].is_complex() else ("halves", "neighbours", "once"):
        try:
            paired = [_random_table(table, columns, 2 // len(tables)) for table in tables]
            own = partial(_call_with, call, heads, paired)
            expected = output_and_gradients(own, heads)
        except Exception:  # an odd width, or a function that wants something else
            continue
        for rotation in _candidates(columns, heads, paired):
            run = partial(_rotate, rotation, heads, paired)
            if agree([outputs(run())], expected[:1], _TOLERANCE) and agree(
                output_and_gradients(run, heads), expected, _TOLERANCE
            ):
                return _with_dtype(rotation, call, heads, paired)
    return None


def _random_table(like: Tensor, columns: str, per_table: int) -> Tensor:
    *leading, width = like.shape
    if like.is_complex():
        return torch.view_as_complex(random(*like.shape, 2))
    if columns == "once":
        return random(*like.shape)
    angles = random(*leading, per_table, width // per_table // 2)
    return torch.stack([angles, angles], -2 if columns == "halves" else -1).reshape(like.shape)


def _call_with(call: RopeCall, heads: Sequence[Tensor], tables: Sequence[Tensor]) -> Any:
    new = {id(x): y for x, y in zip(call.heads + call.tables, [*heads, *tables], strict=True)}
    kinds = (Tensor, Deferred)
    args, kwargs = tree_map_only(kinds, lambda x: new[id(x)], (call.args, call.kwargs))
    result = call.function(*args, **kwargs)
    results = [result] if len(heads) == 1 else result
    if [y.shape for y in results] != [x.shape for x in heads]:
        raise ValueError("the results are not shaped like the heads")
    return results


def _candidates(columns: Any, heads: list[Tensor], tables: list[Tensor]) -> Iterator[Rotation]:
    sizes, rank = tables[0].shape[:-1], heads[0].ndim
    orders: Any = ("complex",) if tables[0].is_complex() else ("cos, sin", "sin, cos")
    all_rows: Any = ("all", "prefix", "last", "first")
    for backwards, order, rows, head_axis, interleaved, is_partial in product(
        (False, True), orders, all_rows, (-3, -2), (False, True), (False, True)
    ):
        letters = ("BHT" if head_axis == -3 else "BTH")[4 - rank :]
        for chosen in combinations(letters, sum(size != 1 for size in sizes)):
            left = iter(chosen)
            axes = "".join("1" if size == 1 else next(left) for size in sizes)
            rotation = Rotation(
                order, columns, interleaved, backwards, axes, rows, head_axis, is_partial
            )
            if "T" not in axes or not rotation.fits(heads, tables):
                continue
            if rows == "all" or any(
                x.shape[rotation.token_axis] != sizes[axes.index("T")] for x in heads
            ):
                yield rotation


def _rotate(rotation: Rotation, heads: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
    results = []
    for x in heads:
        x = x.transpose(rotation.head_axis, -2)
        rope = rotation.table(*rotation.cos_sin(tables, x, x.shape[-3]), x)
        results.append(qk_norm(x, None, rope=rope, norm=None)[0].transpose(rotation.head_axis, -2))
    return results


def _with_dtype(
    rotation: Rotation, call: RopeCall, heads: list[Tensor], tables: list[Tensor]
) -> Rotation | None:
    def dtype_for(tables: list[Tensor]) -> torch.dtype:
        return _call_with(call, [x.bfloat16() for x in heads], tables)[0].dtype

    try:
        if dtype_for(tables) == torch.bfloat16:
            return rotation
    except RuntimeError:  # it does not run in bfloat16, so nothing can depend on it
        return rotation
    narrow = [x if x.is_complex() else x.bfloat16() for x in tables]
    follows_tables = rotation.order == "complex" or dtype_for(narrow) == torch.bfloat16
    return replace(rotation, widens=True) if follows_tables else None
