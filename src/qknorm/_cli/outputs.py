"""No command writes over a file that it reads, or over a part of a checkpoint."""

import argparse
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from .._tools.arrays import holds_tensors
from .reports import STDOUT

_OUTPUTS = ("json", "plot", "write_probe", "output")  # of every command, as argparse names them
# A file with only these arrays is what an earlier run left, and may go.
_OWN_ARRAYS = {
    ("apply", "output"): ("q", "k"),
    ("check", "write_probe"): ("q", "k", "q_weight", "k_weight", "positions"),
}
# Files that are read without being named: what goes with a model's weights, modules that a port
# imports, and a study's finished runs.
_UNNAMED_INPUTS = (
    *("config.json", "generation_config.json", "adapter_config.json", "*.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "vocab.json", "vocab.txt", "merges.txt", "chat_template.*"),
    *("*.bin", "*.ckpt", "*.msgpack", "*.onnx", "*.pb", "*.tflite"),  # weights with no signature
    "*.py",
    "[0-9a-f]" * 12 + "-*-*-*.json",
)


def refuse_overwrites(args: argparse.Namespace) -> None:
    """Any argument that is no output, and names something on disk, counts as an input."""
    given = {name: getattr(args, name, None) for name in _OUTPUTS}
    outputs = {name: Path(path) for name, path in given.items() if path not in (None, STDOUT)}
    if len(set(map(os.path.realpath, outputs.values()))) < len(outputs):
        raise ValueError(f"--{' and --'.join(outputs)} name the same file, but must name two")
    for name, path in outputs.items():
        if path.is_file() and (loss := _loss(name, path, args)):
            raise ValueError(
                f"--{name.replace('_', '-')} would replace {path}, {loss}: name another file"
            )


def _loss(option: str, path: Path, args: argparse.Namespace) -> str | None:
    """What `path` is, if it must be kept."""
    if args.command == "apply" and args.input.exists() and path.samefile(args.input):
        return None  # it is updated, and keeps all else that is in it
    if any(map(path.samefile, _inputs(args))):
        return "which this command reads"
    if _is_unnamed_input(path) or _is_unnamed_input(path.resolve()):
        return "which belongs to a model, a program or a study"
    if holds_tensors(path, besides=_OWN_ARRAYS.get((args.command, option), ())):
        return "which holds a checkpoint or other arrays"
    return None


def _inputs(args: argparse.Namespace) -> Iterator[Path]:
    for name, value in vars(args).items():
        for item in value if isinstance(value, list) else [value]:
            if name not in (*_OUTPUTS, "command") and isinstance(item, (str, Path)):
                yield from _files_read_for(Path(os.path.expanduser(item)))


def _files_read_for(path: Path) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
    if os.path.exists(path):
        folder = path if path.is_dir() else path.parent
        yield from filter(Path.is_file, filter(_is_unnamed_input, folder.glob("*")))


def _is_unnamed_input(path: Path) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in _UNNAMED_INPUTS)
