"""Writing into views of a larger tensor from compiled code, where PyTorch would lose their offsets.

Inductor drops the symbolic offset of a view that a custom operator changes. So the operator gets
the view's base, which is called its pool here, and the view's place in that as numbers.

Inputs of a graph that interleave in memory, such as the halves of `pool.unbind(1)`, are made again
from their pool, at the offsets of the first call. Nothing guards those offsets, so this does.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import private
from .private import FakeTensor, FunctionalTensor, run_while_compiling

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
            comptime(_guard_offsets)
    return _none_refused()


@run_while_compiling
def _none_refused() -> bool:
    refused = any(_refusals)
    _refusals.clear()
    return not refused


def _guard_offsets(context: Any) -> None:
    x = context.get_local("x").as_fake()
    inputs = [
        tracked
        for tracked in x.fake_mode.shape_env.tracked_fakes
        if isinstance(tracked.fake, FakeTensor)
        and tracked.fake.untyped_storage() is x.untyped_storage()
    ]
    found = private.overlapping([tracked.fake for tracked in inputs], symbolic=True)
    views = {inputs[i].source: inputs[i].fake for i in found}
    # Views that were made in inference mode have no base. PyTorch makes one up, unless its size is
    # symbolic.
    if views and not any(private.is_view(view) for view in views.values()):
        _refusals.append(any(type(n) is not int for view in views.values() for n in view.shape))
    for source, view in views.items():
        offset = private.PropertySource(source, private.TensorProperty.STORAGE_OFFSET)
        private.install_guard(offset.make_guard(private.GuardBuilder.EQUALS_MATCH))
        # The compiler's caches go by the graph, so that must differ with the offset too.
        label = f"at offset {int(view.storage_offset())}"
        context.graph().call_function(private.traced_assert, (True, label))
