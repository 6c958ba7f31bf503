"""One file for each op, and the way from a call to its pair."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tolmodel.describe import values
from tolmodel.describe.problem import Problem
from tolmodel.model.analysis import Analysis
from tolmodel.model.fit import Fit, fit
from tolmodel.ops.attention import Attention
from tolmodel.ops.base import Op
from tolmodel.ops.cast import Cast
from tolmodel.ops.collectives import AllReduce, ReduceScatter
from tolmodel.ops.conv import Conv
from tolmodel.ops.cumsum import Cumsum
from tolmodel.ops.norms import LayerNorm, RmsNorm
from tolmodel.ops.product import Dot
from tolmodel.ops.quantize import Quantize
from tolmodel.ops.scaled_matmul import ScaledMatmul
from tolmodel.ops.scatter import IndexAdd, ScatterAdd
from tolmodel.ops.softmax import LogSoftmax, LogSumExp, Softmax
from tolmodel.ops.sr_mean import SrMean
from tolmodel.ops.sum import Mean, Sum
from tolmodel.ops.ulp_budget import UlpBudget

_ALL: tuple[Op, ...] = (
    Cast(),
    SrMean(),
    UlpBudget(),
    Sum(),
    Mean(),
    AllReduce(),
    ReduceScatter(),
    Dot(),
    Cumsum(),
    IndexAdd(),
    ScatterAdd(),
    ScaledMatmul(),
    Quantize(),
    Conv(),
    Softmax(),
    LogSoftmax(),
    LogSumExp(),
    LayerNorm(),
    RmsNorm(),
    Attention(),
)
OPS = {name: op for op in _ALL for name in (op.name, *op.aliases)}


def describe(op: str, arguments: Mapping[str, Any]) -> Problem:
    """The problem for a call. `stated` keeps the op as it was spelt, under "op"."""
    name = values.choice(op, "op", {name: name for name in OPS})
    stated = OPS[name].parse({key: value for key, value in arguments.items() if key != "op"})
    return OPS[name].describe({"op": name, **stated})


def restate(problem: Problem, changes: Mapping[str, Any]) -> Problem:
    """The same call with some arguments changed."""
    return describe(problem.stated["op"], {**problem.stated, **changes})


def solve(problem: Problem) -> tuple[Analysis, Fit]:
    # A cache would keep the caller's tensors alive, and miss changes made to them in place.
    return _solve(problem) if problem.has_tensors else _solve_cached(problem)


def _solve(problem: Problem) -> tuple[Analysis, Fit]:
    analysis = OPS[problem.op].analyse(problem)
    return analysis, fit(problem, analysis)


_solve_cached = lru_cache(maxsize=128)(_solve)
