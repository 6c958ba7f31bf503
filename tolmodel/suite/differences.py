"""Finding assertions such as `(a - b).abs().max() < limit` in a test's source."""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

_ABSOLUTE = ("abs", "absolute", "fabs")
_LARGEST = ("max", "amax", "nanmax")
_UNCHANGED = (
    *("item", "float", "double", "to", "astype", "cpu", "detach", "numpy"),
    *("flatten", "ravel", "asarray"),
)
_SUMMARIES = ("mean", "sum", "median", "sqrt")
_SQUARES = ("norm", "vector_norm", "square", "pow")
# Functions that take the two sides of an inequality, and the place of the smaller one.
_ORDERINGS = {
    "assertLess": 0,
    "assertLessEqual": 0,
    "assert_array_less": 0,
    "assertGreater": 1,
    "assertGreaterEqual": 1,
}


class Error(NamedTuple):
    """An expression that measures `difference`: as it is, by its largest size, or otherwise."""

    difference: ast.BinOp
    measure: Literal["signed", "largest", "other"]


class Limit(NamedTuple):
    """An inequality whose operand at `place`, 0 or 1, is an error."""

    inequality: ast.Compare | ast.Call
    place: int
    error: Error


def limits(module: ast.Module) -> list[Limit]:
    """Each limit that an assertion puts on a difference, directly or through local variables."""
    finder = _Finder()
    finder.visit(module)
    return finder.found


def called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


class _Finder(ast.NodeVisitor):
    def __init__(self) -> None:
        self.found: list[Limit] = []
        self._variables: dict[str, Error | None] = {}
        self._asserting = False

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        outer, self._variables = self._variables, {}
        self.generic_visit(node)
        self._variables = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._variables.pop(node.id, None)

    def visit_Assign(self, node: ast.Assign) -> None:
        error = self._error(node.value)
        self.generic_visit(node)
        self._variables |= {x.id: error for x in node.targets if isinstance(x, ast.Name)}

    def visit_Assert(self, node: ast.Assert) -> None:
        self._asserted(node.test)

    def visit_Call(self, node: ast.Call) -> None:
        name = called(node)
        if name in _ORDERINGS and len(node.args) >= 2 and not self._asserting:
            self._note(node, node.args, _ORDERINGS[name])
        elif name in ("assertTrue", "assert_") and node.args:
            self._asserted(node.args[0])
        else:
            self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        if self._asserting and len(node.ops) == 1:
            if isinstance(node.ops[0], ast.Lt | ast.LtE):
                self._note(node, [node.left, *node.comparators], 0)
            elif isinstance(node.ops[0], ast.Gt | ast.GtE):
                self._note(node, [node.left, *node.comparators], 1)

    def _asserted(self, test: ast.expr) -> None:
        self._asserting = True
        self.visit(test)
        self._asserting = False

    def _note(self, node: ast.Compare | ast.Call, operands: list[ast.expr], place: int) -> None:
        error = self._error(operands[place])
        starred = any(isinstance(x, ast.Starred) for x in operands[:2])
        if error and error.measure != "signed" and not starred:
            self.found.append(Limit(node, place, error))

    def _error(self, node: ast.expr) -> Error | None:
        match node:
            case ast.BinOp(op=ast.Sub()):
                return Error(node, "signed")
            case ast.BinOp(left, ast.Pow() | ast.Div() as op) if inner := self._error(left):
                signed = inner.measure == "signed" and isinstance(op, ast.Div)
                return None if signed else inner._replace(measure="other")
            case ast.Name(name):
                return self._variables.get(name)
            case ast.Call(function, arguments):
                # A method of the error, or else a function of it.
                inner = self._error(function.value) if isinstance(function, ast.Attribute) else None
                if not inner and len(arguments) == 1:
                    inner = self._error(arguments[0])
                return inner and _after(called(node), inner)
        return None


def _after(function: str, error: Error) -> Error | None:
    signed = error.measure == "signed"
    if function in _ABSOLUTE:
        return error._replace(measure="largest") if signed else error
    if function in _UNCHANGED or (function in _LARGEST and not signed):
        return error
    if function in _SQUARES or (function in _SUMMARIES and not signed):
        return error._replace(measure="other")
    return None
