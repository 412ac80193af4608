"""Writing a file whole or not at all."""

import errno
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO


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
    with draft_of(path) as draft, draft.open("wb") as file:
        yield file


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file that takes the place of `path`, with its mode and owner, only once it is whole."""
    check_destination(path)
    target, is_stream = Path(os.path.realpath(path)), path.exists() and not path.is_file()
    try:
        with _hidden_folder(None if is_stream else target.parent) as folder:
            (draft := folder / "draft").touch()
            old = (path if os.path.lexists(target) else draft).stat()
            yield draft
            if is_stream:  # a pipe or a device must not be replaced
                path.write_bytes(draft.read_bytes())
                return
            # Only root may give a file away, and some file systems have no owners or modes.
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError, AttributeError):
                    os.chown(draft, *owner)
            with suppress(PermissionError):
                draft.chmod(stat.S_IMODE(old.st_mode))
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def _hidden_folder(parent: Path | None) -> Iterator[Path]:
    """`tempfile` cleans up after all but SIGTERM. A program's own handler is left alone."""

    def remove_and_die(*_: object) -> None:
        stack.close()
        signal.raise_signal(signal.SIGTERM)

    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with suppress(ValueError):  # in any thread but the main one
                signal.signal(signal.SIGTERM, remove_and_die)
                stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield Path(stack.enter_context(TemporaryDirectory(".part", ".", parent)))
