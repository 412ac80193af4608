"""What an attention function is not told about `qknorm.torch` layers."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._layers.visibility import Tokens, visible
from .._spec.settings import LayerConfig
from ..torch._layers import Attention
from ..torch._norms import QKNorm
from .call import AttentionCall, Keys, Mask
from .masks import by_order, capped
from .modules import callers
from .observer import Observer

_MOST_STREAMS = 3  # such as text, images and sound, each with a norm of its own


def before_core(observer: Observer, layer: Attention, core: Any, given: tuple[Any, ...]) -> None:
    """With a soft-cap the core makes no such call, and with a window it cuts q and k into bands."""
    if observer.is_active():
        q, k, v, queries, keys, *_ = given
        observer.seen.add(core)
        observer.measure(layer, partial(_core_call, layer.config, q, k, queries, keys), q, v)


def _core_call(
    config: LayerConfig, q: Tensor, k: Tensor, queries: Tokens, keys: Tokens
) -> AttentionCall:
    def seen(rows: slice, columns: Keys) -> Tensor:
        some, near = Tokens(*(x[:, rows] for x in queries)), Tokens(*(x[:, columns] for x in keys))
        real = (some.order[:, :, None] == near.order[:, None]).any(-1, keepdim=True)
        return (visible(some, near, config.window) & real)[:, None]

    q, k = q.transpose(1, 2), k.transpose(1, 2)
    in_order = q.shape[2] == k.shape[2]  # a cache may be a ring
    window = config.window if in_order else None, None
    mask = Mask(seen, by_order(q, k, in_order, window=window).reach)
    return AttentionCall(q, k, mask, 1.0, capped(config.soft_cap), scale_in_q=config.query_scale)


class Normed(NamedTuple):
    norm: QKNorm
    shape: torch.Size  # of its queries
    caller: nn.Module | None


class LatestNorms:
    """A `QKNorm` knows the query scale. The attention call after it has the mask and the cache."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.waiting: deque[Normed] = deque(maxlen=_MOST_STREAMS)
        self.called: dict[QKNorm, None] = {}

    def after_norm(self, norm: Any, _: object, output: tuple[Tensor, Tensor | None]) -> None:
        if self._observer.is_active():
            caller = next((module for module in callers(nn.Module) if module is not norm), None)
            self.waiting.append(Normed(norm, output[0].shape, caller))
            self.called[norm] = None

    def after_linear(self) -> None:
        """Once its caller has returned, a norm's attention is past, seen or not."""
        while self.waiting and self.waiting[0].caller not in set(callers(nn.Module)):
            self.waiting.popleft()

    def take(self, query: Tensor) -> list[Normed]:
        """The norms that made this query: one, none, or one for each stream of joint attention."""
        waiting = list(self.waiting)
        self.waiting.clear()
        for count in range(1, len(waiting) + 1):
            shapes = [each.shape for each in waiting[-count:] if each.shape[-1] == query.size(-1)]
            if query.numel() == sum(shape.numel() for shape in shapes):
                return waiting[-count:]
        return []
