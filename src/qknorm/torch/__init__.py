"""PyTorch modules."""

from .._util.extras import require

require("torch", "torch")

from .._frontends import torch as _registers_operators  # noqa: E402, F401
from ._layers import Attention, Block  # noqa: E402
from ._norm_of import norm_of  # noqa: E402
from ._norms import QKNorm  # noqa: E402

__all__ = ["Attention", "Block", "QKNorm", "norm_of"]
