"""What `scaled_dot_product_attention` is not told about `qknorm.torch` layers."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._layers.visibility import Tokens, visible
from .._spec.settings import LayerConfig
from ..torch._layers import Attention
from ..torch._norms import QKNorm
from .masks import by_order
from .measure import AttentionCall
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
    def seen(rows: slice) -> Tensor:
        some = Tokens(*(x[:, rows] for x in queries))
        real = (some.order[:, :, None] == keys.order[:, None]).any(-1, keepdim=True)
        return (visible(some, keys, config.window) & real)[:, None]

    q, k = q.transpose(1, 2), k.transpose(1, 2)
    return AttentionCall(q, k, seen, scale_in_q=config.query_scale, cap=config.soft_cap)


class Normed(NamedTuple):
    norm: QKNorm
    q: Tensor
    k: Tensor | None


class LatestNorms:
    """A `QKNorm` knows the query scale. The attention call after it has the mask and the cache."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.waiting: list[Normed] = []

    def after_norm(self, norm: Any, _: object, output: tuple[Tensor, Tensor | None]) -> None:
        if self._observer.is_active():
            self.measure_by_config(keep=_MOST_STREAMS - 1)
            self.waiting.append(Normed(norm, *output))

    def take(self, query: Tensor) -> list[Normed]:
        """The norms that made this query: one, none, or one for each stream of joint attention."""
        for count in range(1, len(self.waiting) + 1):
            made = self.waiting[-count:]
            if query.numel() == sum(x.q.numel() for x in made if x.q.size(-1) == query.size(-1)):
                del self.waiting[-count:]
                self.measure_by_config()
                return made
        return []

    def measure_by_config(self, keep: int = 0) -> None:
        """Attention was computed some other way, so go by the layer's config."""
        while len(self.waiting) > keep:
            self._assume(*self.waiting.pop(0))

    def _assume(self, norm: QKNorm, q: Tensor, k: Tensor | None) -> None:
        if k is None:
            self._observer.leave_out(norm, "it is a QKNorm that is called without keys")
            return
        self._observer.tally.notes.add(
            "no call of scaled_dot_product_attention follows a QKNorm, so its figures assume "
            "causal attention with the config's window and soft-cap, no padding and no cache"
        )
        self._observer.measure(norm, partial(_assumed_call, norm, q, k), q, k)


def _assumed_call(norm: QKNorm, q: Tensor, k: Tensor) -> AttentionCall:
    config = norm.config
    q, k = (x[(None,) * (4 - x.ndim)].flatten(0, -4) for x in (q, k))
    if not getattr(norm, "heads_first", False):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    seen = by_order(q, k, causal=True, window=config.window)
    return AttentionCall(q, k, seen, scale_in_q=config.query_scale, cap=config.soft_cap)
