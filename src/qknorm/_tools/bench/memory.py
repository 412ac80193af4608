"""The allocator's state, and the memory that a call needs beyond its inputs and outputs."""

import ctypes
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from . import ours
from .case import Contender, Unavailable
from .inputs import Inputs

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def pin_thresholds() -> bool:
    """Left to move, glibc's would make a contender's page faults depend on who ran before it."""
    settings = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 2**31 - 1}
    return _libc is not None and all(_libc.mallopt(*setting) for setting in settings.items())


def with_peaks(inputs: Inputs) -> Iterator[Contender]:
    """`extra_bytes` is the peak of resident memory, less what was there and what is returned."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    for contender in (c for c in ours.qknorm(inputs) if c.mode in inputs.case.modes):
        contender.run()
        if _libc:
            _libc.malloc_trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            raise Unavailable("only Linux can reset a process's peak") from None
        before = resident("VmRSS")
        returned = sum(y.nbytes for y in contender.run())
        extra = max(0, resident("VmHWM") - before - returned)
        yield contender._replace(figures={"extra_bytes": extra})
