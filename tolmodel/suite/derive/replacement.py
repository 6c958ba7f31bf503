"""The test's own statement with the derived pair in it, to paste."""

from __future__ import annotations

import ast
import linecache
from contextlib import suppress
from typing import Any

from tolmodel.suite import differences, rewriting
from tolmodel.suite.findings import Site

# The functions that take atol and rtol as keywords, and those that hold the error to something
# else.
_WITH_PAIR = ("assert_close", "assertEqual", "allclose", "isclose", "assert_allclose")
_WITH_DIGITS = ("assert_almost_equal", "assert_array_almost_equal", "assert_approx_equal")


def replacement(site: Site, atol: float, rtol: float, same_dtype: bool) -> str:
    """Just the two keywords, where the line calls something of whose arguments we are not sure."""
    file, line, function = site
    pair = {"atol": atol, "rtol": rtol}
    with suppress(SyntaxError, ValueError):
        module = ast.parse("".join(linecache.getlines(file)))
        if function == rewriting.NAME:
            for inequality, _, error in differences.limits(module):
                if _spans(inequality, line):
                    sides = error.difference.left, error.difference.right
                    more = {} if same_dtype else {"check_dtype": False}
                    return _call("torch.testing.assert_close", sides, pair | more)
        simple = (x for x in ast.walk(module) if isinstance(x, ast.Expr | ast.Assert | ast.Assign))
        for statement in (x for x in simple if _spans(x, line)):
            for call in (x for x in ast.walk(statement) if isinstance(x, ast.Call)):
                if changed := _changed(statement, call, function, pair):
                    return changed
    return f"atol={atol!r}, rtol={rtol!r}"


def _changed(statement: ast.stmt, call: ast.Call, function: str, pair: dict[str, float]) -> str:
    name, keywords = differences.called(call), {keyword.arg for keyword in call.keywords}
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return ""
    own = name == function.rpartition(".")[2]
    if own and name in _WITH_DIGITS and len(call.args) >= 2:
        return _call("np.testing.assert_allclose", call.args[:2], pair)
    # The larger of two doubled terms is at least their sum.
    if own and name == "approx":
        call.args, pair = call.args[:1], {"abs": 2 * pair["atol"], "rel": 2 * pair["rtol"]}
    elif own and function == "math.isclose":
        pair = {"abs_tol": 2 * pair["atol"], "rel_tol": 2 * pair["rtol"]}
    elif own and name in _WITH_PAIR and function != "tolmodel.assert_close":
        if name != "assertEqual":
            call.args = call.args[: 1 if ".Tensor." in function else 2]
    elif not keywords >= pair.keys():
        return ""
    # `**tol` would give the pair a second time.
    kept = [keyword for keyword in call.keywords if keyword.arg and keyword.arg not in pair]
    call.keywords = [*_keywords(pair), *kept]
    return ast.unparse(statement)


def _call(function: str, arguments: Any, keywords: dict[str, Any]) -> str:
    return ast.unparse(ast.Call(ast.Name(function), list(arguments), _keywords(keywords)))


def _keywords(values: dict[str, Any]) -> list[ast.keyword]:
    return [ast.keyword(name, ast.Constant(value)) for name, value in values.items()]


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
