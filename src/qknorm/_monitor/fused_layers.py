"""PyTorch's layers that have a fused path in eval mode, which they leave while they are watched.

The other path rounds differently, and fills the places of padding. So such a layer runs twice: once
to be measured, and once unwatched, for the result.
"""

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch import nn

from .._frontends.torch.private import disable_current_modes
from ..torch._observe import this_thread
from .intercept import Shared, unwatched, wrapped

_CLASSES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def may_fuse(module: nn.Module) -> bool:
    return isinstance(module, _CLASSES) and not any(m.training for m in module.modules())


def _run_twice(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def twice(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        learns = torch.is_grad_enabled() and any(w.requires_grad for w in self.parameters())
        is_watched = not torch.compiler.is_compiling() and this_thread.listeners
        if learns or not (is_watched and may_fuse(self)) or get_ident() in RUN_TWICE.users:
            return forward(self, *args, **kwargs)
        # The thread is listed, so that the layers inside this one run only once here.
        with RUN_TWICE.used_by(get_ident()), disable_current_modes(), torch.no_grad():
            forward(self, *args, **kwargs)
        with unwatched():
            return forward(self, *args, **kwargs)

    return twice


# A hook would not do, since the encoder's layer leaves its fused path for that as well.
RUN_TWICE = Shared(lambda: wrapped("forward", _run_twice, *_CLASSES))
