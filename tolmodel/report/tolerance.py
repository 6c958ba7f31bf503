"""A recommended pair, with everything that justifies it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tolmodel import _issued, ops
from tolmodel.describe import values
from tolmodel.describe.problem import Problem
from tolmodel.model.analysis import Analysis, Basis, ErrorDistribution, Step
from tolmodel.model.fit import Fit
from tolmodel.report import faults, justification, rules
from tolmodel.report.judgement import Audit
from tolmodel.report.layout import pair


@dataclass(frozen=True, eq=False, repr=False)
class Tolerance:
    """A pair for `|actual - expected| <= atol + rtol * |expected|`, and why it is right.

    Pass it as `**tol`, or unpack it as `atol, rtol = tol`. Faults and text are computed on demand.
    """

    problem: Problem
    analysis: Analysis
    fit: Fit

    @cached_property
    def atol(self) -> float:
        return float(self.fit.atol)

    @cached_property
    def rtol(self) -> float:
        return _issued.own(self, self.fit.rtol)

    @property
    def flake_rate(self) -> float:
        """At most this share of a correct kernel's runs has a failing element."""
        return self.problem.flake_rate

    @property
    def crossover(self) -> float:
        """The magnitude of `expected` above which rtol carries the test."""
        return self.atol / self.rtol if self.rtol else math.inf

    @property
    def basis(self) -> Basis:
        """How the weakest term is known: "proved", "modelled", "simulated" or "stated"."""
        return self.analysis.basis

    @property
    def max_flips(self) -> int | None:
        """The most codes in which two correct quantisers differ. None for other ops."""
        flips = self.analysis.figures.get("max_flips")
        return None if flips is None else int(flips)

    @property
    def min_cosine(self) -> float | None:
        """The lowest cosine of a correct quantised result and its reference, both flattened."""
        return self.analysis.figures.get("min_cosine")

    @property
    def min_snr_db(self) -> float | None:
        """The lowest 10 log10(sum(expected^2) / sum(error^2)) of a correct quantised result."""
        return self.analysis.figures.get("min_snr_db")

    @property
    def steps(self) -> tuple[Step, ...]:
        """The derivation, from the roundings to the pair."""
        return self.analysis.steps + self.fit.steps

    @property
    def caught(self) -> tuple[str, ...]:
        """The faults that this pair rejects in at least 99% of runs."""
        return faults.caught(self.catch_rates)

    @property
    def missed(self) -> tuple[str, ...]:
        """The faults that it does not."""
        return faults.missed(self.catch_rates)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Why the test around this pair is weak, and what to change."""
        numel = self.problem.numel
        if not numel or not faults.zeros_pass(self.analysis, numel, *self):
            return self.analysis.warnings
        return (
            *self.analysis.warnings,
            "an all-zero output would pass: the band is as large as the result itself. "
            "Test with a wider accumulator or output format, fewer terms, or inputs whose results "
            "are well above atol.",
        )

    @property
    def catch_rates(self) -> dict[str, float]:
        """For each fault, the share of runs that fail."""
        return faults.catch_rates(self._faults, self.problem.numel, *self)

    @cached_property
    def _faults(self) -> Mapping[str, ErrorDistribution]:
        return self.analysis.faults()

    def audit(self, *, atol: float, rtol: float) -> Audit:
        """Judge another pair on the same test."""
        atol, rtol = values.non_negative(atol, "atol"), values.non_negative(rtol, "rtol")
        numel, chance = self.problem.numel, self.analysis.distribution.failure_rate(atol, rtol)
        # Elements may share inputs, and a union bound holds all the same.
        exact = ops.of(self.problem).exact_rate
        rate = faults.any_of(chance, numel) if exact else min(1.0, numel * chance)
        if atol >= self.atol and rtol >= self.rtol:
            # A closed form can show more than the distribution, which errs on the high side.
            rate = min(rate, self.flake_rate)
        rates = faults.catch_rates(self._faults, numel, atol, rtol)
        return Audit(atol, rtol, rates, float(rate), exact, recommended=self)

    def larger_of(self) -> rules.LargerOf:
        """The same promise, for `|actual - expected| <= max(atol, rtol * |expected|)`."""
        return self._larger_of

    @cached_property
    def _larger_of(self) -> rules.LargerOf:
        return rules.larger_of(self)

    def for_approx(self) -> dict[str, float]:
        """Keywords for `actual == pytest.approx(expected, **tol.for_approx())`."""
        return {"rel": self._larger_of.rtol, "abs": self._larger_of.atol}

    def for_isclose(self) -> dict[str, float]:
        """Keywords for `math.isclose(actual, expected, **tol.for_isclose())`."""
        # isclose scales by the larger of the two sides, which only widens the band.
        return {"rel_tol": self._larger_of.rtol, "abs_tol": self._larger_of.atol}

    def explain(self) -> str:
        """The answer, its assumptions, the steps that lead to it, and the faults that it sees."""
        return justification.page(self).text()

    def markdown(self) -> str:
        """The justification as a review comment."""
        return justification.page(self).markdown()

    def docstring(self) -> str:
        """The justification as a paragraph."""
        return justification.paragraph(self)

    def comment(self) -> str:
        """The justification as one line of Python comment."""
        return justification.comment(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything in `explain()`, ready for JSON."""
        return justification.record(self)

    # `**` reads keys() and [], while unpacking iterates; a Mapping would unpack to its keys.
    def keys(self) -> tuple[str, str]:
        return "atol", "rtol"

    def __getitem__(self, key: str) -> float:
        return {"atol": self.atol, "rtol": self.rtol}[key]

    def __iter__(self) -> Iterator[float]:
        return iter((self.atol, self.rtol))

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Tolerance) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[float, float, str]:
        """However the call was spelt. Tensors count by format and shape, as a copy's must."""
        return self.atol, self.rtol, repr(replace(self.problem, stated={}))

    def __repr__(self) -> str:
        return f"Tolerance({pair(*self)})"

    def __str__(self) -> str:
        return pair(*self)

    def _repr_html_(self) -> str:
        return justification.page(self).html()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached distributions of the faults."""
        return type(self), (self.problem, self.analysis, self.fit)
