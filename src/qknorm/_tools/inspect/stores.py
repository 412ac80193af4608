"""Folders of files that can be read in pieces, on disk or on the hub."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from ..._util.extras import require
from ..._util.texts import MAX_JSON_BYTES, parse_json, refuse_lfs_pointer
from ..._util.values import file_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


class Store(Protocol):
    def label(self, name: str) -> str: ...
    def size(self, name: str) -> int | None:
        """`None` if there is no such file."""

    def read(self, name: str, start: int, length: int) -> bytes: ...
    def names(self) -> list[str]: ...


def json_in(store: Store, name: str) -> dict[str, Any]:
    if (size := store.size(name) or 0) > MAX_JSON_BYTES:
        raise ValueError(f"{store.label(name)} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    refuse_lfs_pointer(store.label(name), data := store.read(name, 0, size))
    return parse_json(data, store.label(name))


def locate(argument: str, source: object) -> tuple[Store, str | None]:
    """The folder that `source` means, and the file in it if it names one."""
    path = file_path(argument, source).expanduser()
    if source == "":
        raise ValueError(f"{argument} is empty, but must name a checkpoint")
    if path.is_dir():
        return Folder(path), None
    if path.is_file():
        return Folder(path.parent), path.name
    if path.exists():
        raise ValueError(f"{path} is a pipe or a device, but must be a file or a folder")
    # A slip in a local path should not be sent to the hub.
    hub = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not hub or Path(path.parts[0]).exists() or hub[1].endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
    repository, revision, inside = hub[1], hub[2] or "main", (hub[3] or "").strip("/")
    if inside.endswith(_FILE_SUFFIXES):
        folder, _, name = inside.rpartition("/")
        return Hub(repository, revision, folder), name
    return Hub(repository, revision, inside), None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def label(self, name: str) -> str:
        return str(self.path / name)

    def size(self, name: str) -> int | None:
        return (self.path / name).stat().st_size if (self.path / name).is_file() else None

    def read(self, name: str, start: int, length: int) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))


class Hub:
    """Nothing is cached: the pieces come by HTTP range requests."""

    def __init__(self, repository: str, revision: str, folder: str) -> None:
        # A shared instance would answer from the listings of earlier calls.
        self.files = require("huggingface_hub", "files").HfFileSystem(skip_instance_cache=True)
        self.repository, self.revision, self.folder = repository, revision, folder
        self.root = f"{repository}@{revision}/{folder}".rstrip("/")
        with self._one_line_errors():
            self.paths = self.files.ls(self.root, detail=False)

    def label(self, name: str) -> str:
        return "/".join(filter(None, (self.repository, self.folder, name)))

    def size(self, name: str) -> int | None:
        with self._one_line_errors(), suppress(FileNotFoundError):
            if (entry := self.files.info(f"{self.root}/{name}"))["type"] == "file":
                return entry["size"]
        return None

    def read(self, name: str, start: int, length: int) -> bytes:
        path = f"{self.root}/{name}"
        with self._one_line_errors():  # the default cache would read megabytes ahead
            data = self.files.cat_file(path, start, start + length, cache_type="none")
        if len(data) > length:
            raise ValueError(f"the server cannot send a part of {self.label(name)}: download it")
        return data

    def names(self) -> list[str]:
        return sorted(path.rpartition("/")[2] for path in self.paths)

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        errors, name = require("huggingface_hub.errors", "files"), self.label("")
        try:
            yield
        except (errors.HTTPError, errors.EntryNotFoundError, OSError) as error:
            # HfFileSystem wraps what the hub says of a repository in a FileNotFoundError.
            answer = error.__cause__ if isinstance(error, FileNotFoundError) else error
            if isinstance(answer, errors.GatedRepoError):
                raise PermissionError(
                    f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
                ) from None
            if isinstance(answer, errors.RevisionNotFoundError):
                raise FileNotFoundError(f"{name} has no revision {self.revision}") from None
            if isinstance(error, (FileNotFoundError, errors.EntryNotFoundError)):
                raise FileNotFoundError(
                    f"{name} is neither on disk nor on the hub "
                    "(if it is private, run `hf auth login`)"
                ) from None
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ConnectionError(
                f"{name} is not on disk, and cannot be read from the hub: {cause}"
            ) from None
