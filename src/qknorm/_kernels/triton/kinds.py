"""A kind of call: all that decides which binaries run it. Nothing here needs Triton."""

from functools import cache
from math import gcd, prod
from typing import NamedTuple

import torch

from ..._spec.call import Cache, CacheSettings, Call, Operands, Settings, Wanted

VECTOR_BYTES = 16


class Entry(NamedTuple):
    """An array's dtype, and its shape without the axes of tokens or slots."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Kind(NamedTuple):
    """A call without its tokens, its strides, its addresses and the values of its numbers."""

    device: torch.device
    settings: Settings  # with numbers that serve for the self-test
    entries: Operands  # an `Entry` or None for each
    table_step: int
    out_dtype: torch.dtype  # of the queries
    wanted: Wanted | None
    cache: Cache | None  # of entries too
    cache_settings: CacheSettings

    def entry(self, pointer: str) -> Entry | None:
        """Of a field of `Pointers`, or None if the kernels do not touch it."""
        known = self.entries._asdict() | (self.cache._asdict() if self.cache else {})
        side, _, part = pointer.partition("_")
        if side in ("q", "k", "v"):
            x = known.get(side)
            if x is None or 0 in x.shape or (self.wanted and not getattr(self.wanted, side)):
                return None
            if part == "dy":
                return x if self.wanted else None
            if part == "out":
                return known.get(f"{side}_cache", x._replace(dtype=self.out_dtype))
        return known.get(pointer)

    def sides(self) -> list[str]:
        return [side for side in "qkv" if self.entry(side)]

    def settings_of(self, side: str) -> Settings:
        return self.cache_settings.of_values() if side == "v" else self.settings

    def heads_and_dim(self, side: str) -> tuple[int, int]:
        *heads, dim = (self.entry(side) or self.entries.q).shape
        return prod(heads), dim

    def is_per_head(self, pointer: str) -> bool:
        """Whether heads differ in a weight, a bias, a table or a scale."""
        shape = getattr(self.entry(pointer), "shape", ())
        if pointer.endswith(("weight", "bias")):
            return prod(shape) > self.entries.q.shape[-1]
        return prod(shape if pointer.endswith("scale") else shape[:-1]) > 1

    def looks_up(self) -> bool:
        return self.entries.positions is not None and self.entries.cos is not None

    def computes_angles(self) -> bool:
        return self.entries.positions is not None and self.entries.cos is None

    def has_full_table(self) -> bool:
        return bool(self.entries.cos) and self.entries.cos.shape[-1] == self.settings.rotary_dim

    def summed_parameters(self) -> list[str]:
        """The weights and biases whose gradients are added up from partial sums."""
        names = [name for name in Wanted._fields[2:] if getattr(self.wanted, name, False)]
        return [name for name in names if 0 not in getattr(self.entries, name).shape]

    def channel_step(self, pointer: str) -> int:
        return self.table_step if pointer in ("cos", "sin") else 1

    def alignment(self, pointer: str) -> int:
        """The elements that must divide the address of each row, as they do in a new tensor.

        It is no more for a float8 result than for its input, so that both have one layout.
        """
        entry = self.entry(pointer)
        is_scalar = pointer in ("positions", "slots", "k_scale", "v_scale")
        if entry is None or is_scalar or self.channel_step(pointer) != 1:
            return 1
        row = entry.shape[-1] if pointer in ("cos", "sin") else self.heads_and_dim(pointer[0])[1]
        size = entry.dtype.itemsize
        return gcd(row, VECTOR_BYTES // (size if size > 1 else self.entries.q.dtype.itemsize))


def token_shape(call: Call) -> tuple[int, ...]:
    return tuple(call.operands.q.shape[: -2 if call.settings.has_head_axis else -1])


def kind_of(call: Call) -> Kind:
    settings, operands, axes = call.settings, call.operands, len(token_shape(call))
    table_start = -2 if operands.cos is not None and operands.cos.ndim == operands.q.ndim else -1
    starts = dict.fromkeys(("q", "k", "v", "slots"), axes) | {"positions": axes + 1}
    starts |= {"cos": table_start, "sin": table_start, "k_cache": -2, "v_cache": -2}

    def entry(name: str, x: torch.Tensor | None) -> Entry | None:
        return None if x is None else Entry(x.dtype, tuple(x.shape[starts.get(name, 0) :]))

    # A complex table's parts, and half of a table with each angle twice in a row, lie so.
    is_half = operands.cos is not None and 1 < operands.cos.shape[-1] < settings.rotary_dim
    is_spaced = is_half and operands.cos.stride(-1) == operands.sin.stride(-1) == 2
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
    return Kind(
        operands.q.device,
        usual,
        Operands(*map(entry, Operands._fields, operands)),
        2 if is_spaced else 1,
        (call.out or operands).q.dtype,
        call.wanted,
        call.cache and Cache(*map(entry, Cache._fields, call.cache)),
        call.cache_settings._replace(k_scale=0.3, v_scale=0.7, v_eps=0.25),
    )


@cache
def _example_frequencies(pairs: int) -> tuple[float, ...]:
    return tuple(1 / (1 + i) for i in range(pairs))
