"""Writing into views of a larger tensor from compiled code, where PyTorch would lose their offsets.

Inductor drops the symbolic offset of a view that a custom operator changes. So the operator gets
the view's base, which is called its pool here, and the view's place in that as numbers.

Inputs of a graph that interleave in memory, such as the halves of `pool.unbind(1)`, are made again
from their pool, at the offsets of the first call. Nothing guards those offsets, so this does.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from . import private
from .private import FakeTensor, FunctionalTensor, run_while_compiling

# Inductor can lose a symbolic size of inputs that it makes again from their pool.
LOSES_SIZES = torch.__version__ < "2.13"

_refusals: list[bool] = []  # TorchDynamo traces on one thread at a time


def pool_and_place(view: Tensor) -> tuple[Tensor, list[int]]:
    """The place is the view's sizes, strides and offset, or empty if it is its own pool."""
    pool = private.base_of(view) if isinstance(view, FunctionalTensor) else None
    if pool is None:
        return view, []
    return pool, [*view.shape, *view.stride(), view.storage_offset() - pool.storage_offset()]


def view_at(pool: Tensor, place: Sequence[int]) -> Tensor:
    if not place:
        return pool
    n = len(place) // 2
    return pool.as_strided(place[:n], place[n:-1], pool.storage_offset() + place[-1])


def can_compile_writes(written: Sequence[Tensor | None]) -> bool:
    """While TorchDynamo traces. It makes sure that the graph is run on these offsets alone."""
    from torch._dynamo.comptime import comptime  # which has been loaded by now

    for x in written:
        if x is not None:
            comptime(_examine)
    return _none_refused()


@run_while_compiling
def _none_refused() -> bool:
    refused = any(_refusals)
    _refusals.clear()
    return not refused


def _overlapping(x: Any, used: Collection[Any] = ()) -> dict[Any, Tensor]:
    """By their sources, the inputs on the storage of `x` that overlap another.

    TorchDynamo tracks each view's base too. That counts only if its source is `used` as an input.
    """
    inputs = [
        tracked
        for tracked in x.fake_mode.shape_env.tracked_fakes
        if isinstance(tracked.fake, FakeTensor)
        and tracked.fake.untyped_storage() is x.untyped_storage()
        and (tracked.source in used or getattr(tracked.source, "member", None) != "_base")
    ]
    found = private.overlapping([tracked.fake for tracked in inputs], symbolic=True)
    return {inputs[i].source: inputs[i].fake for i in found}


def _examine(context: Any) -> None:
    x = context.get_local("x").as_fake()
    views = _overlapping(x).values()
    # Views that were made in inference mode have no base. PyTorch makes one up, unless its size is
    # symbolic.
    if LOSES_SIZES or all(private.base_of(view) is None for view in views):
        _refusals.append(any(type(n) is not int for view in views for n in view.shape))
    private.translator_of(context).output.add_graph_finalizer(partial(_guard_offsets, x))


def _guard_offsets(x: Tensor, module: GraphModule) -> None:
    """Once the graph is whole, since an input may first be used after the write."""
    graph = module.graph
    used = {node.meta["grapharg"].source for node in graph.find_nodes(op="placeholder")}
    for source, view in _overlapping(x, used).items():
        offset = private.PropertySource(source, private.TensorProperty.STORAGE_OFFSET)
        private.install_guard(offset.make_guard(private.GuardBuilder.EQUALS_MATCH))
        # The compiler's caches go by the graph, so that must differ with the offset and the base.
        base = private.base_of(view)
        pool = None if base is None else (base.shape, base.stride())
        label = f"at offset {int(view.storage_offset())} of {pool}"
        with graph.inserting_before(graph.output_node()):
            graph.call_function(private.traced_assert, (True, label))
    module.recompile()
