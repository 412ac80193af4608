"""The header of a safetensors file. The format's own reader needs the whole file on disk."""

from ..._util.texts import MAX_JSON_BYTES, parse_json
from .tensors import File, Header, Tensor


def read_safetensors(file: File, start: bytes) -> Header:
    """`start` is the file's first bytes."""
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        raise ValueError(
            f"{file} is damaged or too large: its header claims {length:,} bytes, and the limit "
            f"is {MAX_JSON_BYTES >> 20} MiB"
        )
    data = start[8 : 8 + length] if 8 + length <= len(start) else file.read(8, length)
    entries = parse_json(data, f"the header of {file}")
    entries.pop("__metadata__", None)
    tensors = []
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(a), int(b)]} if (
                0 <= a <= b and all(isinstance(n, int) and n >= 0 for n in shape)
            ):
                base = 8 + length
                tensors.append(Tensor(file, name, dtype, tuple(shape), base + a, base + b))
            case _:
                raise ValueError(f"{file} is damaged: its header misdescribes {name[:80]!r}")
    return Header(tensors, None)
