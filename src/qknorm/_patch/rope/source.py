"""From a function to its syntax tree, and from a changed tree back to a function."""

import __future__

import ast
import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import update_wrapper
from tokenize import TokenError
from types import CellType, CodeType, FunctionType
from typing import Any

UNREADABLE = (
    "its source code cannot be read, or has changed since it was imported: "
    "import it afresh from a file"
)
# Whether a call is compiled as a method's depends on the imports of its file.
_OF_CALLS = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_LOADS = ("LOAD_METHOD", "LOAD_ATTR")


def tree_of(code: CodeType) -> ast.FunctionDef | None:
    """None if there is no source, or if the file no longer holds what is running."""
    try:
        lines, first_line = inspect.getsourcelines(code)
        block: Any = ast.parse("if 1:\n" * (indented := lines[0][0].isspace()) + "".join(lines))
    except (OSError, SyntaxError, TokenError, IndexError):
        return None
    tree = (block.body[0] if indented else block).body[0]
    if not isinstance(tree, ast.FunctionDef):
        return None
    ast.increment_lineno(tree, first_line - 1 - indented)
    owner = ["", *code.co_qualname.split(".")][-2].lstrip("_")
    for node in ast.walk(tree):  # as the class's body would
        if isinstance(node, ast.Attribute) and re.fullmatch("__.*(?<!__)", node.attr):
            node.attr = f"_{owner}{node.attr}"
    try:
        is_current = list(_instructions(compiled(tree, code))) == list(_instructions(code))
    except SyntaxError:
        return None
    return tree if is_current else None


def compiled(tree: ast.FunctionDef, like: CodeType, *more_free_names: str) -> CodeType:
    """Nothing is run, so decorators, defaults and annotations need not be in scope."""
    module: Any = ast.parse(f"def _({', '.join(like.co_freevars + more_free_names)}): pass")
    module.body[0].body = [tree]
    code = compile(
        ast.fix_missing_locations(module),
        like.co_filename,
        "exec",
        like.co_flags & __future__.annotations.compiler_flag,
        dont_inherit=True,
    )
    for name in ("_", tree.name):
        code = next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return code.replace(co_qualname=like.co_qualname)


def with_code(function: Any, code: CodeType, free: Mapping[str, object]) -> Any:
    """A copy of `function` that runs `code`. Decorators are copied too, each around the next.

    None if one of them keeps the function out of reach.
    """
    if not isinstance(function, FunctionType):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if (inner := getattr(function, "__wrapped__", None)) is None:
        cells |= {name: CellType(value) for name, value in free.items()}
    else:
        names = [name for name, cell in cells.items() if _holds(cell, inner)]
        if not names or (replacement := with_code(inner, code, free)) is None:
            return None
        cells, code = cells | dict.fromkeys(names, CellType(replacement)), function.__code__
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _instructions(code: CodeType) -> Iterator[object]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname not in _OF_CALLS:
            name = _LOADS[0] if step.opname in _LOADS else step.opname
            yield name, None if step.opcode in dis.hasjrel else step.argval
