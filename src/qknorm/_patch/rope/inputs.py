"""Made-up arguments for an attention layer, chosen by their names."""

import inspect
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from ..names import CONTEXT, TABLES

_BATCH, _PATCHES = 2, 5
_POSITIONS = re.compile("position_ids|positions|input_pos|cache_position|pos")
_HEADS = re.compile("(n_?|num_)?heads?")
_HEAD_DIM = re.compile("head_(dim|size)|d(im)?_heads?")
_MAY_BE_NONE = re.compile(".*(mask|cache|values?|states|seqlens)")
_OFFSET = re.compile(".*(_pos|offset|start)")


class Guess(NamedTuple):
    """A way to call a layer, which the layer may refuse.

    Attributes:
        tables: They are a "pair" of cos and sin, or one table that is "complex" or "real". "two"
            has one such for each stream, and "by name" one for queries and one for keys.
        axes: A letter or a length for each axis of a table. C is for channels.
        share: How many channels, as a share of a head's. 0 is all of the projection's.
        length: The table covers the "tokens", "both" streams, or the "patches" after a prefix.
        positions: The axes of the positions.
    """

    tables: str
    axes: str = ""
    share: float = 1
    length: str = "tokens"
    positions: str = "BT"


_LEADING = ("BTC", "TC", "T1C", "BT1C", "B1TC")
_TABLES = (
    *(("pair", axes, share) for share in (1, 0.5, 0.25) for axes in _LEADING),
    *(("complex", axes, 0.5) for axes in _LEADING),
    *(("real", axes, share) for share in (2, 1, 0.5) for axes in _LEADING),
    *(("real", f"{axes}22", 0.5) for axes in _LEADING[2:]),
    *(("pair", "BTC", 0), ("pair", "THC", 0.5), ("pair", "BHTC", 0.5), ("real", "HTC", 2)),
    *(("two pairs", "TC", 1), ("two complex", "TC", 0.5), ("complex by name", "B1TC", 0.5)),
)
_GUESSES = [Guess(*x, length) for x, length in product(_TABLES, ("tokens", "both", "patches"))]
_GUESSES.append(Guess("pair", "BTC", positions="BT2"))


def is_linear(module: Any) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


class Inputs:
    """Use it under a fake mode. `function` takes `bound` arguments before the layer's input.

    `like` has the dtype and device to use, and the shape of a norm's weight if there is one.
    """

    def __init__(self, layer: Any, function: Any, bound: int, like: torch.Tensor) -> None:
        self.layer, self.like = layer, like
        parameters = list(inspect.signature(function).parameters.values())[bound:]
        self.parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.table_names = [p.name for p in self.parameters[1:] if TABLES.search(p.name)]
        self.context_names = [p.name for p in self.parameters if CONTEXT.fullmatch(p.name)]
        required = [p.name for p in self.parameters[1:] if p.default is p.empty]
        known = (_POSITIONS.fullmatch, _OFFSET.fullmatch, _MAY_BE_NONE.fullmatch, TABLES.search)
        self.is_complete = all(any(match(name) for match in known) for name in required)
        self.tokens = _PATCHES + (getattr(layer, "num_prefix_tokens", 0) or 1)
        self.batch = () if any(p.name == "cu_seqlens" for p in parameters) else (_BATCH,)
        linears = {name: m for name, m in layer.named_modules() if is_linear(m)}
        self.query = _first(linears, "q", "to_q", "img_attn_q", "")
        self.keys = _first(linears, "add_k", "txt_", "k_", "to_k", "q", "")
        sizes = {name: x for name, x in vars(layer).items() if type(x) is int}
        self.heads = next((x for name, x in sizes.items() if _HEADS.fullmatch(name)), 1)
        is_packed = self.query.out_features == 3 * self.query.in_features
        inner = self.query.out_features // (3 if is_packed else 1)
        widths = [x for name, x in sizes.items() if _HEAD_DIM.fullmatch(name)]
        widths += [n for n in like.shape[-1:] if like.numel() < inner]
        self.width = [*widths, inner // self.heads][0]

    def guesses(self) -> Iterator[Guess]:
        return iter(_GUESSES if self.table_names else [Guess("none")])

    def arguments(self, guess: Guess, has_context: bool) -> dict[str, Any]:
        new, arguments = self.like.new_empty, dict[str, Any]()
        for p in self.parameters:
            if _POSITIONS.fullmatch(p.name):
                arguments[p.name] = new(self._shape(guess.positions, guess), dtype=torch.int64)
            elif p.default is p.empty:
                arguments[p.name] = 0 if _OFFSET.fullmatch(p.name) else None
        arguments[self.parameters[0].name] = new(*self.batch, self.tokens, self.query.in_features)
        for name in self.context_names if has_context else ():
            arguments[name] = new(*self.batch, self.tokens, self.keys.in_features)
        tables = self._tables(guess)
        if len(self.table_names) == 2 and any("sin" in name for name in self.table_names):
            return arguments | dict(zip(self.table_names, tables, strict=True))
        return arguments | dict.fromkeys(self.table_names, tables)

    def _shape(self, axes: str, guess: Guess) -> list[int]:
        heads, width = self.heads, self.width
        tokens = {"tokens": self.tokens, "both": 2 * self.tokens, "patches": _PATCHES}[guess.length]
        sizes = {"B": _BATCH, "T": tokens, "H": heads, "C": int(width * (guess.share or heads))}
        return [sizes[axis] if axis in sizes else int(axis) for axis in axes]

    def _tables(self, guess: Guess) -> Any:
        def for_stream() -> Any:
            dtype = torch.complex64 if "complex" in guess.tables else self.like.dtype
            cos, sin = (
                self.like.new_empty(self._shape(guess.axes, guess), dtype=dtype) for _ in "cs"
            )
            return (cos, sin) if "pair" in guess.tables else cos

        if "by name" in guess.tables:
            return {"query": for_stream(), "key": for_stream()}
        return (for_stream(), for_stream()) if "two" in guess.tables else for_stream()


def _first(linears: Mapping[str, nn.Module], *prefixes: str) -> Any:
    return next(m for prefix in prefixes for name, m in linears.items() if name.startswith(prefix))
