"""The `--layer` flag."""

from collections.abc import Sequence

from .._spec.settings import LayerConfig


def chosen_layer(layers: Sequence[LayerConfig], index: int | None, model: str) -> LayerConfig:
    if not 0 <= (index or 0) < len(layers):
        raise ValueError(f"--layer is {index}, but {model} has layers 0 to {len(layers) - 1}")
    return layers[index or 0]
