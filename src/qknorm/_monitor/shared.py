"""Changes to the whole process, which passes in several threads need at overlapping times."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


class Shared:
    """Its first user enters `make()`, and the last to leave exits it."""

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
    """Each owner's attribute is replaced by `wrap(attribute)` for a while."""
    with ExitStack() as restore:
        for owner in owners:
            restore.callback(setattr, owner, name, old := getattr(owner, name))
            setattr(owner, name, wrap(old))
        yield
