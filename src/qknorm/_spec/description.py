"""The description of one layer's query/key stage, whatever it was read from."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from .families import Family
from .layer_keys import HEADS, KV_HEADS, UnknownSettingError
from .model_config import Model
from .rope_config import fields_of, rope_parameters
from .rope_scaling import Parameters, unscaled
from .settings import Array, LayerConfig, Norm, Rope, rotated_channels

_STILL = 1e-20  # GGUF stops a pair by dividing its frequency by 1e30


class Description:
    """Nothing is guessed: a setting that the source does not give raises `UnknownSettingError`."""

    def __init__(self, model: Model, index: int, layer_type: str | None = None) -> None:
        self.model, self.layer = model, model.layer(index, layer_type)

    @property
    def family(self) -> Family:
        if (name := self.model.name) is None:
            raise UnknownSettingError("no config.json beside the weights gives the model_type")
        if not self.model.family.norm:
            raise UnknownSettingError(f"the norm and query scale of {name:.80} are not known")
        return self.model.family

    @property
    def heads(self) -> int:
        return self.layer.count(HEADS)

    @property
    def kv_heads(self) -> int:
        return self.layer.count(KV_HEADS, self.heads)

    @property
    def eps(self) -> float:
        eps = self.model.family.eps
        return self.layer.number(eps, "non-negative") if isinstance(eps, str) else eps

    @property
    def norm(self) -> Norm | None:
        """But for its eps."""
        fields = self.family.norm(self.layer) if self.family.norm else None
        return None if fields is None else Norm(**{"weight_offset": self.family.offset, **fields})

    @property
    def query_scale(self) -> float:
        return self.family.query_scale(self.layer)

    @property
    def extra_step(self) -> str | None:
        value = None if self.layer.local else self.layer.get(key := self.family.extra_step)
        return None if value is None else f"{key} is set to {value!r:.40}"

    @property
    def key_layer(self) -> int:
        """The layer whose keys it reads."""
        model, layer, key = self.model, self.layer, "num_kv_shared_layers"
        if layer.get("key_layer") is not None or key not in model.family.defaults:
            return layer.get("key_layer", layer.index)
        own = model.layer_count() - layer.count(key) if layer.get(key) else layer.index + 1
        earlier = reversed(range(min(own, layer.index + 1)))
        if (found := next((i for i in earlier if model.layer_type(i) == layer.type), None)) is None:
            raise UnknownSettingError("the settings do not say which layer's keys are reused")
        return found

    @cached_property
    def rope_parameters(self) -> Parameters | None:
        """At the model's full length."""
        length = self.layer.get(key := "max_position_embeddings") and self.layer.count(key)
        return rope_parameters(self.model.family, self.layer, length or None)

    @property
    def rotary_dim(self) -> int:
        return rotated_channels(self.rope(), self.layer.head_dim)

    def rope(self, base: float | None = None) -> Rope | None:
        """Or what its scaling would make of another `base`."""
        try:
            if (p := self.rope_parameters) is None:
                return None
            p = replace(p, values={**p.values, "rope_theta": base or p.base})
            rotated_channels(rope := Rope(**fields_of(self.model.family, p)), self.layer.head_dim)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise UnknownSettingError(f"its RoPE is not known: {error}") from None
        return rope

    def frequencies(self, rope: Rope) -> Array:
        """Each pair's angle per position."""
        found = rope.frequencies or unscaled(rope.base, rotated_channels(rope, self.layer.head_dim))
        return np.where(np.abs(found) < _STILL, 0, found) / rope.factor

    def layer_config(self) -> LayerConfig:
        """The two widths are no part of the stage."""
        heads, d, norm = self.heads, self.layer.head_dim, self.norm
        return LayerConfig(
            embed_dim=heads * d,
            hidden_dim=heads * d,
            num_heads=heads,
            num_kv_heads=self.kv_heads,
            head_dim=d,
            query_scale=self.query_scale,
            rope=self.rope(),
            norm=norm and replace(norm, eps=self.eps),
        )
