"""The C++ kernel, with its instruction set chosen."""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._spec.call import Results, Settings
from .._spec.settings import Array
from . import _cpu as kernel

__all__ = ["Maker", "Recipe", "kernel"]

Maker: TypeAlias = Callable[[], Array]


class Recipe(NamedTuple):
    """How the kernel runs a valid call, and every later one like it. It must hold no array.

    Attributes:
        makers: What allocates each result or gradient, or None for one that is not wanted.
        after: Turns `(results, *operands)` into what a forward call returns.
    """

    settings: Settings
    makers: tuple[Maker | None, ...]
    after: Callable[..., Results] | None = None


if _forced := os.environ.get("QKNORM_ISA", "").strip().lower():
    if _forced not in kernel.supported_isas():
        raise ValueError(
            f"QKNORM_ISA is {_forced!r}, but this machine can run only "
            f"{', '.join(kernel.supported_isas())}"
        )
    kernel.select_isa(_forced)
