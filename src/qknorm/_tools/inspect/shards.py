"""Finding a checkpoint's files, and telling what each one is."""

import re
from pathlib import PurePath

from ..._util.texts import refuse_lfs_pointer
from .gguf_file import read_gguf
from .safetensors_file import read_safetensors
from .stores import Store, json_in
from .tensors import File, Header

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.(safetensors|gguf)")
_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_FIRST_READ = 1 << 16  # holds most safetensors headers


def shards_of(store: Store, name: str | None) -> list[File]:
    """Any one shard stands for its whole set."""
    if name is None or name == "config.json":
        name = _main_file(store)
    if store.size(name) is None:
        raise FileNotFoundError(f"{store.label(name)} does not exist")
    names = _shards_in_index(store, name) if name.lower().endswith(".json") else _shard_names(name)
    files = []
    for shard in names:
        if shard.endswith(_PICKLES) and shard != name:
            raise _pickle_error(store.label(shard))
        if (size := store.size(shard)) is None:
            raise ValueError(f"{store.label(shard)} is a missing shard, one of {len(names)}")
        files.append(File(store, shard, size))
    return files


def read_header(file: File) -> Header:
    """The format is told from the contents."""
    start = file.read(0, min(file.size, _FIRST_READ))
    refuse_lfs_pointer(file, start)
    if start.startswith(b"GGUF"):
        header = read_gguf(file, start)
    elif start[7:9] == b"\0{":
        header = read_safetensors(file, start)
    elif len(start) < 9:
        raise ValueError(f"{file} is truncated: it has {len(start)} bytes")
    elif start.startswith(b"\x80") or (start.startswith(b"PK") and b"data.pkl" in start):
        raise _pickle_error(str(file))
    else:
        page = ": it is a web page" if start.lstrip().startswith(b"<") else ""
        raise ValueError(f"{file} is neither safetensors nor GGUF{page}")
    file.check_reaches(max((tensor.end for tensor in header.tensors), default=0))
    return header


def _main_file(store: Store) -> str:
    for name in ("model.safetensors", f"model{_INDEX}"):  # in transformers' order
        if store.size(name) is not None:
            return name
    names = [name for name in store.names() if not name.startswith((".", "mmproj"))]
    for suffix in (_INDEX, ".safetensors", ".gguf"):
        sets = {_shard_names(name)[0]: name for name in names if name.lower().endswith(suffix)}
        if len(sets) > 1:
            choices = ", ".join(sets.values())
            raise ValueError(f"{store.label('')} holds several checkpoints: name one of {choices}")
        if sets:
            return sets.popitem()[1]
    for name in names:
        if name.endswith(_PICKLES):
            return name
    raise ValueError(f"{store.label('')} holds no safetensors or GGUF file")


def _shard_names(name: str) -> list[str]:
    if not (part := _SHARD_NAME.fullmatch(name)):
        return [name]
    numbers = range(1, int(part[2]) + 1)
    return [f"{part[1]}-{i:05}-of-{part[2]}.{part[3]}" for i in numbers] or [name]


def _shards_in_index(store: Store, index: str) -> list[str]:
    shards = json_in(store, index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{store.label(index)} is not a shard index: it has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
            raise ValueError(f"{store.label(index)} lists {name!r:.80}, which is not in its folder")
    return sorted(set(shards.values()))


def _pickle_error(label: str) -> ValueError:
    return ValueError(
        f"{label} is a pickle, which is never opened as it can run code: save it as safetensors"
    )
