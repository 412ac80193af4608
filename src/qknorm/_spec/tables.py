"""Other libraries' RoPE tables, in any framework."""

import sys
from typing import Any

from .._util.values import type_name


def check_table(name: str, table: Any) -> None:
    if not (hasattr(table, "shape") and hasattr(table, "dtype")):
        raise TypeError(f"{name} must be an array, but got {type_name(table)}")
    if table.ndim < 2 or table.shape[-1] == 0:
        raise ValueError(f"{name} has shape {tuple(table.shape)}, but must be [..., T, entries]")


def one_for_each_pair(name: str, table: Any, interleaved: bool) -> Any:
    """Of a table that holds each value twice."""
    check_table(name, table)
    if (width := table.shape[-1]) % 2:
        raise ValueError(f"{name} has {width} entries for a token, but pairs need an even number")
    if interleaved:
        first, second = table[..., ::2], table[..., 1::2]
    else:
        first, second = table[..., : width // 2], table[..., width // 2 :]
    same = first == second
    if (all_same := _all_if_known(same)) is None:
        return first * (same / same)  # NaN where they differ
    if not all_same:
        pairs = "neighbours" if interleaved else f"channels i and i + {width // 2}"
        raise ValueError(
            f"{name} must hold the same value for both channels of a pair, which with "
            f"interleaved={interleaved} are {pairs}, but some differ. If the model pairs its "
            f"channels the other way, pass interleaved={not interleaved}"
        )
    return first


def _all_if_known(flags: Any) -> bool | None:
    """None where an array's values cannot be asked for: in a trace, or in a CUDA graph."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(flags, torch.Tensor)
        and (
            torch.compiler.is_compiling()
            or (flags.is_cuda and torch.cuda.is_current_stream_capturing())
        )
    ):
        return None
    try:
        return bool(flags.all())
    except (RuntimeError, TypeError):  # PyTorch's error for a tracer, and JAX's
        return None
