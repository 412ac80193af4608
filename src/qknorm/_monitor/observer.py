"""One measured pass: the attention that was seen in it, and that which was not."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._frontends.torch.private import (
    FakeTensor,
    current_function_mode,
    disable_current_modes,
    is_transformed,
    pop_mode,
)
from .call import AttentionCall
from .measure import measure
from .ranks import shard_by_weights
from .tally import Tally


class Observer(TorchFunctionMode):
    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.names, self.tally = names, Tally()
        self.seen: set[nn.Module] = set()
        self.left_out: dict[nn.Module, str] = {}
        self._thread: int | None = threading.get_ident()
        self._paused = False

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == self._thread:
            super().__exit__(*error)
        self._thread = None  # if the monitor was left in another thread, which cannot pop this mode

    def is_active(self) -> bool:
        is_quiet = torch.compiler.is_compiling() or self._paused
        return not is_quiet and threading.get_ident() == self._thread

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

    def fail(self, module: nn.Module, error: Exception) -> None:
        self.seen.add(module)
        said = f"{type(error).__name__}: {error}".partition("\n")[0]
        self.tally.left_out[self.names[module]] = f"measuring it raised {said:.200}"

    def measure(
        self,
        module: nn.Module,
        describe: Callable[[], AttentionCall],
        q: Tensor,
        v: Tensor,
        shard: int | None = None,
    ) -> None:
        """`describe` may compute. Nothing that watches the model's operations sees it do so."""
        if _holds_no_values(q) or is_transformed():
            self.leave_out(module, "it runs on meta or fake tensors, or under torch.func")
            return
        self.seen.add(module)
        if not (q.numel() and v.numel()):
            return
        # Selective checkpointing replays saved products in order, and must not be handed ours.
        with self.paused(), unwatched(), disable_current_modes(), torch.no_grad():
            try:
                call = describe()
                if shard is None:
                    shard = shard_by_weights(call.q.shape[1], q.shape[-1], v.shape[-1])
                with torch.autocast(q.device.type, enabled=False):
                    self.tally.add(self.names[module], shard, measure(call))
            except Exception as error:
                self.fail(module, error)


def _holds_no_values(x: Tensor) -> bool:
    return x.is_meta or isinstance(x, FakeTensor)


def is_watched() -> bool:
    return not torch.compiler.is_compiling() and isinstance(current_function_mode(), Observer)


@contextmanager
def unwatched() -> Iterator[None]:
    """A mode costs microseconds for each operation, and keeps some layers off their fused path."""
    with ExitStack() as stack:
        while is_watched():
            stack.enter_context(pop_mode())
        yield
