"""Arguments for the replica of an attention layer, chosen by their names."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._frontends.torch.private import tree_map_only
from .names import CONTEXT, TABLES
from .replica import integers, is_linear, random, replica

_BATCH, _PATCHES = 2, 5


class Guess(NamedTuple):
    """A way to call a layer, which the layer may refuse.

    Attributes:
        form: Of made-up tables: "pair", "complex" or "joined" (cos and sin side by side), with
            "two" for one for each stream. "own" takes them from the model's rotary module.
        axes: For made-up tables, a letter for each axis but the last. Otherwise the shape of the
            positions, where a digit is itself.
        length: The table covers the "tokens", "both" streams, or the "patches" after a prefix.
        share: The table's width, as a share of the head's. 0 is the whole projection.
        mask: For a layer that needs one: "ones" is `[B, T]`, and "counts" its running sum from 0.
    """

    has_context: bool
    form: str
    axes: str = ""
    length: str = "tokens"
    share: float = 1.0
    mask: str | None = None

    @property
    def is_made_up(self) -> bool:
        return self.form not in ("own", "none")


_POSITIONS = ("BT", "2BT", "3BT", "4BT", "T2", "T3", "BT2", "BT3")
_TABLES = (
    *(("pair", x, share) for x in ("T", "BT", "T1", "BT1", "B1T") for share in (1, 0.5)),
    ("pair", "BT", 0),
    *(("complex", x, 0.5) for x in ("T", "BT", "B1T")),
    ("pair", "TH", 0.5),
    ("two pairs", "T", 1),
    ("two complex", "T", 0.5),
    *(("joined", x, 2) for x in ("T", "BT", "HT", "B1T")),
)
_LENGTHS = ("tokens", "both", "patches")
_OWN = [Guess(True, "own", *x) for x in product(_POSITIONS, _LENGTHS[:2])]
_MADE_UP = [
    Guess(has_context, form, axes, length, share)
    for has_context, length, (form, axes, share) in product((True, False), _LENGTHS, _TABLES)
]
_MASKS = (None, "ones", "counts")
_NO_TABLES = [Guess(True, "none"), Guess(False, "none")]


class Inputs:
    def __init__(self, layer: Any, function: Callable[..., Any], rotaries: Sequence[Any]) -> None:
        """`function` is bound to `layer`, which is a replica."""
        parameters = inspect.signature(function).parameters
        self.layer, self.rotaries = layer, [replica(rotary) for rotary in rotaries]
        self.table_names = [name for name in parameters if TABLES.search(name)]
        self.takes_mask = "attention_mask" in parameters
        self.tokens = _PATCHES + (getattr(layer, "num_prefix_tokens", 0) or 1)
        linears = {name: m for name, m in layer.named_modules() if is_linear(m)}
        self.query = _first(linears, "q", "to_q", "img_attn_q", "")
        keys = _first(linears, "add_k", "txt_", "k_", "to_k", "q", "")
        self.batch = () if "cu_seqlens" in parameters else (_BATCH,)
        self.x = random(*self.batch, self.tokens, self.query.in_features).requires_grad_()
        context = random(*self.batch, self.tokens, keys.in_features).requires_grad_()
        self.contexts = {name: context for name in parameters if CONTEXT.fullmatch(name)}
        known = {
            next(iter(parameters)): self.x,
            "position_ids": integers(100, _BATCH, self.tokens),
            "cu_seqlens": torch.tensor([0, self.tokens]),
            "shared_kv_states": defaultdict(self._shared_keys_and_values),
        }
        if_required = {"start_pos": 0, "mask": torch.eye(self.tokens, dtype=torch.bool)}
        self.arguments = {
            name: known.get(name, if_required.get(name))
            for name, p in parameters.items()
            if name in known
            or (p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        }

    def guesses(self) -> Iterator[list[Guess]]:
        """Groups of them, the most telling first."""
        groups = [_OWN, _MADE_UP] if self.table_names else [_NO_TABLES]
        for guesses, mask in product(groups, _MASKS if self.takes_mask else [None]):
            yield [guess._replace(mask=mask) for guess in guesses]

    def calls(self, guess: Guess) -> Iterator[dict[str, Any]]:
        arguments = self.arguments | (self.contexts if guess.has_context else {})
        if guess.mask is not None:
            ones, counts = torch.ones(self.tokens, dtype=torch.bool), torch.arange(self.tokens + 1)
            arguments["attention_mask"] = (ones if guess.mask == "ones" else counts).repeat(
                _BATCH, 1
            )
        if guess.form == "none":
            yield arguments
            return
        tokens = {"tokens": self.tokens, "both": 2 * self.tokens, "patches": _PATCHES}[guess.length]
        sizes = {"B": _BATCH, "T": tokens, "H": self._heads()}
        shape = [sizes.get(axis) or int(axis) for axis in guess.axes]
        for tables in self._own(shape) if guess.form == "own" else self._made_up(guess, shape):
            if len(self.table_names) == 2 and self.table_names[1].endswith("sin"):
                if isinstance(tables, tuple):
                    yield arguments | dict(zip(self.table_names, tables, strict=False))
            else:
                yield arguments | dict.fromkeys(self.table_names, tables)

    def at_other_positions(self, arguments: dict[str, Any]) -> dict[str, Any]:
        names = {*self.table_names, "position_ids"} & arguments.keys()
        return arguments | tree_map_only(
            Tensor, lambda x: 2 * x + 1, {n: arguments[n] for n in names}
        )

    def _heads(self) -> int:
        counts = (getattr(self.layer, name, None) for name in ("heads", "num_heads", "n_head"))
        return next((count for count in counts if isinstance(count, int)), 1)

    def _head_dim(self) -> int:
        if isinstance(size := getattr(self.layer, "head_dim", None), int):
            return size
        is_packed = self.query.out_features == 3 * self.query.in_features
        return self.query.out_features // (3 if is_packed else 1) // self._heads()

    def _shared_keys_and_values(self) -> tuple[Tensor, ...]:
        heads = self.query.out_features // self.layer.head_dim // self.layer.num_key_value_groups
        return tuple(random(2, _BATCH, heads, self.tokens, self.layer.head_dim))

    def _own(self, shape: list[int]) -> list[Any]:
        found = []
        for rotary in self.rotaries:
            by_type = "layer_type" in inspect.signature(rotary.forward).parameters
            for kind in dict.fromkeys(
                getattr(rotary, "layer_types", [None]) if by_type else [None]
            ):
                with suppress(Exception), torch.no_grad():
                    options = {} if kind is None else {"layer_type": kind}
                    found.append(rotary.forward(self.x, integers(1000, *shape), **options))
        return found

    def _made_up(self, guess: Guess, shape: list[int]) -> list[Any]:
        width = int(self._head_dim() * (guess.share or self._heads()))

        def table() -> Tensor:
            if "complex" in guess.form:
                return torch.view_as_complex(random(*shape, width, 2))
            return random(*shape, 1).repeat(*[1] * len(shape), width)  # paired in every way

        def for_stream() -> Any:
            return (table(), table()) if "pair" in guess.form else table()

        return [(for_stream(), for_stream()) if "two" in guess.form else for_stream()]


def _first(linears: Mapping[str, nn.Module], *prefixes: str) -> Any:
    return next(m for prefix in prefixes for name, m in linears.items() if name.startswith(prefix))
