"""A file of tensors, of which only the header has been read."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from ..._spec.settings import Array
from ..._util.dtypes import numpy_dtype
from ..._util.extras import require
from .stores import Store

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
DTYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_STEPS = {"BF16": 2.0**-7, "F16": 2.0**-10, "F8_E4M3": 2.0**-3, "F8_E5M2": 2.0**-2}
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
    file: File | bytes  # the bytes themselves, of a model in memory
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    start: int
    end: int
    scale: "Tensor | None" = None  # which multiplies a quantised one

    def values(self) -> Array:
        """Flat, in float32."""
        file, count = self.file, math.prod(self.shape)
        what = self.name if isinstance(file, bytes) else f"{self.name} in {file}"
        in_blocks = re.fullmatch(r"Q\d_[01]", self.dtype) and not count % 32  # GGUF's
        if self.dtype not in DTYPES and not in_blocks:
            raise ValueError(f"{what} has dtype {self.dtype}, but must have one of {[*DTYPES]}")
        if not 0 < count <= _MAX_WEIGHT:
            raise ValueError(f"{what} has {count:,} elements, but must have 1 to {_MAX_WEIGHT:,}")
        storage = numpy_dtype(DTYPES.get(self.dtype, "uint8"))
        if not in_blocks and count * storage.itemsize != self.end - self.start:
            raise ValueError(f"{what} is damaged: its bytes do not fill the shape {self.shape}")
        data = file if isinstance(file, bytes) else file.read(self.start, self.end - self.start)
        x = np.frombuffer(data, storage)
        with np.errstate(all="ignore"):
            if in_blocks:
                gguf = require("gguf", "files")
                x = gguf.dequantize(x, gguf.GGMLQuantizationType[self.dtype])
            return x.astype(np.float32) * (self.scale.values() if self.scale else 1)

    def rounding(self, values: Array) -> Array:
        """How far each may be from what it stands for, even if 1 was added in its dtype."""
        if self.dtype in DTYPES:
            return _STEPS.get(self.dtype[:7], 2.0**-22) * (np.abs(values) + 0.5)
        return 2.0 ** (1 - int(self.dtype[1])) * np.abs(values).max()  # a block shares a scale


class Header(NamedTuple):
    tensors: list[Tensor]
    metadata: dict[str, Any] | None  # GGUF alone has it
