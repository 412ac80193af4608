"""Writing and reading the JSON Lines log."""

import io
import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._util.files import check_destination
from .._util.texts import parse_json, refuse_lfs_pointer
from .records import FORMAT, Heads, Record, as_json

_START = json.dumps(FORMAT)[:-1].encode()
_MAX_LINE_BYTES = 32 << 20
_MAX_READ_MIB = 4  # of a line, whose parsed form may be 25 times that; 128 × 128 heads take 0.7
_FIGURE_TYPES = {float, int, type(None)}

Layers = dict[str, dict[str, list[float | None]]]
"""A line's figures by layer and by name. One that was not finite is None."""


class Log:
    """Each record goes to the system as one whole line, so a killed run loses no earlier one."""

    def __init__(self, path: Path) -> None:
        check_destination(path)
        if path.is_file() and path.stat().st_size:
            _prepare_to_append(path)
        self._file = path.open("ab")

    def append(self, record: Record) -> None:
        self._file.write(f"{json.dumps(as_json(record))}\n".encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _is_record(line: bytes) -> bool:
    """In UTF-8 alone, since that is what will be appended."""
    try:
        return FORMAT.items() <= parse_json(line.decode("utf-8-sig"), "a line").items()
    except ValueError:
        return False


def _is_torn(last: bytes) -> bool:
    return bool(last) and _START.startswith(last[: len(_START)]) and not _is_record(last)


def _prepare_to_append(path: Path) -> None:
    """Drop the half line of a run that was killed while it wrote. Refuse any other file."""
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start, cut = data[:_MAX_LINE_BYTES], max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            last = data[cut : cut + _MAX_LINE_BYTES]
        first = start.lstrip().partition(b"\n")[0].partition(b"\r")[0]
        partial = _is_torn(last)
        if first and not _is_record(first) and not (partial and cut == 0):
            raise ValueError(
                f"{path} exists and is not a version {FORMAT['version']} log of qknorm.monitor "
                "in UTF-8: pass another path as log="
            )
        if partial:
            file.truncate(cut)
        elif last:
            file.seek(0, 2)
            file.write(b"\n")


def read(path: Path) -> Iterator[tuple[int, Layers]]:
    """Each record's step and figures, a line at a time. A torn last line is passed over."""
    with path.open("rb") as file:
        start = file.peek(64)
        refuse_lfs_pointer(path, start)
        text, limit = io.TextIOWrapper(file, json.detect_encoding(start)), _MAX_READ_MIB << 20
        try:
            for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
                if len(line) == limit:
                    raise ValueError(
                        f"line {number} is longer than the limit of {_MAX_READ_MIB} MiB"
                    )
                is_last = not line.endswith("\n")
                if line.strip() and not (is_last and _is_torn(line.encode())):
                    yield _checked(parse_json(line, f"line {number}"), f"line {number}")
                if is_last:  # what a running writer adds from here on is the rest of this line
                    return
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not a log of qknorm.monitor: it is not UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{path} is not a log of qknorm.monitor: {error}") from None


def _checked(record: dict[str, Any], line: str) -> tuple[int, Layers]:
    kind, version, step, layers = map(record.get, ("format", "version", "step", "layers"))
    if kind != FORMAT["format"]:
        raise ValueError(f"{line} has the format {kind!r:.40}, and not {FORMAT['format']!r}")
    if version != FORMAT["version"]:
        raise ValueError(
            f"{line} has version {version!r:.40}, but this qknorm reads {FORMAT['version']}"
        )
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
