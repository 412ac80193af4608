"""The header of a GGUF file.

`gguf.GGUFReader` needs the whole file on disk, and makes two arrays for each word of the
vocabulary. This steps over them.
"""

import math
import struct
from typing import Any

import numpy as np

from ..._spec.layer_keys import MAX_LAYERS
from ..._util.extras import require
from ..._util.texts import MAX_NESTING
from .tensors import File, Header, Tensor

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_HEADER = 64 << 20
_MAX_ENTRIES = 100_000  # keys, or tensors
_MAX_DIMENSIONS = 4


def read_gguf(file: File, start: bytes) -> Header:
    """`start` is the file's first bytes."""
    sizes = require("gguf", "files").GGML_QUANT_SIZES
    types = {int(type_id): (type_id.name, *size) for type_id, size in sizes.items()}
    cursor = _Cursor(file, start)
    if (version := cursor.scalar("I")) not in (2, 3):
        found = "big-endian" if version >> 24 in (2, 3) else f"version {version} of"
        raise ValueError(f"{file} is {found} GGUF, but must be version 2 or 3, little-endian")
    tensor_count, key_count = cursor.count("Q", _MAX_ENTRIES), cursor.count("Q", _MAX_ENTRIES)
    metadata = {cursor.string(): cursor.value(cursor.scalar("I")) for _ in range(key_count)}
    entries = []
    for _ in range(tensor_count):
        name = cursor.string()
        shape = tuple(cursor.scalar("Q") for _ in range(cursor.count("I", _MAX_DIMENSIONS)))
        entries.append((name, shape[::-1], cursor.scalar("I"), cursor.scalar("Q")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"{file} is damaged: general.alignment is {alignment!r:.80}")
    base, tensors = cursor.at + -cursor.at % alignment, []
    for name, shape, type_id, offset in entries:
        # A quantisation newer than the package has an unknown size, which no norm weight needs.
        dtype, block, block_bytes = types.get(type_id, (f"number {type_id}", 1, 0))
        length = math.prod(shape) * block_bytes // block
        tensors.append(Tensor(file, name, dtype, shape, base + offset, base + offset + length))
    return Header(tensors, metadata)


class _Cursor:
    def __init__(self, file: File, start: bytes) -> None:
        self.file, self.data, self.at = file, bytearray(start), len(b"GGUF")

    def take(self, length: int) -> bytearray:
        self.at += length
        if self.at > (have := len(self.data)):
            self.file.check_reaches(self.at)
            if self.at > _MAX_HEADER:
                raise ValueError(
                    f"{self.file} has a header larger than the limit of {_MAX_HEADER >> 20} MiB"
                )
            self.data += self.file.read(have, min(self.at + have, self.file.size) - have)
        return self.data[self.at - length : self.at]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int) -> int:
        if (count := self.scalar(code)) > most:
            raise ValueError(f"{self.file} is damaged: a count of {count:,} is over {most:,}")
        return count

    def string(self) -> str:
        try:
            return self.take(self.scalar("Q")).decode()
        except UnicodeDecodeError:
            raise ValueError(
                f"{self.file} is damaged: the string before byte {self.at:,} is not UTF-8"
            ) from None

    def value(self, type_id: int, depth: int = 0) -> Any:
        """Of arrays, only a short one of numbers is kept, such as one with an entry for a layer."""
        if type_id in _SCALARS:
            return self.scalar(_SCALARS[type_id])
        if type_id == _STRING:
            return self.string()
        if type_id != _ARRAY:
            raise ValueError(f"{self.file} is damaged: unknown value type before byte {self.at:,}")
        if depth == MAX_NESTING:
            raise ValueError(f"{self.file} is nested deeper than the limit of {MAX_NESTING} levels")
        type_id, count = self.scalar("I"), self.count("Q", _MAX_HEADER)
        if type_id in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[type_id]}")
            data = self.take(count * dtype.itemsize)
            return np.frombuffer(data, dtype).tolist() if count <= MAX_LAYERS else None
        for _ in range(count):
            if type_id == _STRING:
                self.take(int.from_bytes(self.take(8), "little"))
            else:
                self.value(type_id, depth + 1)
        return None
