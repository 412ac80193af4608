"""The C++ kernel, with its instruction set chosen."""

import os
import sys
from pathlib import Path

from . import _cpu as kernel

__all__ = ["kernel"]


def _force(isa: str) -> None:
    if isa in kernel.supported_isas():
        kernel.select_isa(isa)
        return
    supported = ", ".join(kernel.supported_isas())
    message = f"QKNORM_ISA is {isa!r}, but this machine can run only {supported}"
    # `qknorm` and `python -m qknorm` import the package before they can catch anything.
    program = sys.orig_argv[-len(sys.argv) :]
    if program and Path(program[0]).stem == "qknorm":
        print(f"qknorm: error: {message}", file=sys.stderr)
        sys.exit(2)
    raise ValueError(message)


if _forced := os.environ.get("QKNORM_ISA", "").strip().lower():
    _force(_forced)
