"""A model's own attention code, with its norms and its RoPE calls handed to `Steps`.

    q = self.q_norm(x).transpose(1, 2)    q = steps.norm(..., self.q_norm, x).transpose(1, 2)
    v = self.v_proj(x)                    v = steps.callee(..., (q,), self.v_proj)(x)
    log(q)                                steps.callee(..., (q,), log)(steps.real(..., q))
    q = apply_rope(q, cos, sin)           q = steps.rope(..., apply_rope, q, cos, sin)

Wherever `flow.py` does not allow a `Deferred`, it is made real, so no other code gets to see one.
And while one may be waiting, all that could run other code goes through `Steps` first.
"""

import ast
from functools import cache
from types import CodeType
from typing import Any

from torch import Tensor

from ..tracing.proxy import Unfusable
from . import source
from .deferred import FACTS
from .flow import COMPREHENSIONS, SCOPES, Flow, end, is_norm, start

PLAN, _STEPS, _OWNER = "_qknorm", "_qknorm_steps", "_qknorm_owner"
_SEE_THE_FRAME = ("locals", "vars", "eval", "exec", "currentframe", "_getframe")
_ANY_VALUE = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.IfExp, ast.NamedExpr)
_LONGEST_QUOTE = 60


@cache
def rewritten(
    function: object, code: CodeType, rope_names: frozenset[str]
) -> tuple[CodeType, bool]:
    """With whether it has a RoPE call. Code of two files may be equal, so `function` is a key."""
    if (tree := source.tree_of(code)) is None:
        raise Unfusable(source.UNREADABLE)
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _SEE_THE_FRAME:
                raise Unfusable(f"its code calls `{name}`: remove that to fuse its RoPE")
            case ast.Attribute(value=owner, ctx=ast.Store()):  # that would be our subclass
                if ast.unparse(owner).endswith(("type(self)", "self.__class__")):
                    raise Unfusable(f"its code sets {_place(node)}: name the class to fuse RoPE")
            case ast.Call(func=ast.Attribute(attr="processor")):
                node.func = _call(PLAN, "processor", node, node.func)
    flow = Flow(tree, code, rope_names)
    if flow.statements:
        changed = _Rewriter(flow).statements(tree)
        tree.body = changed + tree.body[len(flow.statements) :]
    return source.compiled(tree, code, PLAN), bool(flow.statements)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.kept = set(flow.assigned)  # the expressions that may stay deferred
        self.temporaries: list[str] = []  # which hold those, so that they can be settled too
        self.in_flight: list[str] = []  # those that the enclosing expressions still need
        self.statement: Any = None
        self.loop: ast.AST | None = None
        nodes = [x for y in flow.statements for x in ast.walk(y) if hasattr(x, "lineno")]
        self.places = {node: _place(node) for node in nodes}
        self.operands = {x: is_tested for y in nodes for x, is_tested in _operands(y).items()}

    def statements(self, tree: ast.FunctionDef) -> list[ast.stmt]:
        flow, last = self.flow, self.flow.statements[-1]
        needed = sorted({x.id for x in flow.reads if start(x) >= end(last)})
        self.generic_visit(body := ast.Module(list(flow.statements), []))
        parameters = {x.arg for x in ast.walk(tree.args) if isinstance(x, ast.arg)}
        ours = [*flow.lazy, *self.temporaries, _OWNER]
        unbound, spent = (" = ".join(n for n in ours if n not in x) for x in (parameters, needed))
        results = "".join(f"{name}, " for name in needed)
        before = _parsed(f"{_STEPS} = {PLAN}.start(); {unbound} = None", tree)
        after = _parsed(f"({results}) = {_STEPS}.finish({results}); {spent} = None", last)
        return [*before, *body.body, *after]

    def _live(self, node: ast.AST) -> list[str]:
        return self.flow.live(node, self.statement, self.loop) + self.in_flight

    def _step(self, name: str, node: ast.AST, live: list[str], *args: Any) -> ast.Call:
        variables = ast.Tuple([ast.Name(x, ast.Load()) for x in live], ast.Load())
        step = _call(_STEPS, name, node, ast.Constant(self.places[node]), variables, *args)
        step.keywords = getattr(node, "keywords", []) if name in ("rope", "function") else []
        return step

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.stmt):
            return node if isinstance(node, SCOPES) else self._visit_statement(node)
        if not isinstance(node, ast.expr):
            return self.generic_visit(node)
        is_lazy, depth = self.flow.is_lazy(node), len(self.in_flight)
        if is_lazy:
            self.kept.update(self.flow.operands(node))
        elif isinstance(node, ast.Attribute) and node.attr in FACTS:
            self.kept.add(node.value)
        new = self._visit_expression(node, is_lazy, live := self._live(node))
        if live and node in self.operands and isinstance(node, _ANY_VALUE) and not is_lazy:
            new = self._step("operand", node, live, new, ast.Constant(self.operands[node]))
        if not isinstance(node, ast.List | ast.Tuple | ast.Attribute):  # whose parts are used later
            del self.in_flight[depth:]
        if is_lazy and node not in self.kept:
            place = self.places[self.statement]
            for x in getattr(self.statement, "targets", ()):
                for name in self.flow.hidden & {getattr(y, "id", "") for y in ast.walk(x)}:
                    place = f"a comprehension, inner function, `:=` or `del` with `{name}`"
            return _call(_STEPS, "real", node, ast.Constant(place), new)
        if not is_lazy or isinstance(node, ast.Name) or self.flow.before_norm.get(node, 1) > 1:
            return new
        self.temporaries.append(name := f"_qknorm_{len(self.temporaries)}")
        self.in_flight.append(name)
        return ast.copy_location(ast.NamedExpr(ast.Name(name, ast.Store()), new), node)

    def _visit_expression(self, node: Any, is_lazy: bool, live: list[str]) -> Any:
        if isinstance(node, COMPREHENSIONS) and live:
            either = ast.BoolOp(ast.Or(), [self._step("settle", node, live), node])
            return ast.copy_location(either, node)
        if isinstance(node, SCOPES):
            return node
        if isinstance(node, ast.Call):
            return self._visit_call(node, is_lazy, live)
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self.kept.add(node.value)
            self.generic_visit(node)
            node.value = self._step("written", node, live, node.value)
            return node
        has_owner = isinstance(node, ast.Attribute) and not self.flow.is_lazy(node.value)
        self.generic_visit(node)
        if has_owner and live:
            node.value = self._step("owner", node, live, node.value, ast.Constant(node.attr))
        return node

    def _visit_call(self, node: Any, is_lazy: bool, live: list[str]) -> Any:
        flow, owner = self.flow, getattr(node.func, "value", node.func)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_own = owner in flow.operands(node) if is_lazy else name in FACTS and flow.is_lazy(owner)
        step = "norm" if is_norm(node) else "rope" if flow.is_rope(node) else None
        if step:
            self.kept.update([*node.args, *[x.value for x in node.keywords if x.arg]])
        self.generic_visit(node)
        if step or (is_lazy and not is_own):
            count = [ast.Constant(flow.before_norm.get(node, 0))] * (step == "rope")
            return self._step(step or "function", node, live, *count, node.func, *node.args)
        if live and not is_own and name != "super":
            owners = []
            if isinstance(node.func, ast.Attribute) and _only_reads(name):
                node.func.value = ast.NamedExpr(ast.Name(_OWNER, ast.Store()), node.func.value)
                owners = [ast.Name(_OWNER, ast.Load())]
            node.func = self._step("callee", node, live, node.func, *owners)
        return node

    def _visit_statement(self, node: Any) -> Any:
        outer = self.statement, self.loop
        self.statement, self.in_flight = node, []
        self.loop = self.loop or (node if isinstance(node, ast.For | ast.While) else None)
        live = self._live(node)
        self.generic_visit(node)
        (self.statement, self.loop), self.in_flight = outer, []
        settle = ast.copy_location(ast.Expr(self._step("settle", node, live)), node)
        match node:
            case ast.AugAssign(target=ast.Name(id=name)) if live:
                value = self._step("written", node, live, ast.Name(name, ast.Load()))
                return [ast.copy_location(ast.Assign([node.target], value), node), node]
            case ast.With() if live:  # which may change the modes of autograd and autocast
                node.body = [ast.copy_location(ast.Try(node.body, [], [], [settle]), node)]
                return [settle, node]
            case ast.For() if live:  # which may run a generator
                node.body.append(settle)
                return [settle, node]
        return node


def _operands(node: Any) -> dict[Any, bool]:
    """The parts on whose values it calls a special method, with whether that is `__bool__`."""
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return {}
        case ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return dict.fromkeys(ast.iter_child_nodes(node), True)
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Subscript():
            return dict.fromkeys(ast.iter_child_nodes(node), False)
        case ast.Starred() | ast.FormattedValue() | ast.AugAssign() | ast.keyword(arg=None):
            return {node.value: False}
        case ast.Assign(targets=[ast.Tuple() | ast.List(), *_], value=x) | ast.Match(subject=x):
            return {x: False}
    return {getattr(node, "test", None): True}


def _only_reads(method: str) -> bool:
    return hasattr(Tensor, method) and not method.endswith("_") and method != "backward"


def _place(node: Any) -> str:
    text = ast.unparse(node).partition("\n")[0]
    text = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return f"`{text}` (line {node.lineno})"


def _call(owner: str, name: str, at: ast.AST, *args: Any) -> ast.Call:
    method = ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(method, list(args), []), at)


def _parsed(text: str, at: ast.AST) -> list[ast.stmt]:
    statements = ast.parse(text).body
    for node in (x for statement in statements for x in ast.walk(statement)):
        ast.copy_location(node, at)
    return statements
