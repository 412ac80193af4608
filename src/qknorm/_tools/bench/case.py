"""A case is an input to time, and a contender is one way to compute it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..._spec.presets import preset
from .forms import FORMS, Form


@dataclass(frozen=True)
class Case:
    """The op's modes are "forward", "out" (with `out=`), "backward", "train" (both passes), and
    "graph" (in place, in a CUDA graph)."""

    model: str
    dtype: str
    modes: tuple[str, ...]
    tokens: int = 1
    batch: int = 1
    op: str = "qk_norm"
    framework: str = "torch"
    device: str = "cpu"
    size: int = 0  # what `sized` was given

    @property
    def form(self) -> Form:
        form = FORMS[self.model]
        return replace(form, rope=None, query_scale=1.0) if self.op == "rms_norm" else form

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of q and k, or of the x of `rms_norm`."""
        form, tokens = self.form, (self.batch, self.tokens)
        if self.op == "rms_norm":
            return [(*tokens, preset(self.model)[0].embed_dim)]
        return [(*tokens, n, form.head_dim) for n in (form.heads, form.kv_heads)]

    @property
    def bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * getattr(torch, self.dtype).itemsize

    def sized(self, size: int) -> "Case":
        """With the fewest tokens that have `size` bytes."""
        return replace(self, tokens=-(-size * self.tokens // self.bytes), size=size)

    def __str__(self) -> str:
        return f"{self.op} {self.model} {self.batch}x{self.tokens} {self.dtype}"


class Contender(NamedTuple):
    """Of several with one name and mode, the fastest counts."""

    name: str
    mode: str
    run: Callable[[], Any]
    # Turns what `run` gives into the outputs, then the gradients. None if it is not the op's.
    results: Callable[[Any], Sequence[Any]] | None = list
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    calls: float = 1  # how many times one `run` does the case's work
    figures: Mapping[str, float] = {}  # other than times
    reset: Callable[[], object] = lambda: None  # undoes what it wrote in place


class Unavailable(Exception):
    """A contender cannot run this case. The message says why."""
