"""The four public settings classes."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._util.values import choice, count, each, flag, number, type_name
from .rope_config import rope_fields

Array: TypeAlias = Any
"""A NumPy, PyTorch or JAX array."""


def _check(settings: object, name: str, check: Callable[..., object], *limits: object) -> None:
    """Keeps the plain Python value that `check` returns."""
    object.__setattr__(settings, name, check(name, getattr(settings, name), *limits))


def _check_pairing(rope: "Rope | RopeTable") -> None:
    flag("interleaved", rope.interleaved)
    if rope.rotary_dim is not None:
        _check(rope, "rotary_dim", count)
        if rope.rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even, but got {rope.rotary_dim}")


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary embedding: pair `i` has the angle `position / factor / base ** (2 * i / rotary_dim)`.

    Attributes:
        rotary_dim: How many leading channels rotate. `None` is the whole head.
        interleaved: Pair channel `2i` with `2i + 1`, instead of `i` with `i + rotary_dim / 2`.
        frequencies: Each pair's angle per position, in place of the powers of `base`. They are
            kept as a tuple, and set `rotary_dim`.
        magnitude: Multiplies the cosines and sines, as YaRN's attention factor does.
        axes: For each pair, which of a token's several positions rotates it, as in M-RoPE. They
            are kept as a tuple. Such positions have `max(axes) + 1` rows.
    """

    base: float = 10_000.0
    factor: float = 1.0
    rotary_dim: int | None = None
    interleaved: bool = False
    frequencies: tuple[float, ...] | None = None
    magnitude: float = 1.0
    axes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("base", "factor", "magnitude"):
            _check(self, name, number, "positive")
        _check_pairing(self)
        if self.frequencies is not None:
            self._check_frequencies()
        if self.axes is not None:
            _check(self, "axes", each, count, 0)
            if self.rotary_dim is not None:
                rotated_channels(self, self.rotary_dim)

    def _check_frequencies(self) -> None:
        frequencies = each("frequencies", self.frequencies, number, "any")
        if self.base != Rope.base:
            raise ValueError(f"base is {self.base}, but would have no effect beside frequencies")
        if self.rotary_dim not in (None, 2 * len(frequencies)):
            raise ValueError(
                f"frequencies has {len(frequencies)} values, but rotary_dim is {self.rotary_dim}, "
                f"which needs one for each of {self.rotary_dim // 2} pairs"
            )
        object.__setattr__(self, "frequencies", frequencies)
        object.__setattr__(self, "rotary_dim", 2 * len(frequencies))

    @classmethod
    def from_config(
        cls, config: object, layer_type: str | int | None = None, length: int | None = None
    ) -> "Rope":
        """The RoPE of a transformers model, from its config or the dict of its `config.json`.

        Args:
            layer_type: Such as `"sliding_attention"`, or an index. Needed where layers differ.
            length: The sequence's largest position plus 1. Needed for dynamic RoPE and longrope.

        Raises:
            ValueError: An argument is missing, or the config's RoPE is not known to be a `Rope`.
        """
        return cls(**rope_fields(config, layer_type, length))


@dataclass(frozen=True, kw_only=True, eq=False)
class RopeTable:
    """Rotary embedding from a table of cosines and sines, with a last axis of `rotary_dim / 2`.

    Before that axis, `cos` and `sin` are shaped like positions. If they have as many axes as `q`,
    one more is for the heads. Beside `positions`, they have a row for each position instead. The
    other fields are as in `Rope`. A table compares by identity, and is a JAX pytree.
    """

    cos: Array
    sin: Array
    rotary_dim: int | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        _check_pairing(self)
        # torch.compile traces this method, and must not follow it into JAX.
        if type(self.cos).__module__.startswith(("jax", "numpy")) and sys.modules.get("jax"):
            register_table_with_jax()

    @classmethod
    def from_full(cls, cos: Array, sin: Array, interleaved: bool = False) -> "RopeTable":
        """The table of `x * cos + rotate(x) * sin`, where each rotated channel has an entry.

        It keeps both arrays as they are, and reads none of their values.
        """
        for name, table in (("cos", cos), ("sin", sin)):
            _check_table(name, table)
            if (width := table.shape[-1]) % 2:
                raise ValueError(
                    f"{name} has {width} entries for a token, but pairs need an even number"
                )
        return FullTable(cos=cos, sin=sin, rotary_dim=cos.shape[-1], interleaved=interleaved)

    @classmethod
    def from_complex(cls, freqs: Array) -> "RopeTable":
        """The table that multiplies each pair of neighbours, as a complex number, by `freqs`."""
        _check_table("freqs", freqs)
        if "complex" not in str(freqs.dtype):
            raise TypeError(f"freqs has dtype {freqs.dtype}, but must have a complex one")
        return cls(cos=freqs.real, sin=freqs.imag, rotary_dim=2 * freqs.shape[-1], interleaved=True)


