"""The validation of `out=` and of caches: each is writable, and its input or apart from all."""

from types import SimpleNamespace
from typing import NamedTuple, Protocol

import numpy as np

from .._util.values import type_name
from .call import Arrays, Call
from .settings import Array
from .validate import Framework, check_twin

# Whether two strided views overlap is NP-hard. Those that slicing makes need a handful of steps.
_MAX_WORK = 100_000


class Layout(NamedTuple):
    address: int | None  # None for an array without memory, as in a trace
    strides: tuple[int, ...]  # in bytes
    item_size: int
    why_read_only: str | None
    needs_gradient: bool = False


class WritingFramework(Framework, Protocol):
    def layout_of(self, array: Array) -> Layout: ...


def as_pair(out: object) -> Arrays:
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a pair (q_out, k_out), but got {type_name(out)}")
    if len(out) != 2:
        raise ValueError(f"out must be a pair (q_out, k_out), but has length {len(out)}")
    return out[0], out[1]


def check_writes(framework: WritingFramework, call: Call) -> None:
    names, operands, out, cache = call.settings.operand_names(), call.operands, call.out, call.cache
    is_pair = call.settings.has_head_axis and cache is None
    targets: list[tuple[str, Array, str | None]] = []  # each with the input that it may be
    for out_name, y, name, x in zip(
        ("out[0]", "out[1]") if is_pair else ("out",), out or (), names, operands, strict=False
    ):
        if x is not None:
            check_twin(framework, out_name, y, name, x, or_float8=cache is not None)
            targets.append((out_name, y, name))
        elif y is not None:
            raise ValueError(f"{out_name} would have no effect, since {name} is None")
    written = [name for name, *_ in targets] + ["k_cache", "v_cache"]
    others = (
        [(name, x) for name, x in call.named_arrays() if name not in written]
        if out or cache
        else []
    )
    if cache is not None:
        targets += [("k_cache", cache.k_cache, None), ("v_cache", cache.v_cache, None)]

    if targets and any(
        framework.layout_of(x).needs_gradient for x in call.arrays() if x is not None
    ):
        what, remedy = ("qk_norm_into_cache", "") if cache else ("out=", "remove out=, or ")
        raise ValueError(
            f"{what} does not work with autograd, but an argument requires grad: "
            f"{remedy}call under torch.no_grad()"
        )
    for name, y, source in targets:
        layout = framework.layout_of(y)
        if layout.why_read_only:
            raise ValueError(f"{name} is {layout.why_read_only}, but must be writable")
        if 0 in tuple(y.shape):
            continue
        if any(n > 1 and step == 0 for n, step in zip(y.shape, layout.strides, strict=True)):
            raise ValueError(f"{name} is broadcast, but each element needs memory of its own")
        if layout.address is not None:
            _check_apart(framework, name, y, source, others)
        others.append((name, y))


def _check_apart(
    framework: WritingFramework,
    name: str,
    y: Array,
    source: str | None,
    others: list[tuple[str, Array]],
) -> None:
    target = _footprint(framework, y)
    # Two elements that coincide first differ in some axis; shift one of them to index 0 there.
    for axis in range(target.ndim):
        rest = target[(0,) * axis]
        if _overlap(rest[:1], rest[1:]):
            raise ValueError(f"{name} overlaps itself, but each element needs memory of its own")
    for other_name, other in others:
        if framework.layout_of(other).address is None:
            continue
        footprint = _footprint(framework, other)
        in_place = footprint.__array_interface__ == target.__array_interface__
        if not (other_name == source and in_place) and _overlap(target, footprint):
            either = f"either be exactly {source} or " if source else ""
            raise ValueError(
                f"{name} overlaps {other_name}, but must {either}share no memory with the other "
                "arrays"
            )


def _footprint(framework: WritingFramework, array: Array) -> Array:
    """A NumPy view of the same addresses, on whatever device. It must never be read."""
    layout = framework.layout_of(array)
    axes = [(n, step) for n, step in zip(array.shape, layout.strides, strict=True) if n != 1]
    interface = {
        "version": 3,
        "data": (layout.address or 1, True),
        "typestr": f"|V{layout.item_size}",
        "shape": tuple(n for n, _ in axes),
        "strides": tuple(step for _, step in axes),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
