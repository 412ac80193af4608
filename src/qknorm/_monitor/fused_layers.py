"""PyTorch's layers that have a fused path in eval mode, which they leave while they are watched.

The other path rounds differently, and fills the places of padding. So such a layer runs twice: once
to be measured, and once unwatched, for the result.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import nn

from .._frontends.torch.private import disable_current_modes
from .observer import is_watched, unwatched
from .shared import Shared, wrapped

_CLASSES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_thread = threading.local()


def may_fuse(module: nn.Module) -> bool:
    return isinstance(module, _CLASSES) and not any(m.training for m in module.modules())


def _run_twice(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def twice(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        learns = torch.is_grad_enabled() and any(w.requires_grad for w in self.parameters())
        if learns or not (is_watched() and may_fuse(self)) or getattr(_thread, "measuring", False):
            return forward(self, *args, **kwargs)
        with ExitStack() as stack, disable_current_modes(), torch.no_grad():
            _thread.measuring = True
            stack.callback(delattr, _thread, "measuring")
            forward(self, *args, **kwargs)
        with unwatched():
            return forward(self, *args, **kwargs)

    return twice


# A hook would not do, since the encoder's layer leaves its fused path for that as well.
RUN_TWICE = Shared(lambda: wrapped("forward", _run_twice, *_CLASSES))
