"""What the operations before an attention call show of it, which its arguments do not."""

import weakref
from collections import deque
from typing import Any

from torch import Size, Tensor, nn

from .call import Given
from .modules import callers

_MOST_STREAMS = 3  # such as text, images and sound, each with a norm of its own


class Clues:
    """A `QKNorm` knows the query scale. It shows self-attention, as do projections of one input."""

    def __init__(self) -> None:
        # Those whose attention is still to come, with their queries' shapes and their callers.
        self.norms: deque[tuple[Any, Size, nn.Module | None]] = deque(maxlen=_MOST_STREAMS)
        # The latest linear layers that share their input: it, and their outputs' widths and sizes.
        self._run: list[tuple[weakref.ref[Tensor], int, int]] = []
        self._run_before = self._run
        self._bottleneck: Any = lambda: None  # or a weak reference to a narrow output

    def after_norm(self, norm: nn.Module, query: Tensor) -> None:
        caller = next((module for module in callers(nn.Module) if module is not norm), None)
        self.norms.append((norm, query.shape, caller))

    def after_linear(self, x: Tensor, y: Tensor) -> None:
        while self.norms and self.norms[0][2] not in set(callers(nn.Module)):
            self.norms.popleft()  # its caller has returned, so its attention is past, seen or not
        if self._bottleneck() is x:  # the two halves of a low-rank adapter
            self._run, self._bottleneck = self._run_before, lambda: None
            return
        self._run_before, own = self._run, (weakref.ref(x), y.size(-1), y.numel())
        self._run = [*(layer for layer in self._run if layer[0]() is x), own]
        self._bottleneck = weakref.ref(y) if y.size(-1) < x.size(-1) else lambda: None

    def take(self, given: Given) -> Given:
        """With the norms that made the query: none, or one for each stream of joint attention."""
        query, waiting = given["query"], list(self.norms)
        self.norms.clear()
        for count in range(1, len(waiting) + 1):
            norms, shapes, _ = zip(*waiting[-count:], strict=True)
            if query.numel() == sum(x.numel() for x in shapes if x[-1] == query.size(-1)):
                scales = {norm.config.query_scale for norm in norms}
                found = {"norms": norms, "is_self": True, "has_heads": len(shapes[0]) == 3}
                return found | {"scale_in_q": scales.pop() if len(scales) == 1 else 1.0}
        return {"norms": (), "is_self": self._projected(given), "has_heads": False}

    def _projected(self, given: Given) -> bool:
        """By three layers, or by fewer that give enough for all three."""
        qkv = given["query"], given["key"], given["value"]
        if qkv[0].is_nested or not self._run:  # nested tensors have no padding
            return False
        width = sum(x.size(-1) * (x.size(-3) if x.ndim > 3 else 1) for x in qkv)
        # With three axes the heads may hide in the batch, where the width misses them.
        numel = sum(x.numel() // max(1, x.size(-2)) for x in qkv) * qkv[0].size(-2)
        _, widths, numels = zip(*self._run, strict=True)
        return len(widths) >= 3 or (sum(widths) >= width and sum(numels) >= numel)
