"""The types of RoPE that transformers' configs name, each as the fields of a `Rope`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._util.texts import count_in
from .._util.values import flag, number, type_name

Fields: TypeAlias = dict[str, Any]
_MAX_HEAD_DIM = 1 << 16


@dataclass(frozen=True)
class Parameters:
    """The RoPE parameters of one kind of layer. Errors give them as `name`."""

    name: str
    values: Mapping[str, Any]
    config: Mapping[str, Any]
    length: int | None

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key)
        return number(f"{self.name}.{key}", default if value is None else value, "positive")

    def count(self, key: str) -> int:
        if self.config.get(key) is None:
            raise ValueError(f"the config has no {key}, which its RoPE depends on")
        return count_in(self.config, key)

    def needed_length(self) -> int:
        if self.length is None:
            raise ValueError(
                f"{self.values['rope_type']} RoPE depends on the sequence's length: "
                "pass length, which is the largest position plus 1"
            )
        return self.length

    @property
    def base(self) -> float:
        return self.positive("rope_theta")

    @property
    def share(self) -> float:
        if (share := self.positive("partial_rotary_factor", 1)) > 1:
            raise ValueError(f"partial_rotary_factor must be at most 1, but got {share}")
        return share

    @property
    def head_dim(self) -> int:
        if self.config.get("head_dim") is None and "hidden_size" in self.config:
            size = self.count("hidden_size") // self.count("num_attention_heads")
        else:
            size = self.count("head_dim")
        if size > _MAX_HEAD_DIM:
            raise ValueError(f"head_dim is {size}, but the limit is {_MAX_HEAD_DIM}")
        return size

    @property
    def rotary_dim(self) -> int:
        if (size := int(self.head_dim * self.share)) % 2 or not size:
            raise ValueError(
                f"RoPE turns pairs of channels, but partial_rotary_factor = {self.share} of "
                f"head_dim = {self.head_dim} gives {size}"
            )
        return size

    @property
    def trained_length(self) -> float:
        if self.values.get(key := "original_max_position_embeddings") is None:
            return self.count("max_position_embeddings")
        return self.positive(key)

    @property
    def stretch(self) -> float:
        """How many times the trained length the model is to reach."""
        if self.values.get("factor") is None:
            return self.count("max_position_embeddings") / self.trained_length
        return self.positive("factor")


def _unscaled(base: float, channels: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, channels, 2) / channels)


def _default(p: Parameters) -> Fields:
    return {"base": p.base, "rotary_dim": None if p.share == 1 else p.rotary_dim}


def _linear(p: Parameters) -> Fields:
    return _default(p) | {"factor": p.positive("factor")}


def _with_slowest_pair_divided(p: Parameters, divisor: float) -> Fields:
    return _default(p) | {"base": p.base * divisor ** (p.rotary_dim / (p.rotary_dim - 2))}


def ntk_alpha(p: Parameters) -> Fields:
    return _with_slowest_pair_divided(p, p.positive("alpha"))


def _dynamic(p: Parameters) -> Fields:
    excess = max(p.needed_length() / p.count("max_position_embeddings") - 1, 0)
    return _with_slowest_pair_divided(p, 1 + p.positive("factor") * excess)


def _proportional(p: Parameters) -> Fields:
    """The whole head is paired, and the pairs past the share stand still."""
    frequencies = _unscaled(p.base, p.head_dim) / p.positive("factor", 1)
    frequencies[int(p.share * p.head_dim // 2) :] = 0
    return {"frequencies": frequencies.tolist()}


def _slowed(frequencies: NDArray[np.float64], factor: float, part: Any) -> list[float]:
    """Each goes `part` of the way from itself to itself over `factor`."""
    part = np.clip(part, 0, 1)
    return (frequencies * (1 - part + part / factor)).tolist()


def _llama3(p: Parameters) -> Fields:
    """Pairs that make few turns over the trained length are slowed."""
    frequencies = _unscaled(p.base, p.rotary_dim)
    turns = frequencies * p.trained_length / math.tau
    few, many = p.positive("low_freq_factor"), p.positive("high_freq_factor")
    part = (many - turns) / (many - few) if many > few else turns < few
    return {"frequencies": _slowed(frequencies, p.positive("factor"), part)}


def _yarn(p: Parameters) -> Fields:
    """The same, along a ramp over the pairs' indices, and with longer vectors."""

    def pair_that_makes(turns: float) -> float:
        return p.rotary_dim / 2 * math.log(p.trained_length / (math.tau * turns), p.base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(p.stretch, 1))

    first, last = (
        pair_that_makes(p.positive(key) if p.values.get(key) else default)
        for key, default in (("beta_fast", 32), ("beta_slow", 1))
    )
    if flag(f"{p.name}.truncate", p.values.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, p.rotary_dim - 1)
    part = (np.arange(p.rotary_dim // 2) - first) / (last - first or 0.001)
    magnitude = gain(1)
    if p.values.get("mscale") and p.values.get("mscale_all_dim"):
        magnitude = gain(p.positive("mscale")) / gain(p.positive("mscale_all_dim"))
    return {
        "frequencies": _slowed(_unscaled(p.base, p.rotary_dim), p.stretch, part),
        "magnitude": p.positive("attention_factor", magnitude),
    }


def _longrope(p: Parameters) -> Fields:
    """Each pair has a divisor for sequences up to the trained length, and one for longer ones."""
    key = "long_factor" if p.needed_length() > p.trained_length else "short_factor"
    name, given, pairs = f"{p.name}.{key}", p.values.get(key), p.rotary_dim // 2
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} must be a list, but got {type_name(given)}")
    if len(given) != pairs:
        raise ValueError(f"{name} has {len(given)} entries, but RoPE turns {pairs} pairs")
    divisors = np.array([number(f"each of {name}", divisor, "positive") for divisor in given])
    if p.values.get("attention_factor") is None:
        magnitude = math.sqrt(1 + math.log(max(p.stretch, 1), p.trained_length))
    else:
        magnitude = p.positive("attention_factor")
    frequencies = _unscaled(p.base, p.rotary_dim) / divisors
    return {"frequencies": frequencies.tolist(), "magnitude": magnitude}


ROPE_TYPES: dict[str, Callable[[Parameters], Fields]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
