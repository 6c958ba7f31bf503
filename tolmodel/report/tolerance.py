"""A recommended pair, with everything that justifies it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tolmodel.describe.problem import Problem
from tolmodel.model.analysis import Analysis, Basis, Step
from tolmodel.model.fit import Fit
from tolmodel.report import faults


@dataclass(frozen=True, eq=False, repr=False)
class Tolerance:
    """A pair for `|actual - expected| <= atol + rtol * |expected|`, and why it is right.

    Pass it as `**tol`, or unpack it as `atol, rtol = tol`. Faults and text are computed on demand.
    """

    problem: Problem
    analysis: Analysis
    fit: Fit

    @property
    def atol(self) -> float:
        return float(self.fit.atol)

    @property
    def rtol(self) -> float:
        return float(self.fit.rtol)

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
    def steps(self) -> tuple[Step, ...]:
        """The derivation, from the roundings to the pair."""
        return self.analysis.steps + self.fit.steps

    @property
    def caught(self) -> tuple[str, ...]:
        """The faults that this pair rejects in at least 99% of runs."""
        return faults.caught(self._catch_rates)

    @property
    def missed(self) -> tuple[str, ...]:
        """The faults that it does not."""
        return faults.missed(self._catch_rates)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Why the test around this pair is weak, and what to change."""
        if not faults.zeros_pass(self.analysis, self.problem.numel, *self):
            return self.analysis.warnings
        return (
            *self.analysis.warnings,
            "an all-zero output would pass: the rounding error is as large as the result itself. "
            "Test with a wider accumulator or output format, fewer terms, or inputs whose results "
            "are well above atol.",
        )

    @cached_property
    def _catch_rates(self) -> dict[str, float]:
        return faults.catch_rates(self.analysis.faults(), self.problem.numel, *self)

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
        return f"Tolerance(atol={self.atol!r}, rtol={self.rtol!r})"
