"""Folders of files that can be read in pieces, on disk or on the hub."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from ..._util.extras import require
from ..._util.texts import MAX_JSON_BYTES, parse_json, read_json
from ..._util.values import file_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")
_MAX_SKIPPED = 16 << 20  # of a file's start, if a server cannot send a range


class Store(Protocol):
    def label(self, name: str) -> str: ...
    def size(self, name: str) -> int | None:
        """`None` if there is no such file."""

    def read(self, name: str, start: int, length: int) -> bytes: ...
    def json(self, name: str) -> dict[str, Any]: ...
    def names(self) -> list[str]: ...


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
    repository, revision, inside = hub[1], hub[2], (hub[3] or "").strip("/")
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

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))


class Hub:
    """Nothing is cached: the pieces come by HTTP range requests."""

    def __init__(self, repository: str, revision: str | None, folder: str) -> None:
        self.hub = require("huggingface_hub", "files")
        self.utils = require("huggingface_hub.utils", "files")
        self.repository, self.revision, self.folder = repository, revision, folder
        self.sizes: dict[str, int | None] = {}

    def label(self, name: str) -> str:
        return "/".join(filter(None, (self.repository, self.folder, name)))

    def size(self, name: str) -> int | None:
        if name not in self.sizes:
            with self._one_line_errors():
                try:
                    self.sizes[name] = self.hub.get_hf_file_metadata(self._url(name)).size
                except self.utils.EntryNotFoundError:
                    self.sizes[name] = None
        return self.sizes[name]

    def read(self, name: str, start: int, length: int) -> bytes:
        if not length:
            return b""
        wanted = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        headers, data = self.utils.build_hf_headers() | wanted, bytearray()
        with self._one_line_errors(), self._stream(name, headers) as (response, chunks):
            self.utils.hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start
            if skip > _MAX_SKIPPED:
                raise ValueError(
                    f"the server cannot send a part of {self.label(name)}: download it"
                )
            for chunk in chunks:
                data += chunk
                if response.status_code != 206 and len(data) >= skip + length:
                    break
        return bytes(data[skip : skip + length])

    def json(self, name: str) -> dict[str, Any]:
        size = self.size(name) or 0
        if size > MAX_JSON_BYTES:
            raise ValueError(f"{self.label(name)} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
        return parse_json(self.read(name, 0, size), self.label(name))

    def names(self) -> list[str]:
        with self._one_line_errors():
            entries = self.hub.HfApi().list_repo_tree(
                self.repository, self.folder or None, revision=self.revision
            )
            return sorted(entry.path.rpartition("/")[2] for entry in entries)

    @contextmanager
    def _stream(self, name: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
        options = {"headers": headers, "timeout": self.hub.constants.HF_HUB_DOWNLOAD_TIMEOUT}
        if hasattr(self.utils, "http_stream_backoff"):
            with self.utils.http_stream_backoff("GET", self._url(name), **options) as response:
                yield response, response.iter_bytes()
        else:  # before version 1, which transformers 4 needs
            with self.utils.http_backoff(
                "GET", self._url(name), stream=True, **options
            ) as response:
                yield response, response.iter_content(1 << 16)

    def _url(self, name: str) -> str:
        return self.hub.hf_hub_url(
            self.repository, name, subfolder=self.folder, revision=self.revision
        )

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        utils, name = self.utils, self.label("")
        try:
            yield
        except utils.GatedRepoError:
            raise PermissionError(
                f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from None
        except utils.RevisionNotFoundError:
            raise FileNotFoundError(f"{name} has no revision {self.revision}") from None
        except (utils.RepositoryNotFoundError, utils.EntryNotFoundError):
            raise FileNotFoundError(
                f"{name} is neither on disk nor on the hub (if it is private, run `hf auth login`)"
            ) from None
        except (self.hub.errors.HTTPError, OSError) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ConnectionError(
                f"{name} is not on disk, and cannot be read from the hub: {cause}"
            ) from None
