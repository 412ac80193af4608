"""Watching transformers' layers, where they hand q, k and the mask to an attention function."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .masks import by_matrix, by_order
from .measure import AttentionCall, Seen
from .observer import Observer
from .padding import is_cross_attention, without_padding
from .shared import Shared

_POSITIONAL = ("query", "key", "value", "attention_mask")
_CHOOSES_KEYS = ("block_table", "k_cache", "indices", "block_indices")  # paged or sparse attention

_observers: list[Observer] = []


def is_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    """Eager, flash and flex attention are seen here alone. transformers 4 has no such place."""
    if not hasattr(_registry(), "get_interface"):
        yield
        return
    with _WRAPPED_REGISTRY:
        _observers.append(observer)
        try:
            yield
        finally:
            _observers.remove(observer)


def _registry() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)


@contextmanager
def _wrapped_registry() -> Iterator[None]:
    """No hook reaches the final q and k, so the registry's look-up is wrapped."""
    look_up = _registry().get_interface

    def get_interface(registry: Any, kind: str | None, *rest: Any, **more: Any) -> Any:
        attend = look_up(registry, kind, *rest, **more)
        return attend if torch.compiler.is_compiling() else _watched(attend, kind or "eager")

    _registry().get_interface = get_interface
    try:
        yield
    finally:
        _registry().get_interface = look_up


_WRAPPED_REGISTRY = Shared(_wrapped_registry)


def _watched(attend: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        observers = [each for each in list(_observers) if each.is_watching(module)]
        if not observers or not _can_read(kind, given):
            for observer in observers:  # unless it goes on to scaled_dot_product_attention
                observer.leave_out(module, f"the mask of {kind!r} attention cannot be read")
            return attend(module, *args, **kwargs)
        with ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer.paused())
            result = attend(module, *args, **kwargs)
        cached = _tokens_in_cache(module, sys._getframe(1).f_locals.values())
        for observer in observers:
            call = partial(_call, kind, module, observer.names[module], given, cached)
            observer.measure(module, call, given["query"], given["value"])
        return result

    return watched


def _can_read(kind: str, given: dict[str, Any]) -> bool:
    known = kind in ("eager", "sdpa", "flex_attention") or "flash" in kind
    return known and given["query"].ndim == 4 and all(given.get(x) is None for x in _CHOOSES_KEYS)


def _tokens_in_cache(module: nn.Module, variables: Iterable[Any]) -> int:
    """The queries' own included. A layer has its cache, but does not hand it on."""
    kind = sys.modules["transformers.cache_utils"].Cache
    cache = next((x for x in variables if isinstance(x, kind)), None)
    if not isinstance(index := getattr(module, "layer_idx", None), int):
        return 0
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])[: index + 1]
    # A layer that shares an earlier one's keys, as in Gemma 4, stores none.
    storing = [layer for layer in layers if hasattr(layer, "get_seq_length")]
    return int(storing[-1].get_seq_length()) if storing else 0


def _call(
    kind: str, module: nn.Module, name: str, given: dict[str, Any], cached: int
) -> AttentionCall:
    q, k, mask = given["query"], given["key"], given.get("attention_mask")
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    biases: tuple[Tensor, ...] = ()
    if "flash" in kind:
        seen = _flash(q, k, mask, causal, given)
    elif isinstance(mask, Tensor):
        seen, biases = by_matrix(q, k, mask)
    elif mask is not None:
        seen = _flex(q, k, mask)
    else:
        seen = by_order(q, k, causal and kind == "sdpa" and q.shape[2] > 1)
    if mask is not None and not is_cross_attention(name, module):
        tokens, slots = q.shape[2], k.shape[2]
        first = min(cached, slots) - tokens
        is_self = cached > 0 or tokens == slots
        seen = without_padding(q, k, seen, is_self, first if first >= 0 else None)
    if given.get("position_bias") is not None:
        biases += (given["position_bias"],)
    scale = q.shape[-1] ** -0.5 if given.get("scaling") is None else given["scaling"]
    sinks = given.get("s_aux", given.get("sinks"))
    return AttentionCall(q, k, seen, scale, cap=given.get("softcap"), biases=biases, sinks=sinks)


def _flex(q: Tensor, k: Tensor, mask: Any) -> Seen:
    """`mask` is a `BlockMask`."""
    from torch.nn.attention.flex_attention import create_mask  # which imports the compiler

    def seen(rows: slice) -> Tensor:
        def shifted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask.mask_mod(batch, head, query + rows.start, key)

        return create_mask(shifted, len(q), mask.shape[1], len(q[0, 0, rows]), k.shape[2], q.device)

    return seen


def _flash(q: Tensor, k: Tensor, real: Tensor | None, causal: bool, given: dict[str, Any]) -> Seen:
    """FlashAttention gets no matrix: at most `[B, S]` of padding, or the starts of sequences."""
    tokens, slots = q.shape[2], k.shape[2]
    filled = slots if real is None else real.shape[1]  # a static cache has slots to spare
    ordered = by_order(q, k, causal, filled - tokens, given.get("sliding_window"))
    if real is not None:
        shown = nn.functional.pad(real.bool(), (0, slots - filled))[:, None, None]
        return lambda rows: ordered(rows) & shown
    starts, positions = given.get("cu_seq_lens_q"), given.get("position_ids")
    if tokens == slots and starts is not None:
        flat = torch.arange(len(q) * tokens, device=q.device)
        segment = torch.bucketize(flat, starts.to(flat), right=True).view(len(q), tokens)
    elif tokens == slots and positions is not None and positions.shape == (len(q), tokens):
        segment = (positions == positions.min()).cumsum(1) * (len(q) == 1)  # packed in one row
    else:
        return ordered
    return lambda rows: ordered(rows) & (segment[:, None, rows, None] == segment[:, None, None])
