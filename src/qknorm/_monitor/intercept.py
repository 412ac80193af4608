"""Stepping between a model and its libraries, and stepping aside again."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from .._frontends.torch.private import current_function_mode, pop_mode
from ..torch._observe import this_thread


class Shared:
    """A change to the whole process. Its first user enters `make()`, and its last exits it."""

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self.users: list[Any] = []
        self.lock, self._make, self._stack = threading.RLock(), make, ExitStack()

    @contextmanager
    def used_by(self, user: object) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self._stack.enter_context(self._make())
            self.users.append(user)
        try:
            yield
        finally:
            with self.lock:
                self.users.remove(user)
                if not self.users:
                    self._stack.close()


@contextmanager
def wrapped(name: str, wrap: Callable[[Any], Any], *owners: object) -> Iterator[None]:
    """Each owner that has the attribute gets `wrap(attribute)` in its place for a while."""
    with ExitStack() as restore:
        for owner in (each for each in owners if hasattr(each, name)):
            restore.callback(setattr, owner, name, old := getattr(owner, name))
            setattr(owner, name, wrap(old))
        yield


def loaded(module: str, name: str) -> Any:
    """Unless the user has imported the module, it is `()`, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


@contextmanager
def unwatched() -> Iterator[None]:
    """A mode costs microseconds for each operation, and keeps some layers off their fused path."""
    with wrapped("listeners", lambda _: [], this_thread), ExitStack() as stack:
        while hasattr(current_function_mode(), "hear"):
            stack.enter_context(pop_mode())
        yield
