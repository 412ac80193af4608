"""Watching transformers' layers, where they hand q, k and the mask to an attention function."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..torch._observe import announce
from .call import AttentionCall, Given, Mask, ScoreMod, biased, by_order, capped, with_matrix
from .flex_attention import by_block_mask
from .intercept import Shared, loaded, unwatched, wrapped
from .padding import without_padding

_POSITIONAL = ("query", "key", "value", "attention_mask")
_CHOOSES_KEYS = ("block_table", "k_cache", "indices", "block_indices")  # paged or sparse attention
_REGISTRY = "transformers.modeling_utils", "AttentionInterface"


def _watched_look_up(look_up: Callable[..., Any]) -> Callable[..., Any]:
    def get_interface(registry: Any, kernel: str | None, *rest: Any, **more: Any) -> Any:
        attend = look_up(registry, kernel, *rest, **more)
        return attend if torch.compiler.is_compiling() else _watched(attend, kernel or "eager")

    return get_interface


# No hook reaches the final q and k. transformers 4 lacks this look-up, so its eager code is unseen.
LOOK_UP = Shared(lambda: wrapped("get_interface", _watched_look_up, loaded(*_REGISTRY)))


def _watched(attend: Callable[..., Any], kernel: str) -> Callable[..., Any]:
    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs | {"layer": module}
        if not _can_read(kernel, given):
            announce("", given | {"unreadable": f"the mask of {kernel!r} attention cannot be read"})
            return attend(module, *args, **kwargs)
        with unwatched():
            result = attend(module, *args, **kwargs)
        announce("transformers' layer", given | {"kernel": kernel, "frame": sys._getframe(1)})
        return result

    return watched


def _can_read(kernel: str, given: Given) -> bool:
    known = kernel in ("eager", "sdpa", "flex_attention") or "flash" in kernel
    has_heads = all(getattr(given.get(x), "ndim", 0) == 4 for x in _POSITIONAL[:3])
    return known and has_heads and all(given.get(x) is None for x in _CHOOSES_KEYS)


def _tokens_in_cache(module: nn.Module, variables: Given) -> int | Tensor:
    """The queries' own included. A layer has its cache, but does not hand it on."""
    cls = loaded("transformers.cache_utils", "Cache")
    cache = next((x for x in variables.values() if isinstance(x, cls)), None)
    if not isinstance(index := getattr(module, "layer_idx", None), int):
        return 0
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])[: index + 1]
    # A layer that shares an earlier one's keys, as in Gemma 4, stores none.
    storing = [layer for layer in layers if hasattr(layer, "get_seq_length")]
    return storing[-1].get_seq_length() if storing else 0


def call(given: Given) -> AttentionCall:
    module, kernel = given["layer"], given["kernel"]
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
    if matrix is None or given["is_cross"]:
        return call
    tokens, slots = q.shape[2], k.shape[2]
    cached = _tokens_in_cache(module, given["frame"].f_locals)
    if isinstance(cached, Tensor):  # a static cache counts on the device
        return without_padding(call, True, cached.clamp(tokens, slots) - tokens)
    first = min(cached, slots) - tokens
    return without_padding(call, cached > 0 or tokens == slots, first if first >= 0 else None)


def _flash(q: Tensor, k: Tensor, real: Tensor | None, causal: bool, given: Given) -> Mask:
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
    if tokens != slots:
        return ordered
    if starts is not None:
        flat = torch.arange(len(q) * tokens, device=q.device)
        segment = torch.bucketize(flat, starts.to(flat), right=True).view(len(q), 1, tokens)
    elif positions is not None and positions.shape == (1, tokens) and len(q) == 1:
        segment = (positions == positions.min()).cumsum(1)[:, None]  # packed in one row
    else:
        return ordered
    return ordered.where(lambda rows, keys: segment[..., rows, None] == segment[:, None, :, keys])
