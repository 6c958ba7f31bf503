"""diagnose: whether a comparison's errors look like rounding noise, and if not, like what."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tolmodel import ops
from tolmodel.checks import causes, elements
from tolmodel.checks.causes import Finding
from tolmodel.checks.inspection import Inspection
from tolmodel.describe import values
from tolmodel.errors import usual_errstate
from tolmodel.formats import array_format
from tolmodel.report.layout import Page, Paged, Section, finite
from tolmodel.report.tolerance import Tolerance

Verdict = Literal["noise", "suspect", "unclear"]

_HEADLINES = {
    "noise": "noise: the errors are no larger than rounding explains",
    "suspect": "suspect: rounding, as described, does not explain these errors",
    "unclear": "unclear: this comparison cannot tell noise from a fault",
}
# A failure this close to the band may be a flake of a description that is slightly off.
_MARGINAL = 2.0


@dataclass(frozen=True, repr=False)
class Diagnosis(Paged):
    """A `verdict`, and the `findings` behind it, likeliest first."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    _shown: Page = field(compare=False)
    _figures: Mapping[str, Any] = field(compare=False)

    def _page(self) -> Page:
        return self._shown

    def to_dict(self) -> dict[str, Any]:
        """Everything in `explain()`, ready for JSON."""
        findings = [asdict(finding) for finding in self.findings]
        return {"verdict": self.verdict, "findings": findings, **self._figures}

    def __repr__(self) -> str:
        return f"Diagnosis({self.verdict!r}, findings={[one.cause for one in self.findings]})"

    def __str__(self) -> str:
        return self.explain()


@usual_errstate()
def diagnose(actual: Any, expected: Any, tol: Any) -> Diagnosis:
    """Whether the errors of `actual` are "noise", "suspect" or "unclear", and the likeliest cause.

    "Noise" means that rounding explains them. A fault that is smaller still would look the same.

        print(diagnose(my_matmul(a, b), a @ b, recommend("matmul", inputs=(a, b))).explain())

    Args:
        actual, expected: One tensor or array each, as for `assert_close`.
        tol: What `recommend` returned. A plain `(atol, rtol)`, or a dict of the two, also serves,
            but with no model of the op fewer causes can be told apart.
    """
    typed = hasattr(expected, "dtype")
    actual, expected = elements.as_pair(actual, expected)
    tol = tol if isinstance(tol, Tolerance) else _stated(tol, actual)
    seen = Inspection(actual, expected, tol, typed)
    found = causes.findings(seen)
    if not found and np.all(np.abs(seen.expected) * (1 - tol.rtol) <= tol.atol):
        blind = Finding(causes.DESCRIPTION, "the band is so wide that an all-zero output passes")
        found = [blind] if seen.expected.any() else []
    verdict = _verdict(seen, found)

    lead = [f"{seen.summary[0].upper()}{seen.summary[1:]}."]
    if verdict == "noise":
        lead.append(
            "A fault that is smaller than the noise, or needs other inputs, would not show."
        )
    listed = Section("Findings, likeliest first", [(one.cause, one.evidence) for one in found])
    page = Page(_HEADLINES[verdict], lead, [listed, *seen.sections()])
    return Diagnosis(verdict, tuple(found), page, _figures(seen))


def _verdict(seen: Inspection, found: list[Finding]) -> Verdict:
    if not found:
        return "noise"
    if found[0].cause == causes.UNDER_ONE_ULP:
        rare = seen.averages or np.mean(seen.actual != seen.expected) < causes.RARE_FLIPS
        return "noise" if rare and not seen.exceeded else "unclear"
    worst = seen.scan.worst
    marginal = found[0].cause == causes.OUTLIER and worst is not None and worst.used < _MARGINAL
    # A plain pair says nothing of how large the noise should be.
    unmodelled = seen.tol.basis == "stated" and found[0].cause == "extra_rounding"
    return "unclear" if marginal or unmodelled or found[0] == causes.DESCRIPTION else "suspect"


def _stated(limits: Any, actual: Any) -> Tolerance:
    """A plain pair as a stated budget."""
    if isinstance(limits, Mapping) and limits.keys() == {"atol", "rtol"}:
        limits = limits["atol"], limits["rtol"]
    if not isinstance(limits, tuple | list) or len(limits) != 2:
        raise TypeError(f"tol must be what recommend returned, or (atol, rtol); got {limits!r:.60}")
    atol, rtol = values.non_negative(limits[0], "atol"), values.non_negative(limits[1], "rtol")
    problem = ops.describe("ulp", {"dtype": array_format(actual, "actual"), "ulps": 1})
    analysis, fit = ops.solve(problem)
    return Tolerance(problem, analysis, replace(fit, atol=atol, rtol=rtol))


def _figures(seen: Inspection) -> dict[str, Any]:

    worst = seen.scan.worst
    return {
        "atol": seen.band[0],
        "rtol": seen.band[1],
        "numel": seen.numel,
        "outside": seen.scan.outside,
        "not_finite": seen.scan.not_finite,
        "worst": worst
        and {
            "index": list(worst.index),
            "actual": finite(worst.actual),
            "expected": finite(worst.expected),
        },
        "averages": {
            one.name: {"value": finite(one.value), "limit": finite(one.limit), "unit": one.unit}
            for one in seen.averages
        },
        "warnings": list(seen.warnings),
    }
