"""The types of RoPE that transformers' configs name, each as what it changes in a plain `Rope`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._util.values import each, flag, number
from .layer_keys import Config, Layer

Fields: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Parameters:
    """The RoPE parameters of one layer. Errors give them as `name`."""

    name: str
    values: Config
    layer: Layer
    length: int | None

    def __str__(self) -> str:
        """The scaling, in words."""
        shown = {**self.values, "rope_theta": None, "partial_rotary_factor": None}
        words = [f"{key} {x:g}" for key, x in shown.items() if isinstance(x, int | float)]
        words += ["a divisor for each pair"] * (self.values.get("divisors") is not None)
        name = str(self.values["rope_type"]).replace("default", "none")
        return f"{name} ({', '.join(words)})" if words else name

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key)
        return number(f"{self.name}.{key}", default if value is None else value, "positive")

    def needed_length(self) -> int:
        if self.length is None:
            raise ValueError(
                f"{self.values['rope_type']} RoPE depends on the sequence's length: "
                "pass length, which is the largest position plus 1"
            )
        return self.length

    def frequencies(self, fields: Fields) -> NDArray[np.float64]:
        """Of the `Rope` that has these fields so far, before its factor."""
        listed = fields.get("frequencies")
        return unscaled(fields["base"], self.rotary_dim) if listed is None else listed

    @property
    def base(self) -> float:
        return self.positive("rope_theta")

    @property
    def share(self) -> float:
        if (share := self.positive("partial_rotary_factor", 1)) > 1:
            raise ValueError(f"partial_rotary_factor must be at most 1, but got {share}")
        return share

    @property
    def rotary_dim(self) -> int:
        if (size := int(self.layer.head_dim * self.share)) % 2 or not size:
            raise ValueError(
                f"RoPE rotates pairs of channels, but partial_rotary_factor = {self.share} of "
                f"head_dim = {self.layer.head_dim} gives {size}"
            )
        return size

    @property
    def trained_length(self) -> float:
        if self.values.get(key := "original_max_position_embeddings") is None:
            return self.layer.count("max_position_embeddings")
        return self.positive(key)

    @property
    def stretch(self) -> float:
        """How many times the trained length the model is to reach."""
        if self.values.get("factor") is None:
            return self.layer.count("max_position_embeddings") / self.trained_length
        return self.positive("factor")


def unscaled(base: float, channels: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, channels, 2) / channels)


def stretched_base(p: Parameters, divisor: float) -> float:
    """The base under which the slowest pair is `divisor` times slower."""
    try:
        return p.base * divisor ** (p.rotary_dim / (p.rotary_dim - 2))
    except ArithmeticError as error:
        raise ValueError(f"{p.name} gives no base for {p.rotary_dim} channels: {error}") from None


def _dynamic(p: Parameters) -> Fields:
    excess = max(p.needed_length() / p.layer.count("max_position_embeddings") - 1, 0)
    return {"base": stretched_base(p, 1 + p.positive("factor") * excess)}


def _proportional(p: Parameters) -> Fields:
    """The whole head is paired, and the pairs past the share stand still."""
    frequencies = unscaled(p.base, p.layer.head_dim) / p.positive("factor", 1)
    frequencies[int(p.share * p.layer.head_dim // 2) :] = 0
    return {"frequencies": frequencies}


def _slowed(p: Parameters, factor: float, part: Any) -> Fields:
    """Each frequency goes `part` of the way from itself to itself over `factor`."""
    part = np.clip(part, 0, 1)
    return {"frequencies": unscaled(p.base, p.rotary_dim) * (1 - part + part / factor)}


def _llama3(p: Parameters) -> Fields:
    """Pairs that make few revolutions over the trained length are slowed."""
    revolutions = unscaled(p.base, p.rotary_dim) * p.trained_length / math.tau
    few, many = p.positive("low_freq_factor"), p.positive("high_freq_factor")
    part = (many - revolutions) / (many - few) if many > few else revolutions < few
    return _slowed(p, p.positive("factor"), part)


def _yarn(p: Parameters) -> Fields:
    """The same, along a ramp over the pairs' indices, and with longer vectors."""

    def pair_that_makes(key: str, default: float) -> float:
        revolutions = p.positive(key) if p.values.get(key) else default
        return p.rotary_dim / 2 * math.log(p.trained_length / (math.tau * revolutions), p.base)

    first, last = pair_that_makes("beta_fast", 32), pair_that_makes("beta_slow", 1)
    if flag(f"{p.name}.truncate", p.values.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, p.rotary_dim - 1)
    part = (np.arange(p.rotary_dim // 2) - first) / (last - first or 0.001)
    gain = 0.1 * math.log(max(p.stretch, 1))
    magnitude = 1 + gain
    if p.values.get("mscale") and p.values.get("mscale_all_dim"):
        magnitude = (1 + gain * p.positive("mscale")) / (1 + gain * p.positive("mscale_all_dim"))
    return _slowed(p, p.stretch, part) | {"magnitude": p.positive("attention_factor", magnitude)}


def _longrope(p: Parameters) -> Fields:
    """Each pair has a divisor for sequences up to the trained length, and one for longer ones."""
    key = "long_factor" if p.needed_length() > p.trained_length else "short_factor"
    name, pairs = f"{p.name}.{key}", p.rotary_dim // 2
    if len(divisors := each(name, p.values.get(key), number, "positive")) != pairs:
        raise ValueError(f"{name} has {len(divisors)} entries, but RoPE rotates {pairs} pairs")
    if (magnitude := p.values.get("attention_factor")) is None:
        magnitude = math.sqrt(1 + math.log(max(p.stretch, 1), p.trained_length))
    frequencies = unscaled(p.base, p.rotary_dim) / divisors
    return {"frequencies": frequencies, "magnitude": p.positive("attention_factor", magnitude)}


ROPE_TYPES: dict[str, Callable[[Parameters], Fields]] = {
    "default": lambda p: {},
    "linear": lambda p: {"factor": p.positive("factor")},
    "dynamic": _dynamic,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
