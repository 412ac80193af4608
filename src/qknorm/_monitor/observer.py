"""One measured pass: the attention that was seen in it, and that which was not."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._frontends.torch.private import FakeTensor, disable_current_modes, is_transformed
from .measure import AttentionCall, measure
from .modes import unwatched
from .ranks import shard_by_weights
from .tally import Tally


class Observer:
    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.names, self.tally = names, Tally()
        self.seen: set[nn.Module] = set()
        self.left_out: dict[nn.Module, str] = {}
        self._thread: int | None = threading.get_ident()
        self._paused = False

    def in_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def is_active(self) -> bool:
        return not (torch.compiler.is_compiling() or self._paused) and self.in_its_thread()

    def is_watching(self, module: nn.Module | None) -> bool:
        return self.is_active() and module in self.names

    def stop(self) -> None:
        self._thread = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def leave_out(self, module: nn.Module, reason: str) -> None:
        """It counts only if the module's attention is not seen in another way."""
        self.left_out.setdefault(module, reason)

    def measure(
        self,
        module: nn.Module,
        describe: Callable[[], AttentionCall],
        q: Tensor,
        v: Tensor,
        shard: int | None = None,
    ) -> None:
        """`describe` may compute. Nothing that watches the model's operations sees it do so."""
        if q.is_meta or isinstance(q, FakeTensor) or is_transformed():
            self.leave_out(module, "it runs on meta or fake tensors, or under torch.func")
            return
        self.seen.add(module)
        # Selective checkpointing replays saved products in order, and must not be handed ours.
        with self.paused(), unwatched(), disable_current_modes(), torch.no_grad():
            call = describe()
            if (totals := measure(call)) is not None:
                if shard is None:
                    shard = shard_by_weights(call.q.shape[1], q.shape[-1], v.shape[-1])
                self.tally.add(self.names[module], shard, totals)
