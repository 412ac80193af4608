"""Test a port of QK-norm, RoPE and the query scale, and name what it gets wrong."""

import argparse
import importlib
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from functools import reduce
from pathlib import Path
from typing import Any

from .._spec.presets import PRESET_NAMES, preset
from .._spec.settings import Rope
from .._spec.validate import FLOATS
from .._tools.check import check_on
from .._tools.check.config import probe_for
from .._tools.check.exchange import read_outputs, read_probe, write_probe
from .._tools.check.frameworks import FRAMEWORKS, Port
from .._tools.check.probe import Probe, make_probe
from .._tools.check.search import diagnose
from . import reports
from .layers import chosen_layer
from .terminal import say

_DEFAULT_PRESET = "gemma3-4b"


class _PortError(ValueError):
    """A failure in the user's code is shown with its traceback, and is an error, not a fault."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 for a right port, 1 for a fault and 2 for an error."
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "port",
        nargs="?",
        metavar="MODULE:FUNCTION",
        help="or FILE.py:FUNCTION; takes (q, k, q_weight, k_weight, positions) and returns (q, k)",
    )
    add(
        "--write-probe",
        type=Path,
        metavar="PROBE",
        help="write the inputs as .json or .safetensors, for a port in another language",
    )
    add(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("PROBE", "OUTPUTS"),
        help="check that port's q and k, saved as .json, .safetensors or .npz",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    names = ", ".join(PRESET_NAMES)
    add("--preset", metavar="NAME", help=f"the model: {names}; default {_DEFAULT_PRESET}")
    add("--config", type=Path, metavar="PATH", help="a model's config.json, or its folder")
    add = parser.add_argument
    add("--layer", type=int, metavar="N", help="which; default the first; Gemma 3's 5 is global")
    add("--framework", choices=FRAMEWORKS, help="the arrays that the port takes; default numpy")
    add("--dtype", choices=FLOATS, help="of the port's q, k and weights; default float32")
    add("--unscaled", action="store_true", default=None, help="the port leaves out the query scale")
    reports.add_options(parser, plot=False)


def run(args: argparse.Namespace) -> int:
    reports.check_options(args)
    if args.write_probe:
        reports.refuse(args, "--write-probe", "framework", "json")
        probe, model = _probe(args)
        write_probe(probe, args.write_probe)
        say(_describe(probe, model))
        say(f"Wrote {', '.join(probe.arrays)} to {args.write_probe}")
        say("Save the port's q and k, then run: qknorm check --compare PROBE OUTPUTS")
        return 0
    if args.compare:
        reports.refuse(
            args, "--compare", "preset", "config", "layer", "framework", "dtype", "unscaled"
        )
        probe, model = read_probe(args.compare[0]), "the probe"
        result = diagnose(probe, *read_outputs(args.compare[1], probe))
    else:
        probe, model = _probe(args)
        try:
            with redirect_stdout(sys.stderr):  # what the port prints is no part of the report
                result = check_on(probe, _load(args.port), args.framework or "numpy")
        except _PortError as error:
            traceback.print_exception(error.__cause__)
            raise
    lines = _describe(probe, model), *str(result).splitlines()
    reports.deliver(args, result.to_dict(), lambda: say(*lines))
    return 0 if result.ok else 1


def _probe(args: argparse.Namespace) -> tuple[Probe, str]:
    """And whose layer it is."""
    options = args.dtype or "float32", not args.unscaled
    if args.config:
        return probe_for(args.config, args.layer, *options)
    name = args.preset or _DEFAULT_PRESET
    return make_probe(chosen_layer(preset(name), args.layer, name), *options), name


def _describe(probe: Probe, model: str) -> str:
    config, furthest = probe.config, probe.arrays["positions"].max()
    scale = f"query scale {config.query_scale:.4g}" if probe.scaled else "unscaled"
    heads = f"{config.num_heads} + {config.num_kv_heads} heads of {config.head_dim}"
    rotation = _describe_rope(config.rope) if config.rope else "no RoPE"
    reach = f"in {probe.dtype}, to position {furthest:,}"
    return f"Layer of {model}: {heads}, {rotation}, {scale}, {reach}"


def _describe_rope(rope: Rope) -> str:
    own = rope.frequencies and f"{len(rope.frequencies)} frequencies of its own"
    magnitude = f", magnitude {rope.magnitude:.4g}" if rope.magnitude != 1 else ""
    axes = f", {max(rope.axes) + 1} axes" if rope.axes else ""
    return f"{own or f'base {rope.base:,.10g}'}, factor {rope.factor:g}{magnitude}{axes}"


def _load(target: str) -> Port:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError(f"the port must be MODULE:FUNCTION or FILE.py:FUNCTION, but is {target!r}")

    def call_user_code(fn: Any, *arguments: Any) -> Any:
        try:
            return fn(*arguments)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
                raise
            raise _PortError(f"{target} raised {error!r}") from error

    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).resolve(strict=True).parent))
        module: Any = argparse.Namespace(**call_user_code(runpy.run_path, source))
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = call_user_code(importlib.import_module, source)
    fn = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if not callable(fn):
        raise ValueError(f"{source} has no function named {name}")
    return lambda *arrays: call_user_code(fn, *arrays)
