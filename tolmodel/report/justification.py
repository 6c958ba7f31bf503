"""A pair's whole justification, from the very steps that computed it."""

import math
from dataclasses import replace
from typing import Any

from tolmodel._version import __version__
from tolmodel.model.analysis import Alternative
from tolmodel.model.fit import comparison_margin, round_up, rtol_floor
from tolmodel.report import code, faults, summary
from tolmodel.report.assumptions import assumptions
from tolmodel.report.defaults import library_defaults
from tolmodel.report.judgement import Audit, judge
from tolmodel.report.layout import Page, Section, finite, pair
from tolmodel.report.solution import Solution

_BASES = {
    "proved": "it follows from the assumptions by a bound or an exact distribution",
    "modelled": "roundings are modelled as random errors; tolmodel.verify(tol) tests that",
    "simulated": "sampled roundings, with an assumed tail beyond the samples",
    "stated": "the budget is the caller's own, and nothing here derives it",
}


def page(tol: Solution) -> Page:
    """Everything. What the short text leaves out is folded."""
    problem, brief = tol.problem, summary.page(tol)
    figures = [(name, f"{value:.7g}") for name, value in tol.analysis.figures.items()]
    changes = [
        (code.keywords(other.arguments), f"{other.when}: {pair(atol, rtol)}{_gain(ratio)}")
        for other, atol, rtol, ratio in _alternatives(tol)
    ]
    libraries = [
        (library, f"{pair(audit.atol, audit.rtol)}: {audit.summary()}")
        for library, audit in _libraries(tol).items()
    ]
    details = [
        Section("What each number does", _roles(tol)),
        Section("All assumptions", assumptions(problem, tol.analysis)),
        code.caveats("The pair does not hold where", tol._caveats),
        Section("The solver's steps", [(x.title, x.formula) for x in tol.steps], numbered=True),
        Section("Figures", figures),
        faults.section(tol.catch_rates, summary.bits_caught(tol)),
        Section("What stating more would change", changes),
        Section("The libraries' default pairs, on this test", libraries),
    ]
    *first, call = brief.sections
    return replace(brief, sections=[*first, *(replace(x, folded=True) for x in details), call])


def record(tol: Solution) -> dict[str, Any]:
    """Strict JSON: a number that is not finite is None."""
    problem = tol.problem
    return {
        **tol,
        "flake_rate": tol.flake_rate,
        "crossover": finite(tol.crossover),
        "basis": tol.basis,
        "op": problem.op,
        "dtype": str(problem.dtype) if problem.dtypes else None,
        "numel": problem.numel,
        "caught": list(tol.caught),
        "missed": list(tol.missed),
        "catch_rates": dict(tol.catch_rates),
        "smallest_gain": finite(tol.smallest_gain),
        "estimate": [{**vars(line), "value": finite(line.value)} for line in tol.estimate],
        "warnings": list(tol.warnings),
        "assumptions": [": ".join(filter(None, x)) for x in assumptions(problem, tol.analysis)],
        "steps": [{"title": step.title, "formula": step.formula} for step in tol.steps],
        "figures": {name: finite(value) for name, value in tol.analysis.figures.items()},
        "alternatives": [
            {"when": other.when, "state": code.keywords(other.arguments), "atol": a, "rtol": r}
            for other, a, r, _ in _alternatives(tol)
        ],
        "caveats": {one.cause: code.caveat(one) for one in tol._caveats},
        "library_defaults": {
            library: {
                "atol": it.atol,
                "rtol": it.rtol,
                "flake_rate": it.flake_rate,
                "missed": list(it.missed),
            }
            for library, it in _libraries(tol).items()
        },
        "assertion": code.assertion(problem, *tol),
        "call": code.call(problem),
        "version": __version__,
    }


def _roles(tol: Solution) -> list[tuple[str, str]]:
    """Where each of the two comes from, and which carries the test where."""
    problem, (floor, floor_name) = tol.problem, rtol_floor(tol.problem)
    formats = (problem.kernel.out_dtype, *problem.dtypes)
    if tol.basis == "stated":
        rtol, atol = "is the budget relative to each result", "is the budget at the stated scale"
    else:
        rtol = f"covers the error that grows with the result, over a floor of {floor:.3g}"
        if floor <= tol.rtol <= round_up(floor * comparison_margin(problem)):
            rtol = f"is {floor_name}"
        atol = "covers the error that remains when the result is small"
        if not tol.atol:
            atol = "is not needed: the error shrinks with the result"
        elif any(tol.atol <= round_up(2 * fmt.smallest_subnormal) for fmt in formats):
            atol = "covers only the fixed step of subnormal numbers"
    roles = [("rtol", rtol), ("atol", atol)]
    if 0 < tol.crossover < math.inf:
        takeover = f"rtol takes over above |expected| = atol / rtol = {tol.crossover:.3g}"
        if problem.inputs and tol.basis != "stated":
            takeover += f"; the mean |expected| is {tol.analysis.distribution.mean_magnitude:.3g}"
        roles.append(("crossover", takeover))
    return [*roles, ("basis", f"{tol.basis}: {_BASES[tol.basis]}")]


def _alternatives(tol: Solution) -> list[tuple[Alternative, float, float, float]]:
    """Each related description's pair, and its mean band over this one's."""
    magnitude = tol.analysis.distribution.mean_magnitude
    band, solved = tol.atol + tol.rtol * magnitude, []
    for other in tol.analysis.alternatives:
        if (found := tol._restated(other)) and (not other.unusual or other in tol._caveats):
            ratio = (found.atol + found.rtol * magnitude) / band if band else 1.0
            solved.append((other, found.atol, found.fit.rtol, ratio))
    return solved


def _gain(ratio: float) -> str:
    if 0.95 < ratio < 1.05 or not ratio:
        return ", about the same band" * bool(ratio)
    return f", a band {max(ratio, 1 / ratio):.3g}x {'wider' if ratio > 1 else 'narrower'}"


def _libraries(tol: Solution) -> dict[str, Audit]:
    """For the output's format, and for the inputs', which is the one that people reach for."""
    return {
        f"{library} {fmt}": judge(tol, atol, rtol)
        for fmt in dict.fromkeys((tol.problem.kernel.out_dtype, *tol.problem.dtypes[:1]))
        for library, (atol, rtol) in library_defaults(fmt).items()
    }
