"""Folders of files that can be read in pieces, on disk or on the hub."""

import errno
import os
import re
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from ..._util.texts import MAX_JSON_BYTES, parse_json, refuse_lfs_pointer
from ..._util.values import file_path
from .hub import Hub, cached_copy

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@((?:refs/\w+/)?[^/]+))?(?:/(.*))?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def label(self, name: str) -> str:
        return str(self.path / name)

    def size(self, name: str) -> int | None:
        """`None` if there is no such file."""
        return (self.path / name).stat().st_size if (self.path / name).is_file() else None

    def read(self, name: str, start: int, length: int) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))


Store: TypeAlias = Folder | Hub


def json_in(store: Store, name: str) -> dict[str, Any]:
    if (size := store.size(name) or 0) > MAX_JSON_BYTES:
        raise ValueError(f"{store.label(name)} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    refuse_lfs_pointer(store.label(name), data := store.read(name, 0, size))
    return parse_json(data, store.label(name))


def locate(argument: str, source: object) -> tuple[Store, str | None, str | None]:
    """The folder that `source` means, the file in it if it names one, and any note on it."""
    path = file_path(argument, source, "a PyTorch model, a string or a path").expanduser()
    if source == "":
        raise ValueError(f"{argument} is empty, but must name a checkpoint")
    if path.is_dir():
        return Folder(path), None, None
    if path.is_file():
        return Folder(path.parent), path.name, None
    if path.exists():
        raise ValueError(f"{path} is a pipe or a device, but must be a file or a folder")
    # A slip in a local path should not be sent to the hub.
    hub = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not hub or Path(path.parts[0]).exists() or hub[1].endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
    repository, revision, folder = hub[1], unquote(hub[2] or "main"), (hub[3] or "").strip("/")
    name = None
    if folder.endswith(_FILE_SUFFIXES):
        folder, _, name = folder.rpartition("/")
    try:
        return Hub(repository, revision, folder), name, None
    except ConnectionError as error:
        copy = cached_copy(repository, revision)
        if copy is None or not (copy / folder).is_dir():
            raise
        return Folder(copy / folder), name, f"read from the copy in {copy}, since {error}"
