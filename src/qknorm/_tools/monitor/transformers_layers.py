"""Watching transformers' layers, where they hand q, k and the mask to an attention function."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_mask

from .masks import by_matrix, by_order, without_padding
from .measure import AttentionCall, Seen
from .tally import Tally

_POSITIONAL = ("query", "key", "value", "attention_mask")
_CHOOSES_KEYS = ("block_table", "k_cache", "indices", "block_indices")  # paged or sparse attention
_CROSS = re.compile("cross|encoder_attn|encdec", re.IGNORECASE)

_watchers: list[tuple[dict[nn.Module, str], Tally]] = []
_lock = threading.Lock()


def is_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def can_watch(module: nn.Module) -> bool:
    """Whether the file that defines the module takes its attention from transformers' registry."""
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return any(
        hasattr(getattr(file, "ALL_ATTENTION_FUNCTIONS", None), "get_interface")
        for file in files
        if file is not sys.modules.get("transformers.modeling_utils")
    )


@contextmanager
def watching(names: dict[nn.Module, str], tally: Tally) -> Iterator[None]:
    """No hook reaches the final q and k, so the registry's look-up is wrapped for this one pass."""
    registry = sys.modules["transformers.modeling_utils"].AttentionInterface
    with _lock:
        if not _watchers:
            registry.get_interface = _watching_look_up(registry.get_interface)
        _watchers.append((names, tally))
    try:
        yield
    finally:
        with _lock:
            _watchers.remove((names, tally))
            if not _watchers:
                registry.get_interface = registry.get_interface.__wrapped__


def _watching_look_up(look_up: Callable[..., Any]) -> Callable[..., Any]:
    def get_interface(registry: Any, kind: str | None, *rest: Any, **more: Any) -> Any:
        attend = look_up(registry, kind, *rest, **more)

        def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = attend(module, *args, **kwargs)
            given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
            for names, tally in list(_watchers):
                if (name := names.get(module)) is None:
                    continue
                if (call := _call(kind or "eager", module, name, given)) is None:
                    what = f"{type(module).__name__} with {kind!r} attention"
                    tally.notes.add(f"the mask of {what} cannot be read, so it is left out")
                else:
                    tally.add(name, call)
            return result

        return watched

    get_interface.__wrapped__ = look_up  # type: ignore[attr-defined]
    return get_interface


def _call(kind: str, module: nn.Module, name: str, given: dict[str, Any]) -> AttentionCall | None:
    q, k, mask = given["query"], given["key"], given.get("attention_mask")
    known = kind in ("eager", "sdpa", "flex_attention") or "flash" in kind
    if not known or q.ndim != 4 or any(given.get(key) is not None for key in _CHOOSES_KEYS):
        return None
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    biases: tuple[Tensor, ...] = ()
    if "flash" in kind:
        seen = _flash(q, k, mask, causal, given)
    elif isinstance(mask, BlockMask):
        seen = _flex(q, k, mask)
    elif mask is not None:
        seen, biases = by_matrix(q, k, mask)
    else:
        seen = by_order(q, k, causal and kind == "sdpa" and q.shape[2] > 1)
    if mask is not None and not _CROSS.search(name):
        seen = without_padding(q, k, seen)
    if given.get("position_bias") is not None:
        biases += (given["position_bias"],)
    scale = q.shape[-1] ** -0.5 if given.get("scaling") is None else given["scaling"]
    sinks = given.get("s_aux", given.get("sinks"))
    return AttentionCall(q, k, seen, scale, cap=given.get("softcap"), biases=biases, sinks=sinks)


def _flex(q: Tensor, k: Tensor, mask: BlockMask) -> Seen:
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
