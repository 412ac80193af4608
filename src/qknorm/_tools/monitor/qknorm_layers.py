"""Watching `qknorm.torch.Attention`, and `QKNorm` in a model of the user's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..._layers.visibility import Tokens, visible
from ..._spec.settings import LayerConfig
from ...torch import Attention, QKNorm
from .masks import by_matrix, by_order, without_padding
from .measure import AttentionCall
from .tally import Tally


@contextmanager
def watching(names: dict[nn.Module, str], tally: Tally) -> Iterator[None]:
    configs = {m.core: (name, m.config) for m, name in names.items() if isinstance(m, Attention)}

    def before_core(core: Any, arguments: tuple[Any, ...]) -> None:
        name, config = configs[core]
        tally.add(name, _core_call(config, *arguments))

    with ExitStack() as stack:
        for core in configs:
            stack.enter_context(core.register_forward_pre_hook(before_core))
        if norms := [module for module in names if isinstance(module, QKNorm)]:
            next_attention = _NextAttention(names, tally)
            for norm in norms:
                stack.enter_context(norm.register_forward_hook(next_attention.after_norm))
            stack.callback(next_attention.measure_by_config)
            stack.enter_context(next_attention)
        yield


def _core_call(
    config: LayerConfig, q: Tensor, k: Tensor, _: Tensor, queries: Tokens, keys: Tokens, *__: Any
) -> AttentionCall:
    def seen(rows: slice) -> Tensor:
        some = Tokens(*(x[:, rows] for x in queries))
        real = (some.order[:, :, None] == keys.order[:, None]).any(-1, keepdim=True)
        return (visible(some, keys, config.window) & real)[:, None]

    q, k = q.transpose(1, 2), k.transpose(1, 2)
    return AttentionCall(q, k, seen, scale_in_q=config.query_scale, cap=config.soft_cap)


def _batched(x: Tensor) -> Tensor:
    """With exactly one axis before the last three."""
    return x[(None,) * (4 - x.ndim)].flatten(0, -4)


class _NextAttention(TorchFunctionMode):
    """`QKNorm` knows no mask and no cache. The attention call that follows it has both."""

    def __init__(self, names: dict[nn.Module, str], tally: Tally) -> None:
        super().__init__()
        self._names, self._tally = names, tally
        self._last_norm: tuple[QKNorm, Tensor, Tensor | None] | None = None

    def after_norm(self, norm: Any, _: object, output: tuple[Tensor, Tensor | None]) -> None:
        self.measure_by_config()
        self._last_norm = norm, *output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is scaled_dot_product_attention:
            self._after_attention(*args, **(kwargs or {}))
        return result

    def _after_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: object,
    ) -> None:
        if self._last_norm is None or query.ndim > 4:
            return
        norm, normed, _k = self._last_norm
        q, k = _batched(query), _batched(key)
        if q.shape != _batched(normed).transpose(1, 2).shape:
            return
        self._last_norm = None
        seen = by_order(q, k, is_causal)
        biases: tuple[Tensor, ...] = ()
        if attn_mask is not None:
            ordered, (masked, biases) = seen, by_matrix(q, k, attn_mask)
            seen = without_padding(q, k, lambda rows: ordered(rows) & masked(rows))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        call = AttentionCall(q, k, seen, scale, norm.config.query_scale, biases=biases)
        self._tally.add(self._names[norm], call)

    def measure_by_config(self) -> None:
        """Attention was computed some other way, so go by the layer's config."""
        if self._last_norm is None:
            return
        (norm, q, k), self._last_norm = self._last_norm, None
        if k is None:
            self._tally.notes.add("a QKNorm that is called without keys is left out")
            return
        self._tally.notes.add(
            "no call of scaled_dot_product_attention follows a QKNorm, so its figures assume "
            "causal attention with the config's window and soft-cap, no padding and no cache"
        )
        config = norm.config
        q, k = (_batched(x).transpose(1, 2) for x in (q, k))
        seen = by_order(q, k, causal=True, window=config.window)
        call = AttentionCall(q, k, seen, scale_in_q=config.query_scale, cap=config.soft_cap)
        self._tally.add(self._names[norm], call)
