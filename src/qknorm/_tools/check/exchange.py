"""Checking a port in another language: the probe goes out as a file, and the outputs come back."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..._spec.settings import Array, LayerConfig, Norm, Rope
from ..._util.files import check_destination, replacing
from ..._util.texts import parse_json, read_json
from ..arrays import read_arrays, read_metadata, write_arrays
from .probe import Probe, make_probe

FORMAT = {"format": "qknorm-probe", "version": 2}  # 2 adds `weights`, and the `axes` of RoPE


def write_probe(probe: Probe, path: Path) -> None:
    check_destination(path, (".json", ".safetensors"))
    about = FORMAT | {"dtype": probe.dtype, "scaled": probe.scaled, "config": asdict(probe.config)}
    about["weights"] = "q_weight" in probe.arrays
    if path.suffix.lower() == ".json":
        lists = {name: x.tolist() for name, x in probe.arrays.items()}
        with replacing(path) as file:
            file.write(json.dumps(about | lists).encode())
    else:
        write_arrays(path, probe.arrays, {"qknorm": json.dumps(about)})


def read_probe(path: Path) -> Probe:
    content = _read(path)
    if path.suffix.lower() == ".safetensors":
        content |= parse_json(read_metadata(path).get("qknorm", "{}"), str(path))
    if str(content.get("format")) != FORMAT["format"]:
        raise ValueError(f"{path} is not a probe: make one with `qknorm check --write-probe FILE`")
    if content.get("version") not in (1, 2):
        raise ValueError(
            f"{path} is a probe of version {content.get('version')!r}, but this qknorm reads "
            "versions 1 and 2"
        )
    try:
        settings = dict(content["config"])
        for name, cls in (("rope", Rope), ("norm", Norm)):
            settings[name] = None if settings[name] is None else cls(**settings[name])
        config = LayerConfig(**settings)
        if np.size(content["q"]) < config.num_heads * config.head_dim:
            raise ValueError("q is too small for the config")
        weights = content.get("weights", True)
        fresh = make_probe(config, content["dtype"], content["scaled"], weights=weights)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is a damaged probe: {cause}") from None
    # The file's own values count, since another NumPy may draw other random numbers.
    arrays = {n: _array(content, n, x, path).astype(x.dtype) for n, x in fresh.arrays.items()}
    return Probe(config, fresh.dtype, fresh.scaled, arrays)


def read_outputs(path: Path, probe: Probe) -> tuple[Array, Array]:
    content = _read(path)
    q, k = (_array(content, side, probe.arrays[side], path) for side in "qk")
    return q, k


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.suffix.lower() == ".json" else read_arrays(path)


def _array(content: dict[str, Any], name: str, like: Array, path: Path) -> Array:
    """In float64. It may be stored flat, and JSON's `null` is NaN."""
    if name not in content:
        raise ValueError(f"{path} has no array named {name}")
    try:
        x = np.asarray(content[name]).astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{name} in {path} must hold only numbers, in rows of one length"
        ) from None
    if x.shape not in (like.shape, (like.size,)):
        raise ValueError(
            f"{name} in {path} has shape {x.shape}, but must have {like.shape} or {(like.size,)}"
        )
    return x.reshape(like.shape)
