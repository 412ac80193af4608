"""Where in a function's source a `Deferred` may be.

An expression that may give one is called lazy. It may be put into a local variable, into another
lazy expression, or into a norm or a RoPE call.
"""

import ast
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..names import ROPE, is_norm_name
from .deferred import METHODS

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, *COMPREHENSIONS)


class Flow:
    """Of the statements up to the last that could fuse anything. The others never see one.

    Attributes:
        before_norm: The RoPE calls whose results go to norms, each with how many it has.
        hidden: The variables that must hold real tensors, since they are used out of sight.
        lazy: The others that may hold a `Deferred`, each with the place where it first may.
        assigned: The expressions that go straight into such a variable.
    """

    def __init__(self, tree: ast.FunctionDef, code: CodeType, rope_names: frozenset[str]) -> None:
        self.rope_names = rope_names
        nodes = [x for statement in tree.body for x in _own_nodes(statement)]
        norms = [x for x in nodes if is_norm(x)]
        self.before_norm = {x.args[0]: 1 for x in norms if self.is_rope(x.args[0])}
        for node in nodes:
            later = {getattr(x.args[0], "id", "") for x in norms if start(x) > end(node)}
            if (pairs := _assignments(node)) and {name for name, _ in pairs} <= later:
                values = [x for _, x in pairs]
                self.before_norm |= {x: values.count(x) for x in values if self.is_rope(x)}
        last = max(
            map(end, [*filter(self.is_rope, nodes), *norms * bool(self.before_norm)]),
            default=(0, 0),
        )
        self.statements = [x for x in tree.body if start(x) < last]
        nodes = [x for statement in self.statements for x in _own_nodes(statement)]
        unseen: list[ast.AST] = [x for x in nodes if isinstance(x, (*SCOPES, ast.Delete))]
        unseen += [x.target for x in nodes if isinstance(x, ast.NamedExpr)]
        self.hidden = {x.id for y in unseen for x in ast.walk(y) if isinstance(x, ast.Name)}
        variables = {*code.co_varnames, *code.co_cellvars} - self.hidden
        pairs = []
        for each in map(_assignments, nodes):
            if len({x for _, x in each}) == len(each):
                pairs += [(name, x) for name, x in each if name in variables]
            elif each[0][1] in self.before_norm and {name for name, _ in each} <= variables:
                pairs += each
        self.assigned = {x for _, x in pairs}
        self.before_norm = {
            x: n for x, n in self.before_norm.items() if n == 1 or x in self.assigned
        }
        self.lazy: dict[str, tuple[int, int]] = {}
        while found := [name for name, x in pairs if name not in self.lazy and self.is_lazy(x)]:
            self.lazy |= {name: min(end(x) for n, x in pairs if n == name) for name in found}
        updated = {x.target for x in ast.walk(tree) if isinstance(x, ast.AugAssign)}
        names = [x for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id in self.lazy]
        self.reads = [x for x in names if x in updated or not isinstance(x.ctx, ast.Store)]

    def is_rope(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                return bool(ROPE.search(name)) or name in self.rope_names
        return False

    def is_lazy(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return isinstance(node.ctx, ast.Load) and node.id in self.lazy
        return (
            is_norm(node) or node in self.before_norm or any(map(self.is_lazy, self.operands(node)))
        )

    def operands(self, node: ast.AST) -> list[ast.expr]:
        """The parts of an expression through which a `Deferred` can pass."""
        match node:
            case ast.Call(
                func=ast.Attribute(attr="cat"), args=[ast.List() | ast.Tuple() as xs, *_]
            ):
                return xs.elts
            case ast.Call(func=ast.Attribute(value=x, attr=name), args=args) if name in METHODS:
                return args[:1] if getattr(x, "id", None) == "torch" else [x]
            case ast.Subscript(value=x, ctx=ast.Load()) | ast.BinOp(left=x, op=ast.Div()):
                return [x]
            case ast.BinOp(op=ast.Mult()):
                return [node.left if self.is_lazy(node.left) else node.right]
            case ast.IfExp():
                return [node.body, node.orelse]
        return []

    def live(self, node: ast.AST, statement: ast.AST, loop: ast.AST | None) -> list[str]:
        """The variables that may be deferred when the node runs, and are needed afterwards."""
        reads = [x for x in self.reads if start(x) >= start(loop or statement)]
        if loop is None and isinstance(node, ast.Call):  # which has dealt with its own arguments
            reads = [x for x in reads if not start(node) <= start(x) < end(node)]
        names = {x.id for x in reads}
        return [
            n for n, first in self.lazy.items() if n in names and first <= end(loop or statement)
        ]


def is_norm(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr=name), args=[x], keywords=[]):
            return is_norm_name(name) and not isinstance(x, ast.Starred)
    return False


def start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _own_nodes(node: ast.AST) -> Iterator[Any]:
    """Its statements and expressions, without looking into inner scopes."""
    if isinstance(node, ast.stmt | ast.expr):
        yield node
    for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
        yield from _own_nodes(child)


def _assignments(node: Any) -> list[tuple[str, ast.expr]]:
    """Of a statement that only sets variables. Those that unpack one value all have that."""
    match node:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target, value=ast.expr()):
            targets = getattr(target, "elts", [target])
            values: list[Any] = [node.value] * len(targets)
            if isinstance(target, ast.Tuple | ast.List):
                values = getattr(node.value, "elts", values if len(targets) > 1 else [])
            is_plain = all(isinstance(x, ast.Name) for x in targets) and len(values) == len(targets)
            if is_plain and not any(isinstance(x, ast.Starred) for x in values):
                return [(x.id, value) for x, value in zip(targets, values, strict=True)]
    return []
