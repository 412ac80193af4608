"""Reading and writing arrays as .npz or .safetensors files."""

import math
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from .._spec.settings import Array
from .._util.dtypes import numpy_dtype
from .._util.extras import require
from .._util.texts import refuse_lfs_pointer

SUFFIXES = (".npz", ".safetensors")
_MAX_DEFLATION = 1040  # the most that deflate can shrink anything


def check_destination(path: Path, suffixes: tuple[str, ...] = ()) -> None:
    """Fail before the work, rather than after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but must be a file")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: the folder {path.parent} does not exist")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_arrays(path: Path) -> dict[str, Array]:
    """The format is told from the contents. Arrays come back in this machine's byte order."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        try:
            return _read_npz(path)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError) as error:
            raise ValueError(f"{path} is a damaged or cut-off .npz file: {error}") from None
    if start[8:9] == b"{":
        return _read_safetensors(path)
    refuse_lfs_pointer(path, start)
    if start.startswith(b"\x93NUMPY"):
        raise ValueError(f"{path} is a .npy file: name the arrays with numpy.savez(path, q=q, k=k)")
    raise ValueError(f"{path} is {'neither .npz nor .safetensors' if start else 'empty'}")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_destination(path, SUFFIXES)
    as_npz = path.suffix.lower() == ".npz"
    if as_npz and any(x.dtype.name == "bfloat16" for x in arrays.values()):
        raise ValueError(f"{path} cannot hold bfloat16: write a .safetensors file instead")
    with replacing(path) as file:
        if as_npz:
            np.savez(file, **arrays)
        else:
            file.write(require("safetensors.numpy", "files").save(dict(arrays)))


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


def _read_safetensors(path: Path) -> dict[str, Array]:
    safetensors = require("safetensors", "files")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            for name, dtype in dtypes.items():
                if dtype == "BF16":
                    numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name
                elif dtype.startswith(("F4", "F6_", "F8_")):
                    raise ValueError(
                        f"{name!r} in {path} has dtype {dtype}, which is not supported"
                    )
            return {name: file.get_tensor(name) for name in dtypes}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is a damaged or cut-off .safetensors file: {error}") from None
