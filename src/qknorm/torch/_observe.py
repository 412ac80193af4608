"""Telling an open monitor of attention that it cannot see."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.values import flag, number, type_name


class _Thread(threading.local):
    def __init__(self) -> None:
        # One for each pass that is being measured. It gets a function's name, and its arguments.
        self.listeners: list[Callable[[str, dict[str, Any]], None]] = []


this_thread = _Thread()


def announce(function: str, arguments: dict[str, Any]) -> None:
    for listener in this_thread.listeners:
        listener(function, arguments)


def observe(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
) -> None:
    """Have `qknorm.monitor` measure an attention call of your own. Call it in a module's forward.

    The arguments mean what those of `scaled_dot_product_attention` do. Outside a measured step
    they are only checked, and compiled code holds nothing of the call.

    Args:
        q: `[B, H, T, d]`.
        k: `[B, Hkv, S, d]`, where `Hkv` divides `H`.
        scale: What attention multiplies `q · k` by. None is `1 / √d`.
        attn_mask: Broadcasts to `[B, H, T, S]`. True lets a query see a key, and floats are added.
        is_causal: Query `i` sees the keys up to `i`.
    """
    if torch.compiler.is_compiling():
        return
    _check_tensors(q, k, attn_mask)
    given = {"query": q, "key": k, "value": k, "attn_mask": attn_mask}
    given_scale = None if scale is None else number("scale", scale, "any")
    options = {"scale": given_scale, "is_causal": flag("is_causal", is_causal)}
    announce("observe", given | options | {"enable_gqa": q.shape[-3:-2] != k.shape[-3:-2]})


def _check_tensors(q: Tensor, k: Tensor, mask: Tensor | None) -> None:
    for name, x in {"q": q, "k": k, "attn_mask": q if mask is None else mask}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type_name(x)}")
        if not (x.is_floating_point() or (name == "attn_mask" and x.dtype == torch.bool)):
            wanted = "bool or floating" if name == "attn_mask" else "floating"
            raise TypeError(f"{name} must have a {wanted} dtype, but has {x.dtype}")
    fits = q.ndim == k.ndim >= 2 and q.shape[-1] == k.shape[-1]
    if not fits or (q.ndim > 2 and q.shape[-3] % max(1, k.shape[-3])):
        raise ValueError(
            f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}, but they must be "
            "[B, H, T, d] and [B, Hkv, S, d], where Hkv divides H"
        )
    logits = (*q.shape[:-1], k.shape[-2])
    if mask is not None and type(mask) is Tensor:  # a subclass, as of a causal bias, has no shape
        sizes = zip(mask.shape[::-1], logits[::-1], strict=False)
        if mask.ndim > q.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}, but must broadcast to {logits}"
            )
