"""Most tables hold each angle twice, and the op reads one copy. Is the other the same?"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._frontends.torch.private import assert_on_device, is_intercepted, version_of

_UNLIKE = (
    "qknorm: the RoPE tables differ between the two channels of a pair, which a patched layer "
    "cannot handle while it is compiled or traced: call qknorm.unpatch(model) first"
)

# By a table's id. Layers share their tables, so a pass looks at each once.
_checked: dict[int, tuple[object, weakref.ref[Tensor]]] = {}


def holds_pairs(tables: Sequence[Tensor], columns: str) -> bool:
    """Where values cannot be read, as in a compiled graph, the device asserts it instead."""
    first, per_table = tables[0], 2 // len(tables)
    if is_intercepted() or first.is_meta or (first.is_cuda and _is_capturing()):
        for table in tables:
            assert_on_device(_alike(*_copies(table, columns, per_table)), _UNLIKE)
        return True
    for table in tables:
        state, known = (columns, per_table, version_of(table)), _checked.get(id(table))
        if known is None or known[0] != state:
            a, b = _copies(table, columns, per_table)
            if not (torch.equal(a, b) or _alike(a, b)):
                return False
            _remember(table, state)
    return True


def _remember(table: Tensor, state: object) -> None:
    key, forget = id(table), _checked.pop
    _checked[key] = state, weakref.ref(table, lambda _: forget(key, None))


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _copies(table: Tensor, columns: str, per_table: int) -> tuple[Tensor, ...]:
    if columns == "halves":
        return table.unflatten(-1, (per_table, 2, -1)).unbind(-2)
    return table.unflatten(-1, (-1, 2)).unbind(-1)


def _alike(a: Tensor, b: Tensor) -> Tensor:
    """Compiled code may take one cosine with vector instructions, and its twin without."""
    return ((a - b).abs() <= torch.finfo(a.dtype).eps).all()
