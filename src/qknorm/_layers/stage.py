"""What a module with a QK-norm does with its arguments, in every framework."""

from typing import Any

from .._spec.settings import Array, LayerConfig, Rope, RopeTable, check_config
from .._util.values import count, flag


class _Default:
    def __repr__(self) -> str:
        return "<default>"


DEFAULT: Any = _Default()
"""Tells a setting that was left out from one that was given its default, beside a config."""


class Stage:
    """A mixin. Without a `LayerConfig`, it makes one of a global layer with these heads."""

    config: LayerConfig
    heads_first = False
    _from_settings = False
    _checks_heads = False

    def _configure(self, config: Any, heads_first: bool, weights: bool, **settings: Any) -> None:
        given = {name: value for name, value in settings.items() if value is not DEFAULT}
        self.heads_first = flag("heads_first", heads_first)
        if config is None:
            self.config = _config_of(**given)
            self._from_settings, self._checks_heads = True, given.get("num_heads") is not None
        elif type(config) is int:
            raise TypeError(f"config must be one LayerConfig: for a size, pass head_dim={config}")
        else:
            self.config = check_config(config)
            if given:
                raise ValueError(
                    f"{next(iter(given))} would have no effect beside config: set it there, with "
                    "dataclasses.replace"
                )
        if not flag("weights", weights) and given.get("norm", DEFAULT) is None:
            raise ValueError("weights=False would have no effect, since norm is None")

    def _settings_for(
        self, q: Array, k: Array | None, positions: Array | None, rope: Rope | RopeTable | None
    ) -> dict[str, Any]:
        """`qk_norm`'s arguments after the weights."""
        config, axis = self.config, -3 if self.heads_first else -2
        if (shape := tuple(getattr(q, "shape", ()))) and shape[-1] != config.head_dim:
            raise ValueError(f"q has shape {shape}, but the layer has head_dim {config.head_dim}")
        if self._checks_heads:
            for name, x, heads in (("q", q, config.num_heads), ("k", k, config.num_kv_heads)):
                if len(shape := tuple(getattr(x, "shape", ()))) >= 3 and shape[axis] != heads:
                    raise ValueError(
                        f"{name} has shape {shape}, but with heads_first={self.heads_first} it "
                        f"must have its {heads} heads on axis {axis}"
                    )
        if rope is None:
            rope = config.rope
        if rope is None and not self._from_settings:  # a model's layers all get its positions
            positions = None
        return {
            "rope": rope,
            "positions": positions,
            "query_scale": config.query_scale,
            "norm": config.norm,
            "heads_first": self.heads_first,
        }


def _config_of(
    head_dim: int | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    rope: Rope | None = None,
    query_scale: float = 1.0,
    **norm: Any,
) -> LayerConfig:
    if head_dim is None:
        raise TypeError("QKNorm needs head_dim=, or a LayerConfig")
    if isinstance(rope, RopeTable):
        raise TypeError("rope must be a Rope or None: give a table to each call, as rope=table")
    if num_heads is None and num_kv_heads is not None:
        raise ValueError("num_kv_heads needs num_heads beside it")
    heads = 1 if num_heads is None else count("num_heads", num_heads)
    width = heads * count("head_dim", head_dim)
    config = LayerConfig(
        embed_dim=width,
        hidden_dim=width,
        num_heads=heads,
        num_kv_heads=heads if num_kv_heads is None else num_kv_heads,
        head_dim=head_dim,
        query_scale=query_scale,
        rope=rope,
        **norm,
    )
    if num_heads is None and config.norm is not None and config.norm.extent == "projection":
        raise ValueError(
            "a norm over the whole projection needs num_heads, and num_kv_heads if that differs"
        )
    return config
