"""FlexAttention's block mask and score mod."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._frontends.torch import private
from .call import AttentionCall, Given, Keys, Mask, by_order, indices
from .padding import without_padding

_outlines: WeakKeyDictionary[Any, tuple[object, Tensor]] = WeakKeyDictionary()


def call(given: Given) -> AttentionCall:
    q, k, mask = given["query"], given["key"], given["block_mask"]

    def modified(scores: Tensor, rows: slice, keys: Keys) -> Tensor:
        return _applied(given["score_mod"], q, rows, keys, scores).to(scores.dtype)

    call = AttentionCall(q, k, by_block_mask(q, k, mask, given["fused"]), given["scale"])
    if mask is not None and not given["is_cross"]:
        call = without_padding(call, given["is_self"] and q.shape[2] == k.shape[2])
    return call if given["score_mod"] is None else replace(call, mods=(modified,))


def by_block_mask(q: Tensor, k: Tensor, mask: Any, fused: bool) -> Mask:
    """The kernel asks `mask_mod` only in the blocks listed as partial. Unfused code lists none."""
    if mask is None:
        return by_order(q, k, causal=False)
    asked = by_order(q, k, causal=False)._replace(seen=lambda *at: _applied(mask.mask_mod, q, *at))
    if not fused:
        return asked
    (height, width), slots = mask.BLOCK_SIZE, k.shape[2]
    partial = _table(mask.kv_num_blocks, mask.kv_indices, columns := -(-slots // width))
    full = torch.zeros_like(partial)
    if mask.full_kv_indices is not None:
        full = _table(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    outline = (partial | full).flatten(0, 1).any(0)
    # To skip blocks the host must know them. That is a wait, so the layers and steps share it.
    version = [private.version_of(x) for x in mask.as_tuple() if torch.is_tensor(x)], columns
    if _outlines.get(mask, (None,))[0] != version:
        _outlines[mask] = version, outline.cpu()

    def seen(rows: slice, keys: Keys) -> Tensor:
        row, column = indices(rows, q) // height, indices(keys, q) // width
        is_partial, is_full = (table[:, :, row][..., column] for table in (partial, full))
        return is_full | (is_partial & asked.seen(rows, keys))

    def reach(rows: slice) -> Keys:
        def listed(table: Tensor) -> Tensor:
            blocks = table[rows.start // height : (rows.stop - 1) // height + 1].any(0)
            return blocks[:, None].expand(-1, min(width, slots)).flatten()[:slots]

        if not len(found := listed(_outlines[mask][1]).numpy().nonzero()[0]):
            return slice(0, 0)
        if found[-1] - found[0] < len(found):
            return slice(int(found[0]), int(found[-1]) + 1)
        return listed(outline).nonzero_static(size=len(found))[:, 0]

    return Mask(seen, reach)


def _table(counts: Tensor, listed: Tensor, columns: int) -> Tensor:
    """`[B or 1, H or 1, rows, columns]` of blocks, true for the first `counts` in each list."""
    counts, listed = counts[(None,) * (3 - counts.ndim)], listed[(None,) * (4 - listed.ndim)]
    counted = torch.arange(listed.shape[-1], device=listed.device) < counts[..., None]
    table = counted.new_zeros((*counts.shape, columns + 1))
    return table.scatter_(-1, listed.long().where(counted, columns), True)[..., :columns]


def _applied(
    mod: Callable[..., Tensor], q: Tensor, rows: slice, keys: Keys, *old: Tensor
) -> Tensor:
    """A mod is written for one entry. The result has one batch row or head where all are alike."""
    axes = [indices(part, q) for part in (slice(0, len(q)), slice(0, q.shape[1]), rows, keys)]
    for axis in (3, 2, 1, 0):
        mod = torch.vmap(mod, (0,) * len(old) + tuple(0 if i == axis else None for i in range(4)))
    with private.IndexingUnderVmap():
        new = mod(*(scores.expand(*map(len, axes)) for scores in old), *axes)
    return new if old else new[: None if new.stride(0) else 1, : None if new.stride(1) else 1]
