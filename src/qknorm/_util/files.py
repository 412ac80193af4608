"""Writing a file whole or not at all."""

import errno
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_FATAL_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


def check_destination(path: Path, suffixes: tuple[str, ...] = ()) -> None:
    """Fail before the work, rather than after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but must be a file")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: the folder {path.parent} does not exist")
    # A rename needs no leave from the file that it replaces, and root has every leave.
    if path.is_file() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, with its mode and owner, only once it is whole."""
    check_destination(path)
    try:
        # A pipe or a device must not be replaced.
        with path.open("wb") if path.exists() and not path.is_file() else _draft_of(path) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def _draft_of(path: Path) -> Iterator[IO[bytes]]:
    path = Path(os.path.realpath(path))
    old = path.stat() if os.path.lexists(path) else None
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    mode = 0o600 if old else 0o666
    with _removed_at_the_end(draft):
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if old:
            # Only root may give a file away, and some file systems have no owners or modes.
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError, AttributeError):
                    os.chown(draft, *owner)
            with suppress(PermissionError):
                draft.chmod(stat.S_IMODE(old.st_mode))
        os.replace(draft, path)


@contextmanager
def _removed_at_the_end(path: Path) -> Iterator[None]:
    """Also if a signal ends the process. A program's own handlers are left alone."""

    def remove_and_die(number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = _FATAL_SIGNALS if threading.current_thread() is threading.main_thread() else []
    unhandled = [number for number in fatal if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, remove_and_die)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        path.unlink(missing_ok=True)
