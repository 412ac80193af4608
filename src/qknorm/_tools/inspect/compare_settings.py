"""How the rest of the stage differs between two checkpoints: eps, and RoPE's base and scaling."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._layers.architecture import Architecture, UnknownSettingError, frequencies_of
from ..._spec.rope_config import GLOBAL, LOCAL
from ..._spec.settings import Array
from ..._util.values import number
from .checkpoint import Checkpoint
from .findings import LayerFinding

_ROUNDING = 1e-4  # GGUF holds settings in float32, and its converter computes in it


class _Rope(NamedTuple):
    """That of one type of layer in one checkpoint."""

    architecture: Architecture
    layer_type: str
    head_dim: int

    def turns(self) -> bool:
        return self.architecture.has_rope(self.layer_type)

    def parameters(self) -> Mapping[str, Any]:
        return self.architecture.rope_parameters(self.layer_type, self.head_dim)

    def base(self) -> float:
        return number("rope_theta", self.parameters()["rope_theta"], "positive")

    def table(self, base: float) -> Array:
        """The frequencies that its scaling makes of this base, and then the magnitude."""
        rebased = self.architecture.with_base(base, self.layer_type, self.head_dim)
        rope = rebased.rope(self.layer_type, self.head_dim)
        return np.append(frequencies_of(rope, self.head_dim), rope.magnitude if rope else 1)

    def scaling(self) -> str:
        if "long_factor" in (given := self.parameters()):
            return "a divisor for each pair"
        if given["rope_type"] == "default":
            return "none"
        shown = (key for key, x in given.items() if isinstance(x, int | float))
        listed = ", ".join(f"{key} {given[key]:g}" for key in shown if key != "rope_theta")
        return f"{given['rope_type']} ({listed})"


def setting_differences(
    first: Checkpoint, second: Checkpoint
) -> tuple[list[LayerFinding], tuple[str, ...]]:
    """And the settings that could not be compared, since a checkpoint does not give them."""
    found, not_compared = [], []
    for name, compare in (("eps", _eps), ("rope_base", _bases), ("rope_scaling", _scalings)):
        try:
            found += list(compare(first, second))
        except (TypeError, ValueError):
            not_compared.append(name)
    return found, tuple(not_compared)


def _eps(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    a, b = first.architecture.eps(), second.architecture.eps()
    if not math.isclose(a, b, rel_tol=_ROUNDING):
        yield "eps", f"the norm's eps (rms_norm_eps) is {a:.6g} and {b:.6g}", None


def _bases(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    if not (first.architecture.has_base and second.architecture.has_base):
        raise UnknownSettingError("a file gives no base")
    for (a, b), layers in _ropes(first, second).items():
        if a.turns() and b.turns() and not math.isclose(a.base(), b.base(), rel_tol=_ROUNDING):
            both = f"{a.base():,.10g} and {b.base():,.10g}"
            message = f"RoPE's base (rope_theta, or rope.freq_base in GGUF) is {both}"
            yield from (("rope_base", message, layer) for layer in layers)


def _scalings(first: Checkpoint, second: Checkpoint) -> Iterator[LayerFinding]:
    for (a, b), layers in _ropes(first, second).items():
        if difference := _scaling(a, b):
            yield from ((*difference, layer) for layer in layers)


def _scaling(a: _Rope, b: _Rope) -> tuple[str, str] | None:
    if not (a.turns() and b.turns()):
        lacking = "second" if a.turns() else "first"
        message = f"the {lacking} checkpoint has no RoPE"
        return None if a.turns() == b.turns() else ("rotary_dim", message)
    # With one base on both sides, what still differs is the scaling. Stored divisors were made for
    # one of the two.
    tables = [(a.table(base), b.table(base)) for base in (a.base(), b.base())]
    ours, theirs = (2 * (len(table) - 1) for table in tables[0])
    if ours != theirs:
        for rope in (a, b):  # another family may have a share that its config leaves out
            rope.architecture.known_family()
        return "rotary_dim", f"RoPE turns {ours} and {theirs} channels"
    if any(np.allclose(*pair, rtol=_ROUNDING, atol=0) for pair in tables):
        return None
    return "rope_scaling", f"RoPE's scaling is {a.scaling()}, and {b.scaling()}"


def _ropes(first: Checkpoint, second: Checkpoint) -> dict[tuple[_Rope, _Rope], list[int | None]]:
    """Each pair that some layers have, with those layers."""
    a, b = first.architecture, second.architecture
    groups: dict[tuple[_Rope, _Rope], list[int | None]] = {}
    if a.family and b.family:  # another family's rules for its layers are not known
        for layer in sorted(set(first.layers) & set(second.layers)):
            ours, theirs, d = a.layer_type(layer), b.layer_type(layer), _head_dim(first, layer)
            pair = _Rope(a, ours or theirs or GLOBAL, d), _Rope(b, theirs or ours or GLOBAL, d)
            groups.setdefault(pair, []).append(layer)
    if all(rope.layer_type == LOCAL for pair in groups for rope in pair):
        d = a.head_dim()
        groups[_Rope(a, GLOBAL, d), _Rope(b, GLOBAL, d)] = [None]
    return groups


def _head_dim(checkpoint: Checkpoint, layer: int) -> int:
    weight = checkpoint.weights.get((layer, "q"))
    if weight and checkpoint.architecture.known_family().extent == "head":
        return len(weight.stored)
    return checkpoint.architecture.of_layer(layer).head_dim()
