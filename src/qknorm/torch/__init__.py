"""PyTorch modules."""

import importlib
from typing import TYPE_CHECKING, Any

from .._util.extras import require

require("torch", "torch")

from .._frontends import torch as _registers_operators  # noqa: E402, F401
from ._layers import Attention, Block  # noqa: E402
from ._norm_of import norm_of  # noqa: E402
from ._norms import QKNorm  # noqa: E402
from ._observe import observe  # noqa: E402

# `MonitorCallback` is public too. It is left out so that `import *` needs no transformers.
__all__ = ["Attention", "Block", "QKNorm", "norm_of", "observe"]

if TYPE_CHECKING:
    MonitorCallback: Any
else:

    def __getattr__(name: str) -> Any:
        """The callback is the monitor's, a layer above. Only its public name is here."""
        if name != "MonitorCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require("transformers", "transformers")
        return importlib.import_module("qknorm._monitor.callback").MonitorCallback
