"""Reading and writing arrays as .npz or .safetensors files."""

import json
import math
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from .._spec.settings import Array
from .._util.dtypes import numpy_dtype
from .._util.extras import require
from .._util.files import check_destination, draft_of, replacing
from .._util.texts import LFS_POINTER, refuse_lfs_pointer

SUFFIXES = (".npz", ".safetensors")
_MAX_DEFLATION = 1040  # the most that deflate can shrink anything
_ZIP, _NPY = (b"PK\x03\x04", b"PK\x05\x06"), b"\x93NUMPY"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_DTYPES = {  # by safetensors' names
    **{f"{name[0].upper()}{n}": f"{name}{n}" for name in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}
_OTHER_TENSORS = (b"GGUF", b"\x89HDF", _NPY, LFS_POINTER, *_PICKLES)


def read_arrays(path: Path) -> dict[str, Array]:
    """The format is told from the contents. Arrays come back in this machine's byte order."""
    start = _start_of(path)
    if start.startswith(_ZIP):
        try:
            return _read_npz(path)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError) as error:
            raise ValueError(f"{path} is a damaged or cut-off .npz file: {error}") from None
    if _is_safetensors(start):
        return _read_safetensors(path)
    refuse_lfs_pointer(path, start)
    if start.startswith(_NPY):
        raise ValueError(f"{path} is a .npy file: name the arrays with numpy.savez(path, q=q, k=k)")
    raise ValueError(f"{path} is {'neither .npz nor .safetensors' if start else 'empty'}")


def holds_tensors(path: Path, besides: Collection[str] = ()) -> bool:
    """Whether it is a file of tensors, in any common format, with some not named in `besides`."""
    start = _start_of(path)
    if not start.startswith(_ZIP) and not _is_safetensors(start):
        return start.startswith(_OTHER_TENSORS)
    if not besides:
        return True
    if _is_safetensors(start):
        with _open_safetensors(path) as file:
            return not set(file.keys()) <= set(besides)
    try:
        with zipfile.ZipFile(path) as archive:
            return not set(archive.namelist()) <= {f"{name}.npy" for name in besides}
    except zipfile.BadZipFile:
        return True


def write_arrays(
    path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    """The format is told from the suffix. Only safetensors keeps `metadata`."""
    check_destination(path, SUFFIXES)
    if path.suffix.lower() != ".npz":
        return _write_safetensors(path, arrays, metadata)
    if any(x.dtype.name == "bfloat16" for x in arrays.values()):
        raise ValueError(f"{path} cannot hold bfloat16: write a .safetensors file instead")
    with replacing(path) as file:
        np.savez(file, **arrays)


def update_arrays(path: Path, held: Mapping[str, Array], new: Mapping[str, Array]) -> None:
    """Replace some of the arrays that were read from a file, and keep all else that it holds."""
    if _is_safetensors(_start_of(path)):
        return _write_safetensors(path, {**held, **new}, read_metadata(path))
    members = {f"{name}.npy": x for name, x in new.items()}
    with replacing(path) as file, zipfile.ZipFile(path) as old, zipfile.ZipFile(file, "w") as out:
        out.comment = old.comment
        for member in old.infolist():
            with old.open(member) as source, out.open(copy(member), "w", force_zip64=True) as sink:
                if member.filename in members:
                    np.lib.format.write_array(sink, members[member.filename])
                else:
                    shutil.copyfileobj(source, sink)


def read_metadata(path: Path) -> dict[str, str]:
    with _open_safetensors(path) as file:
        return file.metadata() or {}


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    return start[7:9] == b"\0{"


def _read_npz(path: Path) -> dict[str, Array]:
    arrays, most = {}, path.stat().st_size * _MAX_DEFLATION
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise ValueError(
                f"{path} is a pickle from torch.save, which is never opened: "
                "save with safetensors.torch.save_file instead"
            )
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX/"):
                continue
            with archive.open(member) as file:
                _check_npy_header(file, f"{name!r} in {path}", min(member.file_size, most))
                file.seek(0)
                x = np.lib.format.read_array(file, allow_pickle=False)
            arrays[name] = x.astype(x.dtype.newbyteorder("="), copy=False)
    return arrays


def _check_npy_header(file: IO[bytes], what: str, most_bytes: int) -> None:
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(f"{what} holds pickled objects, which are never opened")
    if dtype.kind == "V":
        raise ValueError(f"{what} holds raw bytes, as .npz stores bfloat16: use .safetensors")
    if math.prod(shape) * dtype.itemsize > most_bytes:
        raise ValueError(f"{what} claims the shape {shape}, which is more than the file holds")


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors", "files")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is a damaged or cut-off .safetensors file: {error}") from None


def _read_safetensors(path: Path) -> dict[str, Array]:
    """The package checks the header. Its own `get_tensor` panics if memory runs out."""
    with _open_safetensors(path) as file:
        names = file.keys()
    arrays = {}
    with path.open("rb") as data:
        header = json.loads(data.read(int.from_bytes(data.read(8), "little")))
        base = data.tell()
        for name in names:
            entry = header[name]
            if (code := entry["dtype"]) not in _DTYPES:
                raise ValueError(f"{name!r} in {path} has dtype {code}, which is not supported")
            data.seek(base + entry["data_offsets"][0])
            flat = np.fromfile(data, numpy_dtype(_DTYPES[code]), math.prod(entry["shape"]))
            arrays[name] = flat.reshape(entry["shape"])
    return arrays


def _write_safetensors(
    path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None
) -> None:
    dense = {name: np.require(x, requirements="C") for name, x in arrays.items()}
    with draft_of(path) as draft:
        try:
            require("safetensors.numpy", "files").save_file(dense, draft, metadata or None)
        except require("safetensors", "files").SafetensorError as error:
            raise OSError(error) from None
