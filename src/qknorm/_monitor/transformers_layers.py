"""Watching transformers' layers, where they hand q, k and the mask to an attention function."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .call import AttentionCall, Mask, ScoreMod
from .flex_attention import by_block_mask
from .masks import biased, by_order, capped, with_matrix
from .observer import Observer
from .padding import is_cross_attention, without_padding
from .shared import Shared, wrapped

_POSITIONAL = ("query", "key", "value", "attention_mask")
_CHOOSES_KEYS = ("block_table", "k_cache", "indices", "block_indices")  # paged or sparse attention


def is_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def watching(observer: Observer) -> AbstractContextManager[None]:
    """Eager attention is seen here alone. transformers 4 has no such place."""
    return _LOOK_UP.used_by(observer) if hasattr(_registry(), "get_interface") else nullcontext()


def _registry() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)


def _watched_look_up(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """No hook reaches the final q and k, so the registry's look-up is wrapped."""

    def get_interface(registry: Any, kernel: str | None, *rest: Any, **more: Any) -> Any:
        attend = look_up(registry, kernel, *rest, **more)
        return attend if torch.compiler.is_compiling() else _watched(attend, kernel or "eager")

    return get_interface


_LOOK_UP = Shared(lambda: wrapped("get_interface", _watched_look_up, _registry()))


def _watched(attend: Callable[..., Any], kernel: str) -> Callable[..., Any]:
    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        observers = [x for x in _LOOK_UP.users.copy() if x.is_active() and module in x.names]
        if not observers or not _can_read(kernel, given):
            for observer in observers:  # unless it goes on to a function that is seen
                observer.leave_out(module, f"the mask of {kernel!r} attention cannot be read")
            return attend(module, *args, **kwargs)
        with ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer.paused())
            result = attend(module, *args, **kwargs)
        variables = sys._getframe(1).f_locals.values()
        for observer in observers:
            call = partial(_call, kernel, module, observer.names[module], given, variables)
            observer.measure(module, call, given["query"], given["value"])
        return result

    return watched


def _can_read(kernel: str, given: dict[str, Any]) -> bool:
    known = kernel in ("eager", "sdpa", "flex_attention") or "flash" in kernel
    has_heads = all(getattr(given.get(x), "ndim", 0) == 4 for x in _POSITIONAL[:3])
    return known and has_heads and all(given.get(x) is None for x in _CHOOSES_KEYS)


def _tokens_in_cache(module: nn.Module, variables: Iterable[Any]) -> int | Tensor:
    """The queries' own included. A layer has its cache, but does not hand it on."""
    cls = sys.modules["transformers.cache_utils"].Cache
    cache = next((x for x in variables if isinstance(x, cls)), None)
    if not isinstance(index := getattr(module, "layer_idx", None), int):
        return 0
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])[: index + 1]
    # A layer that shares an earlier one's keys, as in Gemma 4, stores none.
    storing = [layer for layer in layers if hasattr(layer, "get_seq_length")]
    return storing[-1].get_seq_length() if storing else 0


def _call(
    kernel: str, module: nn.Module, name: str, given: dict[str, Any], variables: Iterable[Any]
) -> AttentionCall:
    q, k, matrix = given["query"], given["key"], given.get("attention_mask")
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    mods: tuple[ScoreMod, ...] = ()
    if "flash" in kernel:
        mask = _flash(q, k, matrix, causal, given)
    elif isinstance(matrix, Tensor):
        mask, mods = with_matrix(q, k, by_order(q, k, causal=False), matrix)
    elif matrix is not None:
        mask = by_block_mask(q, k, matrix, fused=True)
    else:
        mask = by_order(q, k, causal and kernel == "sdpa" and q.shape[2] > 1)
    mods = capped(given.get("softcap")) + mods + biased(q, k, given.get("position_bias"))
    sinks = given.get("s_aux", given.get("sinks"))
    call = AttentionCall(q, k, mask, given.get("scaling"), mods, sinks)
    if matrix is None or is_cross_attention(name, module):
        return call
    tokens, slots, cached = q.shape[2], k.shape[2], _tokens_in_cache(module, variables)
    if isinstance(cached, Tensor):  # a static cache counts on the device
        return without_padding(call, True, cached.clamp(tokens, slots) - tokens)
    first = min(cached, slots) - tokens
    return without_padding(call, cached > 0 or tokens == slots, first if first >= 0 else None)


def _flash(q: Tensor, k: Tensor, real: Tensor | None, causal: bool, given: dict[str, Any]) -> Mask:
    """FlashAttention gets no matrix: at most `[B, S]` of padding, or the starts of sequences."""
    tokens, slots, window = q.shape[2], k.shape[2], given.get("sliding_window")
    if not isinstance(window, (tuple, list)):  # a number counts the query's own key
        window = (None if window is None else window - 1,) * 2
    filled = slots if real is None else real.shape[1]  # a static cache has slots to spare
    ordered = by_order(q, k, causal, filled - tokens, window)
    if real is not None:
        shown = nn.functional.pad(real.bool(), (0, slots - filled))[:, None, None]
        return ordered.where(lambda _, keys: shown[..., keys])
    starts, positions = given.get("cu_seq_lens_q"), given.get("position_ids")
    if tokens == slots and starts is not None:
        flat = torch.arange(len(q) * tokens, device=q.device)
        segment = torch.bucketize(flat, starts.to(flat), right=True).view(len(q), 1, tokens)
    elif (
        tokens == slots and positions is not None and positions.shape == (1, tokens) and len(q) == 1
    ):
        segment = (positions == positions.min()).cumsum(1)[:, None]  # packed in one row
    else:
        return ordered
    return ordered.where(lambda rows, keys: segment[..., rows, None] == segment[:, None, :, keys])
