"""Fused QK-norm, RoPE and query scale, as Gemma 3 defines them."""

import importlib
from typing import TYPE_CHECKING, Any

from . import reference
from ._op import qk_norm, qk_norm_into_cache, rms_norm
from ._spec.presets import preset
from ._spec.settings import LayerConfig, Norm, Rope, RopeTable

__version__ = "0.2.1"

# The submodules `torch`, `flax` and `nnx` are public too. They are left out so that `import *`
# loads no framework.
__all__ = [
    "LayerConfig",
    "Norm",
    "Rope",
    "RopeTable",
    "check",
    "inspect",
    "load_config",
    "monitor",
    "patch",
    "preset",
    "qk_norm",
    "qk_norm_into_cache",
    "reference",
    "rms_norm",
    "study",
    "unpatch",
]

_LOADED_ON_USE = {
    "check": "._tools.check",
    "inspect": "._tools.inspect",
    "load_config": "._layers.config",
    "monitor": "._monitor",
    "patch": "._patch",
    "study": "._tools.study",
    "unpatch": "._patch",
}

if TYPE_CHECKING:
    from . import flax as flax
    from . import nnx as nnx
    from . import torch as torch
    from ._layers.config import load_config
    from ._monitor import monitor
    from ._patch import patch, unpatch
    from ._tools.check import check
    from ._tools.inspect import inspect
    from ._tools.study import study
else:

    def __getattr__(name: str) -> Any:
        if name in ("torch", "flax", "nnx"):
            return importlib.import_module(f".{name}", __name__)
        if name in _LOADED_ON_USE:
            return getattr(importlib.import_module(_LOADED_ON_USE[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
