"""The C++ kernel, with its instruction set chosen."""

import os

from . import _cpu as kernel

__all__ = ["kernel"]

if _forced := os.environ.get("QKNORM_ISA", "").strip().lower():
    if _forced not in kernel.supported_isas():
        raise ValueError(
            f"QKNORM_ISA is {_forced!r}, but this machine can run only "
            f"{', '.join(kernel.supported_isas())}"
        )
    kernel.select_isa(_forced)
