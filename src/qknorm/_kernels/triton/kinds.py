"""A kind of call: all that decides which binaries run it. Nothing here needs Triton."""

from functools import cache
from math import gcd, prod
from typing import NamedTuple

import torch

from ..._spec.call import Call, Operands, Settings, Wanted

VECTOR_BYTES = 16


class Entry(NamedTuple):
    """An operand's dtype, and its shape without the token axes."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Kind(NamedTuple):
    """A call without its tokens, its strides, its addresses and the values of its numbers."""

    device: torch.device
    settings: Settings  # with numbers that serve for the self-test
    entries: Operands  # an `Entry` or None for each
    table_step: int
    wanted: Wanted | None
    slots: Entry | None  # of a cache

    def looks_up(self) -> bool:
        return self.entries.positions is not None and self.entries.cos is not None

    def table_per_head(self) -> bool:
        return self.entries.cos is not None and prod(self.entries.cos.shape[:-1]) > 1

    def entry(self, pointer: str) -> Entry | None:
        """Of a field of `Pointers`, or None if the kernels do not touch it."""
        if pointer in ("v", "slots", "v_out"):
            keys = self.slots and self.entry("k")
            return keys and (self.slots if pointer == "slots" else keys)
        side, _, part = pointer.partition("_")
        if side in ("q", "k"):
            x = getattr(self.entries, side)
            if x is None or 0 in x.shape or (self.wanted and not getattr(self.wanted, side)):
                return None
            if part in ("dy", "out"):
                return x if part == "out" or self.wanted else None
        return getattr(self.entries, pointer)

    def channel_step(self, pointer: str) -> int:
        return self.table_step if pointer in ("cos", "sin") else 1

    def alignment(self, pointer: str) -> int:
        """The elements that must divide the address of each row, as they do in a new tensor."""
        entry = self.entry(pointer)
        if entry is None or pointer in ("positions", "slots") or self.channel_step(pointer) != 1:
            return 1
        row = entry.shape[-1] if pointer in ("cos", "sin") else self.entries.q.shape[-1]
        return gcd(row, VECTOR_BYTES // entry.dtype.itemsize)


def token_shape(call: Call) -> tuple[int, ...]:
    return tuple(call.operands.q.shape[: -2 if call.settings.has_head_axis else -1])


def kind_of(call: Call) -> Kind:
    settings, operands, axes = call.settings, call.operands, len(token_shape(call))
    table_start = -2 if operands.cos is not None and operands.cos.ndim == operands.q.ndim else -1
    starts = {"q": axes, "k": axes, "positions": axes, "cos": table_start, "sin": table_start}
    entries = [
        None if x is None else Entry(x.dtype, tuple(x.shape[starts.get(name, 0) :]))
        for name, x in operands._asdict().items()
    ]
    # Models with interleaved pairs keep each angle twice in a row, and pass every other entry.
    table = operands.cos, operands.sin
    doubled = all(x is not None and x.shape[-1] > 1 and x.stride(-1) == 2 for x in table)
    # So large an eps keeps even a head of two channels well conditioned.
    usual = settings._replace(
        eps=0.25,
        weight_offset=1.0,
        base=0.5 if settings.base < 1 else 1e4,
        factor=2.0,
        query_scale=0.75,
        magnitude=1.0 if settings.magnitude == 1 else 1.25,
        frequencies=settings.frequencies and _example_frequencies(len(settings.frequencies)),
    )
    slots = call.cache and Entry(call.cache.slots.dtype, ())
    return Kind(
        operands.q.device, usual, Operands(*entries), 2 if doubled else 1, call.wanted, slots
    )


@cache
def _example_frequencies(pairs: int) -> tuple[float, ...]:
    return tuple(1 / (1 + i) for i in range(pairs))
