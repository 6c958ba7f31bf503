"""Everything that one comparison shows, for the assertion to judge and the diagnosis to read."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tolmodel import ops
from tolmodel.checks import averages, description, elements
from tolmodel.checks.dependence import Dependence
from tolmodel.checks.own_bands import OwnBands
from tolmodel.formats import Array, Format, array_format
from tolmodel.model.errors.distributions import ScenarioMixture
from tolmodel.model.fit import fit
from tolmodel.report.layout import Section, pair, share
from tolmodel.report.tolerance import Tolerance

# Results with many values hold at least this many that vary apart, unless they are running sums.
_SCALE_GROUPS = 16


def _band(tol: Tolerance) -> tuple[float, float]:
    """The elementwise pair: `tol`'s own where it leaves the averages their share of the rate."""
    problem, analysis = tol.problem, tol.analysis
    # A mixture is fitted at 75% of the rate or less, and a hard bound needs none of it.
    bounded = analysis.pair is not None and not ops.of(problem).exact_rate
    if isinstance(analysis.distribution, ScenarioMixture) or bounded:
        return tol.atol, tol.rtol
    # Kept on the tolerance, as a cached_property would be: a cache here would hold its tensors.
    if "_refit" not in vars(tol):
        problem = replace(problem, flake_rate=problem.flake_rate * (1 - averages.SHARE))
        vars(tol)["_refit"] = ops.solve(problem)[1] if analysis.pair else fit(problem, analysis)
    refit = vars(tol)["_refit"]
    return max(tol.atol, refit.atol), max(tol.rtol, refit.rtol)


class Inspection:
    """Of two arrays of one shape, as `elements.as_array` gives them, and not empty."""

    @np.errstate(all="ignore")
    def __init__(self, actual: Any, expected: Any, tol: Tolerance, typed: bool = True) -> None:
        """`typed` is false for Python numbers, whose format says nothing about the reference."""
        self.tol, self.band, self.shape = tol, _band(tol), tuple(actual.shape)
        self.numel = math.prod(self.shape)
        self.arrays, self.own = (actual, expected), OwnBands.of(tol, expected)
        own = self.own.allowed if self.own else None
        self.scan = elements.scan(actual, expected, *self.band, own)
        samples = elements.sample(actual, expected)
        # Masked elements count as zeros, which keeps rows and columns in place.
        self.finite = np.isfinite(samples[0]) & np.isfinite(samples[1])
        self.actual, self.expected = (np.where(self.finite, side, 0.0) for side in samples)

        stored = array_format(expected, "expected") if typed else None
        self.wrong_reference = description.wrong_reference(tol, stored, self.expected)
        dependence = Dependence(tol.problem, self.shape, self.expected)
        magnitude = self.scan.total / max(self.numel - self.scan.masked, 1)
        groups = dependence.groups
        if not ops.of(tol.problem).running:
            distinct = len(np.unique(self.expected.ravel()[: (2 * _SCALE_GROUPS) ** 2]))
            groups = max(groups, math.isqrt(distinct) // 2)
        self.wrong_scale = description.wrong_scale(tol, magnitude, self.numel, groups)
        self.cast_down = description.cast_down(tol, self.actual, self.expected)
        warnings = (description.wrong_size(tol, self.numel), self.wrong_scale, self.cast_down)
        self.warnings = tuple(filter(None, warnings))

        described = tol.analysis.distribution.mean_magnitude
        growth = max(magnitude / described, 1.0) if described else 1.0
        self.averages = averages.averages(tol, self.actual, self.expected, dependence, growth)
        self.averages += self.own.rms(actual, expected) if self.own else ()

    @property
    def traced(self) -> bool:
        return not ops.of(self.tol.problem).arguments

    @cached_property
    @np.errstate(all="ignore")
    def smallest_gain(self) -> float:
        """A relative error, on every element alike and of either sign, that would have failed."""
        size, allowed = np.abs(self.expected), self._allowed
        # It must outweigh the error that is there, and the last cast may take back half a step.
        needed = allowed + np.abs(self.actual - self.expected) + self.format.spacing(size) / 2
        found = [float(np.min(needed / size, where=size > 0, initial=np.inf))]
        found += [(x.limit + abs(x.value)) / x.per_gain for x in self.averages if x.per_gain]
        return min(found)

    @property
    def smallest_error(self) -> float:
        """What one element of the median band may be off by."""
        return float(np.median(self._allowed))

    @cached_property
    @np.errstate(all="ignore")
    def _allowed(self) -> Array:
        """The band of each sampled element, on its wider side."""
        allowed = self.band[0] + self.band[1] * np.abs(self.expected)
        if self.own is None:
            return allowed
        place, step = elements.sampled_places(self.shape), self.format.spacing(self.expected)
        sides = [self.own.allowed(place, self.expected + x, self.expected) for x in (step, -step)]
        return np.fmin(allowed, np.maximum(*sides))

    @property
    def format(self) -> Format:
        """The format in whose ULPs errors are told."""
        return ops.of(self.tol.problem).error_format(self.tol.problem)

    @cached_property
    def exceeded(self) -> list[averages.Average]:
        return [average for average in self.averages if average.exceeded]

    @property
    def passed(self) -> bool:
        return not self.scan.outside and not self.exceeded

    @property
    def summary(self) -> str:
        outside, names = self.scan.outside, ", ".join(one.name for one in self.exceeded)
        band = pair(*self.band) + ", or their own narrower bands" * bool(self.own)
        if outside:
            count = f"{outside:,} of {self.numel:,} elements ({share(outside / self.numel)})"
            return f"{count} are outside {band}"
        inside = f"all {self.numel:,} elements are within {pair(*self.band)}"
        return f"{inside}, but together they exceed the model's {names}" if names else inside

    @np.errstate(all="ignore")
    def sections(self) -> list[Section]:
        entries = []
        if count := self.scan.not_finite:
            entries.append(("not finite", f"{count:,} are NaN, or an infinity on one side only"))
        if (worst := self.scan.worst) is not None:
            text = f"at index {worst.index}: {worst.actual!r}, expected {worst.expected!r}"
            if math.isfinite(error := abs(worst.actual - worst.expected)):
                allowed = worst.allowed
                step = float(self.format.spacing(worst.expected))
                text += (
                    f"; off by {error:.3g} ({error / step:.3g} ULP of {self.format}), "
                    f"where {allowed:.3g} ({allowed / step:.3g} ULP) is allowed"
                )
            entries.append(("worst", text))
        if self.tol.problem.reference.format == self.format:
            differing = float(np.mean(self.actual != self.expected))
            entries.append(("differing", f"{share(differing)} of the elements are not equal"))
        rows = [(one.name, f"{one}{': too large' * one.exceeded}") for one in self.averages]
        return [
            Section("Elements", entries),
            Section("Averages (in ULPs at each result, or at the typical one if larger)", rows),
            Section("The description", [("", warning) for warning in self.warnings]),
        ]
