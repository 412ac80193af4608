"""A model's own attention code, with its norms and its RoPE calls handed to `Steps`.

    q = self.q_norm(x).transpose(1, 2)    q = _qknorm.norm(self.q_norm, x).transpose(1, 2)
    log(q)                                log(_qknorm.real(q))
    q = apply_rope(q, cos, sin)           q = _qknorm.rope(None, apply_rope, q, cos, sin)

An expression that may give a `Deferred` is called lazy. It may be put into a local variable, into
another lazy expression, or into a RoPE call. Anywhere else it is wrapped in `real`. So on no path
through the function does other code get to see a `Deferred`.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import source
from .deferred import FACTS, METHODS
from .names import ROPE, is_norm_name

STEPS = "_qknorm"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


class Rewritten(NamedTuple):
    function: Any  # the original, with its decorators
    code: CodeType
    rope_calls: int

    def using(self, steps: object) -> Any:
        return source.with_code(self.function, self.code, {STEPS: steps})


@cache
def rewritten(function: Any) -> Rewritten | None:
    """None if its source cannot be read."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType) or (tree := source.tree_of(inner)) is None:
        return None
    rewriter = _Rewriter(tree, inner.__code__)
    body = [new for statement in tree.body for new in _as_list(rewriter.visit(statement))]
    unbound = [name for name in rewriter.lazy_names if name not in rewriter.parameters]
    tree.body = [_statement(f"{name} = None", tree) for name in unbound] + body
    return Rewritten(function, source.compiled(tree, inner.__code__, STEPS), rewriter.rope_calls)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.FunctionDef, code: CodeType) -> None:
        nodes = list(_own_nodes(tree))
        self.parameters = {x.arg for x in ast.walk(tree.args) if isinstance(x, ast.arg)}
        self.rope_calls = 0
        self.qualified_name = f"{code.co_filename}:{code.co_qualname}"
        self.nested = {x.name: x for x in nodes if isinstance(x, ast.FunctionDef)}
        self.closures = {
            x.co_name for x in code.co_consts if isinstance(x, CodeType) and x.co_freevars
        }
        # What an inner function can see, or what is deleted, holds real tensors alone.
        deleted = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del)}
        self.variables = set(code.co_varnames) - set(code.co_cellvars) - deleted
        assignments = [x for x in nodes if isinstance(x, ast.Assign) and len(x.targets) == 1]
        self.before_norm = {
            value: names
            for x in assignments
            for target, value in _targets_and_values(x)
            if (names := self._rotated_for_norm(target, value, nodes, x.end_lineno or 0))
        }
        self.lazy_names = [name for names in self.before_norm.values() for name in names]
        pairs = [pair for x in assignments for pair in self._pairs(x)]
        while found := {n for n, x in pairs if n not in self.lazy_names and self._is_lazy(x)}:
            self.lazy_names += sorted(found)
        self.lazy_names = list(dict.fromkeys(self.lazy_names))
        self.kept = {x for _, x in pairs}

    def _pairs(self, node: ast.Assign) -> list[tuple[str, ast.expr]]:
        """The variables that an assignment sets, each with its value."""
        pairs = _targets_and_values(node)
        return [(x.id, y) for x, y in pairs if isinstance(x, ast.Name) and x.id in self.variables]

    def _rotated_for_norm(
        self, target: ast.expr, value: ast.expr, nodes: list[ast.AST], line: int
    ) -> list[str]:
        """The variables that get a RoPE call's results, if the next to read each is a norm."""
        if not self._is_rope(value):
            return []
        targets = getattr(target, "elts", [target])
        names = [x.id for x in targets if isinstance(x, ast.Name) and x.id in self.variables]
        normed = {x.args[0] for x in nodes if isinstance(x, ast.Call) and _is_norm(x)}
        later = [x for x in nodes if isinstance(x, ast.Name) and x.lineno > line]
        for name in names:
            reads = (x for x in later if x.id == name and isinstance(x.ctx, ast.Load))
            if next(reads, None) not in normed:
                return []
        return names if len(names) == len(targets) <= 2 else []

    def _is_rope(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        return bool(ROPE.search(name)) and name not in self.closures

    def _operands(self, node: Any) -> list[ast.expr]:
        """The parts of an expression through which a `Deferred` can pass."""
        match node:
            case ast.Call(func=ast.Attribute(value=x, attr=name)) if name in METHODS:
                return [x]
            case ast.Call(
                func=ast.Attribute(attr="cat"), args=[ast.List(elts=xs) | ast.Tuple(elts=xs), *_]
            ):
                return xs
            case ast.Subscript(value=x, ctx=ast.Load()) | ast.BinOp(left=x, op=ast.Mult()):
                return [x]
            case ast.IfExp():
                return [node.body, node.orelse]
        return []

    def _is_lazy(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return isinstance(node.ctx, ast.Load) and node.id in self.lazy_names
        return _is_norm(node) or any(map(self._is_lazy, self._operands(node)))

    def _is_fusable_rope(self, node: Any) -> bool:
        return self._is_rope(node) and any(map(self._is_lazy, node.args))

    def visit(self, node: Any) -> Any:
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.stmt):
            return self._visit_statement(node)
        if node in self.before_norm:
            count = ast.Constant(len(self.before_norm[node]))
            return self._visit_rope(node, "rope_before_norm", count)
        if self._is_fusable_rope(node):
            self.kept.update(node.args)
            return self._visit_rope(node, "rope")
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "processor":
            self.generic_visit(node)
            node.func = _step("processor", node, node.func)
            return node
        if isinstance(node, ast.Attribute) and node.attr in FACTS:
            self.kept.add(node.value)
        if not self._is_lazy(node):
            return self.generic_visit(node)
        is_kept, is_norm = node in self.kept, _is_norm(node)
        self.kept.update(node.args if is_norm else self._operands(node))
        self.generic_visit(node)
        if is_norm:
            node = _step("norm", node, node.func, *node.args)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "cat":
            node = _step("cat", node, node.func, *node.args, keywords=node.keywords)
        return node if is_kept else _step("real", node, node)

    def _visit_rope(self, node: ast.Call, step: str, *leading: ast.expr) -> ast.Call:
        # A nested function is a new object on each call, so it goes by where it is defined.
        name = getattr(node.func, "id", None)
        label = ast.Constant(f"{self.qualified_name}.{name}" if name in self.nested else None)
        self.rope_calls += 1
        self.generic_visit(node)
        return _step(step, node, *leading, label, node.func, *node.args, keywords=node.keywords)

    def _visit_statement(self, node: ast.stmt) -> Any:
        """What is deferred must be computed before its input, or the mode of autograd, changes."""
        is_with = isinstance(node, ast.With)
        must_settle = is_with or (not hasattr(node, "body") and self._writes_in_place(node))
        self.generic_visit(node)
        if not must_settle:
            return node
        settle = [_statement(f"{name} = {STEPS}.real({name})", node) for name in self.lazy_names]
        if isinstance(node, ast.With):
            node.body += settle
        return [*settle, node]

    def _writes_in_place(self, statement: ast.stmt) -> bool:
        nodes = list(ast.walk(statement))
        if isinstance(statement, ast.AugAssign):
            return True
        if any(map(self._is_fusable_rope, nodes)):  # q[:, n:] = rope(q[:, n:])
            return False
        return any(
            (isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
            or (isinstance(x, ast.Attribute) and x.attr.endswith("_") and x.attr[-2:] != "__")
            or (isinstance(x, ast.keyword) and x.arg in ("out", "inplace"))
            for x in nodes
        )


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, without looking into inner functions."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)


def _targets_and_values(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = node.targets[0], node.value
    if not (isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)):
        return [(target, value)]
    if any(isinstance(x, ast.Starred) for x in target.elts + value.elts):
        return []
    return list(zip(target.elts, value.elts, strict=False))


def _is_norm(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr=name), args=[x], keywords=[]):
            return is_norm_name(name) and not isinstance(x, ast.Starred)
    return False


def _step(name: str, at: ast.AST, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    method = ast.Attribute(ast.Name(STEPS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(method, list(args), list(keywords)), at)


def _statement(text: str, at: ast.AST) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


def _as_list(visited: Any) -> list[ast.stmt]:
    return visited if isinstance(visited, list) else [visited]
