"""Saying so when plain tensor code runs in a kernel's place, or refusing to let it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .private import run_while_compiling

REQUESTED = "QKNORM_BACKEND is plain"

_announced: set[str] = set()
_bans: list[None] = []  # one for each `forbidden()` that is open, on any thread


class FallbackError(RuntimeError):
    """Plain code was about to run inside `forbidden()`."""

    def __init__(self, device_type: str, reason: str) -> None:
        super().__init__(device_type, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "plain tensor code would replace the kernel on {}, since {}".format(*self.args)


@run_while_compiling
def announce(device_type: str, reason: str) -> None:
    """One warning for each reason, unless the user asked for plain code or nothing is computed."""
    message = f"qknorm runs plain tensor code on {device_type}, which is slower, since {reason}"
    if _bans:
        raise FallbackError(device_type, reason)
    if message not in _announced and reason != REQUESTED and device_type != "meta":
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        _announced.add(message)


@contextmanager
def forbidden() -> Iterator[None]:
    """For whatever measures the kernels. It holds on every thread, since autograd has its own."""
    _bans.append(None)
    try:
        yield
    finally:
        _bans.pop()
