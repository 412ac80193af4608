"""Run the op on the arrays of an .npz or .safetensors file."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._op import qk_norm
from .._spec.presets import PRESET_NAMES, preset
from .._spec.settings import Array, LayerConfig, Norm, Rope
from .._tools.arrays import SUFFIXES, read_arrays, update_arrays, write_arrays
from .._util.files import check_destination
from .layers import chosen_layer
from .terminal import say

_ARRAYS = ("q", "k", "q_weight", "k_weight", "positions")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        type=Path,
        metavar="IN",
        help="holds q [..., T, H, d], and may hold k, q_weight, k_weight and positions "
        "(0, 1, 2, ... if absent)",
    )
    about = "gets the new q and k; if it is IN, its other arrays stay"
    add("-o", "--output", type=Path, required=True, metavar="OUT", help=about)
    add("--preset", metavar="NAME", help=f"take the settings from {', '.join(PRESET_NAMES)}")
    add("--layer", type=int, metavar="N", help="the preset's layer (default 0; 5 is global)")
    add = parser.add_argument_group("single settings, which override the preset").add_argument
    add("--query-scale", type=float, metavar="X", help="multiplies the queries; default 1")
    add("--eps", type=float, metavar="X", help="added to the mean square; default 1e-6")
    add("--weight-offset", type=float, metavar="X", help="added to each weight; default 1")
    add("--no-norm", action="store_true", help="apply RoPE and the scale alone")
    add("--base", type=float, metavar="X", help="RoPE's base; default 10000")
    add("--factor", type=float, metavar="X", help="divides the positions; default 1")
    add("--rotary-dim", type=int, metavar="N", help="how many channels rotate; default all")
    add("--interleaved", action="store_true", default=None, help="pair neighbouring channels")
    add("--no-rope", action="store_true", help="do not rotate")


def run(args: argparse.Namespace) -> None:
    check_destination(args.output, SUFFIXES)
    layer = _layer(args)
    rope = _override(args, "rope", layer.rope if layer else Rope())
    norm = _override(args, "norm", layer.norm if layer else Norm())
    scale = layer.query_scale if layer else 1.0
    scale = scale if args.query_scale is None else args.query_scale

    held = read_arrays(args.input)
    arrays = dict(held)
    notes = _fill_in_defaults(arrays, args.input, rotates=rope is not None)
    q, k = qk_norm(
        *map(arrays.get, _ARRAYS[:4]),
        rope=rope,
        positions=arrays.get("positions"),
        query_scale=scale,
        norm=norm,
    )
    if layer and q.shape[-1] != layer.head_dim:
        raise ValueError(f"q has head_dim {q.shape[-1]}, but {args.preset} has {layer.head_dim}")
    results = {"q": q} if k is None else {"q": q, "k": k}
    if args.output.exists() and args.output.samefile(args.input):
        update_arrays(args.output, held, results)
    else:
        write_arrays(args.output, results)
    for line in (*notes, f"Applied {norm or 'no norm'}, {rope or 'no RoPE'}, scale {scale:g}"):
        say(line)
    shapes = " and ".join(f"{name} {x.shape}" for name, x in results.items())
    say(f"Wrote {shapes} in {q.dtype} to {args.output}")


def _layer(args: argparse.Namespace) -> LayerConfig | None:
    if args.preset is None:
        if args.layer is not None:
            raise ValueError("--layer would have no effect without --preset")
        return None
    return chosen_layer(preset(args.preset), args.layer, args.preset)


def _override(args: argparse.Namespace, part: str, settings: Any) -> Any:
    given = {name: v for name in vars(settings) if (v := getattr(args, name, None)) is not None}
    if not getattr(args, f"no_{part}"):
        return replace(settings, **given)
    for name in given:
        raise ValueError(f"--{name.replace('_', '-')} would have no effect with --no-{part}")
    return None


def _fill_in_defaults(arrays: dict[str, Array], path: Path, rotates: bool) -> list[str]:
    """Make the file's arrays the op's arguments, and say what was assumed."""
    if "q" not in arrays:
        raise ValueError(f"{path} has no array named q, only {sorted(arrays)}")
    q, notes = arrays["q"], []
    if unused := sorted(arrays.keys() - set(_ARRAYS)):
        notes.append(f"Ignored {unused}: the arrays that are read are {', '.join(_ARRAYS)}")
    if rotates and "positions" not in arrays and q.ndim >= 3:
        arrays["positions"] = np.arange(q.shape[-3])
        notes.append(f"The file has no positions, so they run from 0 to {q.shape[-3] - 1}")
    for name in arrays.keys() & {"q_weight", "k_weight"}:  # numpy.zeros(d) is float64
        if arrays[name].dtype != q.dtype and "float" in arrays[name].dtype.name:
            arrays[name] = arrays[name].astype(np.float32)
    return notes
