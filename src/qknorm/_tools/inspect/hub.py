"""A folder on the Hugging Face hub."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..._util.extras import require

_BUSY = (429, 500, 502, 503, 504)
_PAUSES = (0.5, 1, 2, 4)  # seconds


class Hub:
    """Nothing is cached: the pieces come by HTTP range requests."""

    def __init__(self, repository: str, revision: str, folder: str) -> None:
        # A shared instance would answer from the listings of earlier calls.
        self.files = require("huggingface_hub", "files").HfFileSystem(skip_instance_cache=True)
        self.repository, self.revision, self.folder = repository, revision, folder
        self.root = f"{repository}@{quote(revision, safe='')}/{folder}".rstrip("/")
        with self._one_line_errors():
            self.paths = _patiently(lambda: self.files.ls(self.root, detail=False))

    def label(self, name: str) -> str:
        return "/".join(filter(None, (self.repository, self.folder, name)))

    def size(self, name: str) -> int | None:
        with self._one_line_errors(), suppress(FileNotFoundError):
            entry = _patiently(lambda: self.files.info(f"{self.root}/{name}"))
            if entry["type"] == "file":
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
                f"{name} is no local path, and cannot be read from the hub: {cause}"
            ) from None


def cached_copy(repository: str, revision: str) -> Path | None:
    """The folder of whichever files have been downloaded from it."""
    download = require("huggingface_hub", "files").snapshot_download
    with suppress(FileNotFoundError):
        found = download(repository, revision=revision, local_files_only=True, ignore_patterns="*")
        return Path(found)
    return None


def _patiently(request: Callable[[], Any]) -> Any:
    """huggingface_hub repeats a download that finds the server busy, but not a listing."""
    for pause in _PAUSES:
        try:
            return request()
        except require("huggingface_hub.errors", "files").HfHubHTTPError as error:
            if getattr(error.response, "status_code", None) not in _BUSY:
                raise
        time.sleep(pause)
    return request()
