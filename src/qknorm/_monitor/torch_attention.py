"""The calls of PyTorch's two attention functions, and of our own layer."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import multi_head_attention_forward

from .._frontends.torch.private import tree_map_only
from .._layers.visibility import Tokens, visible
from .call import AttentionCall, Given, Keys, Mask, by_order, capped, with_matrix
from .intercept import loaded
from .padding import without_padding

_QKV = "query", "key", "value"
ORDER = {  # of the positional arguments
    "scaled_dot_product_attention": (*_QKV, "attn_mask", "dropout_p", "is_causal"),
    "multi_head_attention_forward": (*inspect.signature(multi_head_attention_forward).parameters,),
    "qknorm's layer": (*_QKV, "queries", "keys"),
}


def sequences(given: Given) -> Iterator[Given]:
    """The call, or one for each sequence of nested tensors, unless it is empty."""
    parts = [given]
    if given["query"].is_nested:
        rows = zip(*(given[name].detach().unbind() for name in _QKV), strict=True)
        parts = [given | {name: x[None] for name, x in zip(_QKV, row, strict=True)} for row in rows]
    return (part for part in parts if part["query"].numel() and part["value"].numel())


def sdpa_call(given: Given) -> AttentionCall:
    q, k, matrix = given["query"], given["key"], given.get("attn_mask")
    leading = np.broadcast_shapes(q.shape[:-3], k.shape[:-3])
    one_head = max(q.ndim, k.ndim) == 3 and not (given["has_heads"] or given.get("enable_gqa"))

    def batched(x: Tensor) -> Tensor:
        """`[B, H, T, d]`, or the like for a mask."""
        if x.ndim == 3 and one_head:
            return x[:, None]
        x = x[(None,) * (4 - x.ndim)]
        return x.expand(*leading, -1, -1, -1).flatten(0, -4) if len(leading) > 1 else x

    q, k, scale = batched(q), batched(k), given.get("scale")
    q = q.expand(-1, max(q.shape[1], k.shape[1]), -1, -1)
    mask = by_order(q, k, given.get("is_causal", False))
    if isinstance(bias := given.get("attn_mask"), loaded("torch.nn.attention.bias", "CausalBias")):
        first = bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0
        mask, matrix = by_order(q, k, True, first), None  # such a tensor holds no values
    if matrix is None:
        return AttentionCall(q, k, mask, scale)
    mask, mods = with_matrix(q, k, mask, batched(matrix))
    call, first = AttentionCall(q, k, mask, scale, mods), given.get("first")
    # With more keys than queries, only a row for each query can show which are its own.
    aligned = first is not None or q.shape[2] in (k.shape[2], *matrix.shape[-2:-1])
    return call if given["is_cross"] else without_padding(call, given["is_self"] and aligned, first)


def core_call(given: Given) -> AttentionCall:
    config, q, k = given["layer"].config, *(given[name].transpose(1, 2) for name in _QKV[:2])

    def seen(rows: slice, keys: Keys) -> Tensor:
        some = Tokens(*(x[:, rows] for x in given["queries"]))
        near = Tokens(*(x[:, keys] for x in given["keys"]))
        real = (some.order[:, :, None] == near.order[:, None]).any(-1, keepdim=True)
        return (visible(some, near, config.window) & real)[:, None]

    in_order = q.shape[2] == k.shape[2]  # a cache may be a ring
    window = config.window if in_order else None, None
    mask = Mask(seen, by_order(q, k, in_order, window=window).reach)
    return AttentionCall(q, k, mask, 1.0, capped(config.soft_cap))


def multi_head_call(given: Given) -> AttentionCall:
    """It projects q and k inside itself, so its code runs again, to show what SDPA would get."""
    is_self = given["query"].is_set_to(given["key"])
    inner = {"is_self": is_self, "is_cross": False, "has_heads": True}
    inner |= {"first": 0} if is_self else {}

    def attend(*args: Any) -> Tensor:
        inner.update(zip(ORDER["scaled_dot_product_attention"], args, strict=False))
        return args[0]

    own: Any = multi_head_attention_forward
    replaced = {"scaled_dot_product_attention": attend, "has_torch_function": lambda _: False}
    # Detached, or autocast would keep a copy without a gradient for the model's next use.
    arguments = tree_map_only(Tensor, Tensor.detach, {x: given[x] for x in ORDER[own.__name__]})
    arguments |= {"need_weights": False, "is_causal": False}  # which is a hint beside a mask
    FunctionType(own.__code__, own.__globals__ | replaced)(**arguments)
    return sdpa_call(inner)
