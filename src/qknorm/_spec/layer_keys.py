"""The keys of a config.json, as they hold for one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._util.values import count, number, type_name

Config: TypeAlias = Mapping[str, Any]

GLOBAL, LOCAL = "full_attention", "sliding_attention"
CHUNKED, CROSS = "chunked_attention", "cross_attention"
LAYERS, HEADS, KV_HEADS = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
MAX_LAYERS, _MAX_HEAD_DIM = 10_000, 1 << 16


class UnknownSettingError(ValueError):
    """Says why something cannot be known of a model."""


@dataclass(frozen=True)
class Layer:
    values: Config
    index: int = -1  # for a layer that is known by its type alone
    type: str = GLOBAL

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def needed(self, key: str, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise UnknownSettingError(f"the settings lack {key}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.needed(key, default)  # some tools write 256 as 256.0
        return count(key, int(value) if isinstance(value, float) and value.is_integer() else value)

    def number(self, key: str, sign: Literal["positive", "non-negative"] = "positive") -> float:
        return number(key, self.needed(key), sign)

    def listed(self, key: str) -> Sequence[Any]:
        if not isinstance(found := self.get(key, []), (list, tuple)):
            raise TypeError(f"{key} must be a list, but got {type_name(found)}")
        return found

    def entry(self, key: str, default: Any = None) -> Any:
        """Of a list with one for each layer."""
        if 0 < len(entries := self.listed(key)) <= self.index:
            raise UnknownSettingError(f"{key} has no entry for layer {self.index}")
        return entries[self.index] if entries else default

    @property
    def local(self) -> bool:
        return "sliding" in self.type

    @property
    def attends(self) -> bool:
        return self.type not in ("linear_attention", "conv", "mamba")

    @property
    def head_dim(self) -> int:
        derived = self.get("head_dim") is None and "hidden_size" in self.values
        usual = self.count("hidden_size") // self.count(HEADS) if derived else None
        if (size := self.count("head_dim", usual)) > _MAX_HEAD_DIM:
            raise ValueError(f"head_dim is {size}, but the limit is {_MAX_HEAD_DIM}")
        return size
