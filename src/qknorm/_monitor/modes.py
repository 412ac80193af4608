"""The monitor's place on PyTorch's stack of function modes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode

from .._frontends.torch.private import current_function_mode, pop_mode


class WatchingMode(TorchFunctionMode):
    """Any monitor's mode."""


def is_watched() -> bool:
    return not torch.compiler.is_compiling() and isinstance(current_function_mode(), WatchingMode)


@contextmanager
def unwatched() -> Iterator[None]:
    """A mode costs microseconds for each operation, and keeps some layers off their fused path."""
    with ExitStack() as stack:
        while is_watched():
            stack.enter_context(pop_mode())
        yield
