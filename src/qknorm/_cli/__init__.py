"""The `qknorm` command. A subcommand is a module with `run(args)` and any `configure(parser)`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import apply, bench, check, demo, info, inspect, monitor, plot, study
from .outputs import refuse_overwrites
from .terminal import printable

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (info, demo, apply, bench, check, inspect, monitor, plot, study)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qknorm", description="Fused QK-norm, RoPE and query scale, as Gemma 3 defines them."
    )
    parser.add_argument("--version", action="version", version=f"qknorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        if hasattr(module, "configure"):
            module.configure(command)
    args = parser.parse_args(argv)
    try:
        refuse_overwrites(args)
        return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, TypeError, ArithmeticError, ModuleNotFoundError, MemoryError) as error:
        message = str(error) or type(error).__name__
    print(f"qknorm {args.command}: error: {printable(message)}", file=sys.stderr)
    return 2
