"""How time and memory grow with the input."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..timing import interleaved
from . import allocator, ours
from .grid import Case
from .inputs import Inputs

_TOKENS = 8_192  # 50 MB in and as much out, which is past any cache that two cores get


def measure(rounds: int) -> dict[str, float]:
    small, large = (
        Inputs(Case("qk_norm", "gemma3-4b", 1, n, "bfloat16")) for n in (_TOKENS, 10 * _TOKENS)
    )
    times = interleaved(
        {x: ours.call(x, x.xs + x.weights, tuple(x.outs)) for x in (small, large)}, rounds
    )
    found = {"ten_times_the_tokens": times[large] / times[small]}
    leaves = [x.detach().requires_grad_() for x in large.xs + large.weights]
    steps = [
        ours.call(large, large.xs + large.weights),
        large.training(ours.call(large, leaves), leaves),
    ]
    try:
        found["extra_megabytes"] = max(map(_extra_megabytes, steps))
    except OSError:  # only Linux can reset a process's peak
        return found
    return found


def _extra_megabytes(step: Callable[[], Any]) -> float:
    """The peak of resident memory during `step`, less what was there before and what it returns."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    step()
    allocator.release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    results = step()
    return max(0, resident("VmHWM") - before - sum(y.nbytes for y in results)) / 1e6
