"""A copy of a function that looks some things up under other names."""

import dis
import sys
from collections.abc import Mapping
from functools import update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any


def renamed(function: Any, names: Mapping[str, str], late_names: Mapping[str, str]) -> Any:
    """If `late_names` are read on both sides of the last renamed global, they hold after it.

    Decorators are copied too, each around the copy within.
    """
    if not isinstance(function, FunctionType):
        return function
    code, closure = function.__code__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        code = _renamed_code(code, names, late_names)
    elif closure:
        replacement = CellType(renamed(inner, names, late_names))
        closure = tuple(replacement if _holds(cell, inner) else cell for cell in closure)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _renamed_code(code: CodeType, names: Mapping[str, str], late: Mapping[str, str]) -> CodeType:
    table, program = [names.get(name, name) for name in code.co_names], bytearray(code.co_code)
    steps = list(dis.get_instructions(code))
    uses = [s.offset for s in steps if s.opname == "LOAD_GLOBAL" and s.argval in names]
    reads = [s for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD") and s.argval in late]
    for step in reads:
        if uses and reads[0].offset < uses[-1] < step.offset:
            # The argument is the name's index in the table, which Python 3.12 puts above a flag.
            per_name = 2 if sys.version_info >= (3, 12) else 1
            program[step.offset + 1] += per_name * (len(table) - code.co_names.index(step.argval))
            table.append(late[step.argval])
    return code.replace(co_names=tuple(table), co_code=bytes(program))


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value
