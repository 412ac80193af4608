"""The five sizes of Gemma 3."""

from typing import NamedTuple

from .._util.values import choice
from .settings import LayerConfig, Rope


class _Size(NamedTuple):
    embed_dim: int
    hidden_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: int
    window: int
    scale_dim: int  # the query scale is its inverse square root
    global_factor: int


_SIZES = {
    "gemma3-270m": _Size(640, 2048, 4, 1, 256, 18, 512, 256, 1),
    "gemma3-1b": _Size(1152, 6912, 4, 1, 256, 26, 512, 256, 1),
    "gemma3-4b": _Size(2560, 10240, 8, 4, 256, 34, 1024, 256, 8),
    "gemma3-12b": _Size(3840, 15360, 16, 8, 256, 48, 1024, 256, 8),
    "gemma3-27b": _Size(5376, 21504, 32, 16, 128, 62, 1024, 168, 8),
}
PRESET_NAMES = tuple(_SIZES)


def preset(name: str) -> tuple[LayerConfig, ...]:
    """The layers of a Gemma 3 model, such as `"gemma3-4b"`. Every sixth one is global."""
    size = _SIZES[choice("preset", name, PRESET_NAMES)]

    def layer(rope: Rope, window: int | None) -> LayerConfig:
        return LayerConfig(
            embed_dim=size.embed_dim,
            hidden_dim=size.hidden_dim,
            num_heads=size.num_heads,
            num_kv_heads=size.num_kv_heads,
            head_dim=size.head_dim,
            query_scale=size.scale_dim**-0.5,
            rope=rope,
            window=window,
        )

    local_layer = layer(Rope(base=10_000), size.window)
    global_layer = layer(Rope(base=1_000_000, factor=size.global_factor), None)
    return tuple(global_layer if i % 6 == 5 else local_layer for i in range(size.layers))
