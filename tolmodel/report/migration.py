"""Opens the pickles of release 0.1.0, which name classes in modules that have since gone.

Pickle imports those modules by name, so a finder serves them, with inert stand-ins for their
classes. A described tolerance is then analysed afresh; a traced one keeps its distribution.
"""

import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tolmodel import ops
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.distributions import Cast, ScenarioMixture
from tolmodel.model.output_faults import output_faults
from tolmodel.ops import ulp_budget
from tolmodel.report import stored

_GONE = {
    f"tolmodel.{name}"
    for name in """describe.hardware empirical.tracing empirical.tracing.program model.binomial
    model.casting model.cells model.cumulants model.draw_faults model.given_sums model.law
    model.operand_shifts model.quantizing model.row_features model.scaled_sums""".split()  # noqa: SIM905
}


class _Old:
    """Holds whatever state it is given."""

    def __init__(self, *args: Any) -> None: ...


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _GONE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(ulp_budget).setdefault("_faults", _Old)
        vars(module)["__getattr__"] = _stand_in


def _stand_in(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return import_module("tolmodel.tracing.program").Program if name == "Program" else _Old


sys.meta_path.insert(0, _Finder())


def is_old(analysis: Any) -> bool:
    return "law" in vars(analysis)


def upgraded(problem: Any, analysis: Any, fit: Any) -> dict[str, Any]:
    """The fields of a Tolerance, from those that release 0.1.0 pickled."""
    if ops.of(problem).arguments:
        # Whatever arrays were given, that release covered torch's op.
        library = (
            {"library": "torch"}
            if problem.has_tensors and "library" in ops.of(problem).arguments
            else {}
        )
        return stored.with_pair(ops.restate(problem, library), (fit.atol, fit.rtol), "0.1.0")
    old = vars(analysis).pop("law")
    casts = [cast and Cast(cast.format, cast.rounding) for cast in (old.actual, old.expected)]
    error = Error(*vars(old.error).values())
    rest = old.edge, old.unit, old.noisy_reference, old.magnitude
    mixture = ScenarioMixture(old.weight, old.value, error, casts[0], casts[1], *rest)
    faults = analysis.faults
    if isinstance(faults, partial):
        weight, exact, out, reference = faults.args
        expected = reference.round(exact) if reference else exact
        faults = partial(
            output_faults, exact, expected, out, weight=weight, casts=out.precision < 24
        )
    return {"analysis": replace(analysis, distribution=mixture, faults=faults)}
