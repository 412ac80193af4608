"""A file of tensors, of which only the header has been read."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._spec.settings import Array
from ..._util.dtypes import numpy_dtype
from .stores import Store

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
_MAX_WEIGHT = 1 << 18  # elements


class File(NamedTuple):
    store: Store
    name: str
    size: int

    def __str__(self) -> str:
        return self.store.label(self.name)

    def check_reaches(self, end: int) -> None:
        if end > self.size:
            raise ValueError(
                f"{self} is truncated: it has {self.size:,} bytes, and needs at least {end:,}"
            )

    def read(self, start: int, length: int) -> bytes:
        self.check_reaches(start + length)
        data = self.store.read(self.name, start, length)
        if len(data) != length:
            raise ValueError(f"{self} is truncated: it ended while it was being read")
        return data


class Tensor(NamedTuple):
    file: File
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    start: int
    end: int

    def values(self) -> Array:
        """Flat, in float32."""
        what, count = f"{self.name} in {self.file}", math.prod(self.shape)
        if self.dtype not in _DTYPES:
            raise ValueError(f"{what} has dtype {self.dtype}, but must have one of {[*_DTYPES]}")
        storage = numpy_dtype(_DTYPES[self.dtype])
        if not 0 < count <= _MAX_WEIGHT:
            raise ValueError(f"{what} has {count:,} elements, but must have 1 to {_MAX_WEIGHT:,}")
        if count * storage.itemsize != self.end - self.start:
            raise ValueError(f"{what} is damaged: its bytes do not fill the shape {self.shape}")
        x = np.frombuffer(self.file.read(self.start, self.end - self.start), storage)
        with np.errstate(all="ignore"):
            return x.astype(np.float32)


class Header(NamedTuple):
    tensors: list[Tensor]
    metadata: dict[str, Any] | None  # GGUF alone has it
