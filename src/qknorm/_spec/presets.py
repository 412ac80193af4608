"""The five sizes of Gemma 3."""

from dataclasses import replace
from typing import Any

from .._util.values import choice
from .settings import LayerConfig, Rope

_WIDTHS = ("embed_dim", "hidden_dim", "num_heads", "num_kv_heads", "head_dim")
_SIZES = {  # those, and then: layers, window, query scale, and the global layers' RoPE factor
    "gemma3-270m": ((640, 2048, 4, 1, 256), 18, 512, 256**-0.5, 1),
    "gemma3-1b": ((1152, 6912, 4, 1, 256), 26, 512, 256**-0.5, 1),
    "gemma3-4b": ((2560, 10240, 8, 4, 256), 34, 1024, 256**-0.5, 8),
    "gemma3-12b": ((3840, 15360, 16, 8, 256), 48, 1024, 256**-0.5, 8),
    "gemma3-27b": ((5376, 21504, 32, 16, 128), 62, 1024, 168**-0.5, 8),
}
PRESET_NAMES = tuple(_SIZES)


def preset(name: str) -> tuple[LayerConfig, ...]:
    """The layers of a Gemma 3 model, such as `"gemma3-4b"`. Every sixth one is global."""
    sizes, layers, window, scale, factor = _SIZES[choice("preset", name, PRESET_NAMES)]
    widths: dict[str, Any] = dict(zip(_WIDTHS, sizes, strict=True))
    local_layer = LayerConfig(**widths, query_scale=scale, rope=Rope(base=10_000), window=window)
    global_layer = replace(local_layer, rope=Rope(base=1_000_000, factor=factor), window=None)
    return tuple(global_layer if i % 6 == 5 else local_layer for i in range(layers))