class FullTable(RopeTable):
    """What `RopeTable.from_full` gives. Its last axis is `rotary_dim`."""


def _check_table(name: str, table: Array) -> None:
    if not (hasattr(table, "shape") and hasattr(table, "dtype")):
        raise TypeError(f"{name} must be an array, but got {type_name(table)}")
    if table.ndim < 2 or table.shape[-1] == 0:
        raise ValueError(f"{name} has shape {tuple(table.shape)}, but must be [..., T, entries]")


@functools.cache
def register_table_with_jax() -> None:
    """Called once JAX is in use, since importing qknorm must not import it."""
    register = sys.modules["jax"].tree_util.register_dataclass
    for table in (RopeTable, FullTable):
        register(table, ["cos", "sin"], ["rotary_dim", "interleaved"])


def checked_eps(eps: object) -> float:
    if eps is None:
        raise TypeError(
            "eps must be a number, but got None. For the default of PyTorch's nn.RMSNorm, pass "
            "eps=2**-23, or 2**-52 in float64; qknorm.torch.norm_of(module) gives a module's Norm"
        )
    return number("eps", eps, "non-negative")


@dataclass(frozen=True, kw_only=True)
class Norm:
    """How heads are normalised. The defaults are Gemma 3's.

    Attributes:
        kind: `"rms"`, or `"layer"` to subtract the mean as well.
        eps: Added to the mean square, under the root.
        weight_offset: The multiplier is `weight_offset + weight`.
        extent: `"head"` normalises each head alone, `"projection"` a token's heads together.
        after_rope: Normalise after the rotation instead of before it.
    """

    kind: Literal["rms", "layer"] = "rms"
    eps: float = 1e-6
    weight_offset: float = 1.0
    extent: Literal["head", "projection"] = "head"
    after_rope: bool = False

    def __post_init__(self) -> None:
        choice("kind", self.kind, ("rms", "layer"))
        object.__setattr__(self, "eps", checked_eps(self.eps))
        _check(self, "weight_offset", number, "any")
        choice("extent", self.extent, ("head", "projection"))
        flag("after_rope", self.after_rope)


GEMMA_NORM = Norm()


def check_norm(norm: object, name: str = "norm") -> None:
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"{name} must be a Norm or None, but got {type_name(norm)}")


def rotated_channels(rope: Rope | RopeTable | None, head_dim: int) -> int:
    """How many channels of a head `rope` rotates."""
    if rope is None:
        return 0
    rotated = head_dim if rope.rotary_dim is None else rope.rotary_dim
    if rotated % 2:
        raise ValueError(
            f"RoPE rotates pairs of channels, but head_dim is {head_dim}: "
            "use an even head_dim, or set an even rotary_dim"
        )
    if rotated > head_dim:
        raise ValueError(f"rotary_dim is {rotated}, but head_dim is only {head_dim}")
    if isinstance(rope, Rope) and rope.axes is not None and 2 * len(rope.axes) != rotated:
        raise ValueError(
            f"axes has {len(rope.axes)} values, but {rotated} channels rotate, which needs one for "
            f"each of {rotated // 2} pairs. Rope.from_config makes them from an mrope_section"
        )
    return rotated


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """One transformer layer.

    Attributes:
        hidden_dim: The width of the feed-forward part.
        query_scale: Multiplies the queries, once. It need not be `head_dim ** -0.5`.
        window: A query sees this many tokens, itself included. `None` is a global layer.
        soft_cap: Gemma 2's `soft_cap * tanh(logit / soft_cap)`.
        norm: The QK-norm, or `None` for a layer without one.
        block_eps: The eps of the block's four other norms.
    """

    embed_dim: int
    hidden_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float
    rope: Rope | None
    window: int | None = None
    soft_cap: float | None = None
    norm: Norm | None = GEMMA_NORM
    block_eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("embed_dim", "hidden_dim", "num_heads", "num_kv_heads", "head_dim"):
            _check(self, name, count)
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads is {self.num_heads}, but it must be a multiple of num_kv_heads, "
                f"which is {self.num_kv_heads}"
            )
        _check(self, "query_scale", number, "any")
        if self.rope is not None and not isinstance(self.rope, Rope):
            raise TypeError(f"rope must be a Rope or None, but got {type_name(self.rope)}")
        rotated_channels(self.rope, self.head_dim)
        if self.window is not None:
            _check(self, "window", count)
        if self.soft_cap is not None:
            _check(self, "soft_cap", number, "positive")
        check_norm(self.norm)
        _check(self, "block_eps", number, "non-negative")


def check_config(config: object) -> LayerConfig:
    if not isinstance(config, LayerConfig):
        raise TypeError(
            f"config must be one LayerConfig, such as preset('gemma3-4b')[0], "
            f"but got {type_name(config)}"
        )
    return config
