"""Reading text and JSON files, within limits."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .extras import require
from .values import type_name

MAX_JSON_BYTES = 32 << 20
MAX_NESTING = 64
LFS_POINTER = b"version https://git-lfs"
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # `read_text` raises instead


def refuse_lfs_pointer(file: object, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise ValueError(f"{file} is a Git LFS pointer: run `git lfs pull` to get the file")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        data = b"" if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
        if len(data) > max_bytes or file.read(1):
            raise ValueError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path, max_bytes: int) -> str:
    """With `\\n` for every line end. UTF-8 and any file with a byte-order mark are read exactly."""
    if not (data := _read_bytes(path, max_bytes)):
        return ""
    require("chardet", "text")  # which guesses the other encodings
    read = require("bs4.dammit", "text").UnicodeDammit(data, user_encodings=["utf-8"])
    text = read.unicode_markup
    # UTF-16 and UTF-32 without a mark may be valid UTF-8, full of zeros.
    if read.contains_replacement_characters or text.count("\0") > len(text) / 4:
        raise ValueError(f"{path} is not text in an encoding that can be told: save it as UTF-8")
    return re.sub("\r\n?", "\n", text)


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    return parse_json(_read_bytes(path, max_bytes), str(path))


def parse_json(data: bytes | str, source: str) -> dict[str, Any]:
    """The JSON object in `data`. Errors name `source`."""
    if not data.strip():
        raise ValueError(f"{source} is empty, but must hold a JSON object")
    too_deep = ValueError(f"{source} is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        value = json.loads(data, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{source} is not {error.encoding.upper()} text at byte {error.start}: save it as UTF-8"
        ) from None
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} holds a {type(value).__name__}, but must hold a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [x for group in children for x in group if isinstance(x, (dict, list))]):
            return value
    raise too_deep


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The object under `key`, which is empty if the key is absent or null."""
    found = config.get(key)
    if found is not None and not isinstance(found, Mapping):
        raise ValueError(f"{key} must be an object, but got {type_name(found)}")
    return found or {}


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key[:80]!r} appears twice, with different values")
        found[key] = value
    return found
