"""The JSON Lines log."""

import json
import mmap
from pathlib import Path

from ..._util.files import check_destination
from ..._util.texts import parse_json
from .records import FORMAT, Record, as_json

_START = json.dumps(FORMAT)[:-1].encode()
_MAX_LINE_BYTES = 32 << 20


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


def _prepare_to_append(path: Path) -> None:
    """Drop the half line of a run that was killed while it wrote. Refuse any other file."""
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start, cut = data[:_MAX_LINE_BYTES], max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            last = data[cut : cut + _MAX_LINE_BYTES]
        first = start.lstrip().partition(b"\n")[0].partition(b"\r")[0]
        partial = bool(last) and _START.startswith(last[: len(_START)]) and not _is_record(last)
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
