"""Writing and reading the JSON Lines log."""

import errno
import io
import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._util.files import check_destination
from .._util.texts import parse_json, refuse_lfs_pointer
from .records import FORMAT, Heads, Record, as_json

_START = json.dumps(FORMAT)[:-1].encode()
_MAX_LINE_BYTES = 32 << 20
_MAX_READ_MIB = 4  # of a line, which may take 25 times that once parsed; 128 × 128 heads take 0.7
_FIGURE_TYPES = {float, int, type(None)}

Layers = dict[str, dict[str, list[float | None]]]
"""A line's figures by layer and by name. One that was not finite is None."""


def opened(path: Path) -> io.FileIO:
    check_destination(path)
    if path.is_file() and path.stat().st_size:
        _prepare_to_append(path)
    return path.open("ab", buffering=0)


def append(file: io.FileIO, record: Record) -> None:
    """It goes to the system as one whole line, so a killed run loses no earlier one."""
    line = f"{json.dumps(as_json(record))}\n".encode()
    if (written := file.write(line)) < len(line):  # the disk is full
        file.truncate(file.tell() - written)
        raise OSError(errno.ENOSPC, "a line did not fit")


def _is_record(line: bytes) -> bool:
    """In UTF-8 alone, since that is what will be appended."""
    try:
        return FORMAT.items() <= parse_json(line.decode("utf-8-sig"), "a line").items()
    except ValueError:
        return False


def _is_torn(last: bytes) -> bool:
    return bool(last) and _START.startswith(last[: len(_START)]) and not _is_record(last)


def _prepare_to_append(path: Path) -> None:
    """Drop the half line of a killed run, and the zeros of a power cut. Refuse any other file."""
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start, cut = data[:_MAX_LINE_BYTES], max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            last, size = data[cut : cut + _MAX_LINE_BYTES].rstrip(b"\0"), len(data)
        first = re.split(b"[\n\r\0]", start.lstrip(b"\0").lstrip(), maxsplit=1)[0]
        is_all_torn = cut == 0 and size <= _MAX_LINE_BYTES and (_is_torn(last) or not last)
        if not (_is_record(first) or is_all_torn or start.isspace()):
            raise ValueError(
                f"{path} exists and is not a version {FORMAT['version']} log of qknorm.monitor "
                "in UTF-8: pass another path as log="
            )
        kept = b"" if _is_torn(last) and b"\0" not in last else last
        if size - cut <= _MAX_LINE_BYTES:
            file.truncate(cut + len(kept))
        if kept:
            file.seek(0, 2)
            file.write(b"\n")


def read(path: Path) -> Iterator[tuple[int, Layers]]:
    """Each record's step and figures, a line at a time.

    A torn last line is passed over. So are the zeros that a power cut leaves, and what they tore.
    """
    with path.open("rb") as file:
        start = file.peek(64)[:64]
        refuse_lfs_pointer(path, start)
        encoding = "utf-8-sig" if bytes(4) in start else json.detect_encoding(start)
        text, limit = io.TextIOWrapper(file, encoding), _MAX_READ_MIB << 20
        try:
            for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
                if "\0" in line and not line.endswith("\n"):
                    line += text.readline(_MAX_LINE_BYTES)
                name, parts, is_last = f"line {number}", re.split("\0+", line), line[-1] != "\n"
                if max(map(len, parts)) >= limit or len(line) >= limit + _MAX_LINE_BYTES:
                    raise ValueError(f"{name} is longer than the limit of {_MAX_READ_MIB} MiB")
                if len(parts) > 1 or (is_last and _is_torn(line.encode())):
                    parts = [part for part in parts if _is_record(part.encode())]
                for part in filter(str.strip, parts):
                    yield _checked(parse_json(part, name), name)
                if is_last:  # what a running writer adds from here on is the rest of this line
                    return
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not a log of qknorm.monitor: it is not UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{path} is not a log of qknorm.monitor: {error}") from None


def _checked(record: dict[str, Any], line: str) -> tuple[int, Layers]:
    for key, wanted in FORMAT.items():
        if (found := record.get(key)) != wanted:
            raise ValueError(f"{line} has {key} {found!r:.40}, but this qknorm reads {wanted!r}")
    step, layers = record.get("step"), record.get("layers")
    if isinstance(step, float) and step.is_integer():
        step = int(step)
    if type(step) is not int or abs(step) >= 2**63:
        raise ValueError(f"{line} has the step {step!r:.40}, which must be a 64-bit integer")
    if not isinstance(layers, dict) or not layers:
        raise ValueError(f"{line} has no layers")
    for name, figures in layers.items():
        for figure in Heads._fields:
            values = figures.get(figure) if isinstance(figures, dict) else None
            if not (values and type(values) is list and set(map(type, values)) <= _FIGURE_TYPES):
                raise ValueError(f"{line} has no list of numbers for {figure} of {name:.200}")
    return step, layers
