"""A comparison's distribution: weighted scenarios, each with an error and the last roundings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tolmodel.formats import Array, Format, Rounding
from tolmodel.formats.format import ROUNDING_WORDS
from tolmodel.model.analysis import Step
from tolmodel.model.errors.cumulants import Error, Tail


@dataclass(frozen=True)
class Cast:
    """The last rounding of one side of the comparison."""

    format: Format
    rounding: Rounding = "nearest"

    @property
    def ulps(self) -> float:
        """The most that it errs by."""
        return 0.5 if self.rounding == "nearest" else 1.0


@dataclass(frozen=True, eq=False)
class ScenarioMixture:
    """A mixture of scenarios, which `weight` gives the chances of.

    In each, the reference is about `value` and the two sides differ by `error` before their last
    roundings, `actual` and `expected` (None for none). Those roundings are not noise: two rounded
    results differ by whole steps. The value's place in its cell is uniform, except that with
    chance `tie_chance` it is the worst one, as for a tie or for data that is known.
    `error` is in multiples of `unit`, a power of two that keeps fourth powers in range.
    """

    weight: Array
    value: Array
    error: Error
    actual: Cast | None
    expected: Cast | None
    tie_chance: Any = 1.0
    unit: float = 1.0
    # Whether the reference has errors of its own, which can shrink rtol * |expected|.
    noisy_reference: bool = False
    # E|expected|, where the scenarios lean to the safe side and so do not give it.
    magnitude: float | None = None
    # Whether the scenarios are drawn, and a few roundings make up their error.
    sparse_tail: bool = False

    @cached_property
    def mean_magnitude(self) -> float:
        if self.magnitude is not None:
            return self.magnitude
        return float(self.weight @ np.abs(self.value) / self.weight.sum())

    def failure_rate(self, atol: float, rtol: float) -> float:
        return min(float(self.weight @ self.chances(atol, rtol)), 1.0)

    def chances(self, atol: float, rtol: float) -> Array:
        """The chance of a failure in each scenario."""
        # Beyond these nothing fails, and the arithmetic would overflow.
        return self._comparison.chances(min(atol / self.unit, 1e140), min(rtol, 1e100))

    def cast_steps(self) -> list[Step]:
        """The last roundings, as steps of a derivation."""
        size = self.mean_magnitude
        return [
            Step(
                f"The {name} is last rounded {ROUNDING_WORDS[cast.rounding]}, to {cast.format}",
                f"at most {cast.ulps:g} ULP; ulp({size:.3g}) = {cast.format.spacing(size):.3g}",
            )
            for name, cast in (("result", self.actual), ("reference", self.expected))
            if cast is not None
        ]

    def without_negligible(self, rate: float) -> tuple["ScenarioMixture", float]:
        """This distribution less its lightest scenarios, and their total weight: at most `rate`."""
        order = np.argsort(self.weight)
        dropped = np.cumsum(self.weight[order])
        count = min(int(np.searchsorted(dropped, rate)), len(order) - 1)
        return self.only(order[count:]), float(dropped[count - 1]) if count else 0.0

    def only(self, rows: Any) -> "ScenarioMixture":
        def kept(field: Any) -> Any:
            return field[rows] if np.ndim(field) else field

        return replace(
            self,
            weight=kept(self.weight),
            value=kept(self.value),
            error=self.error.map(kept),
            tie_chance=kept(self.tie_chance),
            magnitude=self.mean_magnitude,
        )

    @cached_property
    def _comparison(self) -> "_Comparison":
        return _Comparison(self)


@dataclass(frozen=True, eq=False)
class SampledErrors:
    """Weighted outcomes. A central estimate, not a bound: it predicts what a fault does."""

    weight: Array
    expected: Array
    difference: Array

    @classmethod
    def even(cls, difference: Array, expected: Array) -> "SampledErrors":
        """Outcomes that are all equally likely."""
        difference, expected = (x.ravel() for x in np.broadcast_arrays(difference, expected))
        return cls(np.full(len(expected), 1 / max(len(expected), 1)), expected, difference)

    @classmethod
    def joined(cls, parts: Sequence["SampledErrors"]) -> "SampledErrors":
        """The outcomes of all the parts, with their weights as they are."""
        return cls(*map(np.concatenate, zip(*(vars(x).values() for x in parts), strict=True)))

    @property
    def mean_magnitude(self) -> float:
        return float(self.weight @ np.abs(self.expected))

    def failure_rate(self, atol: float, rtol: float) -> float:
        with np.errstate(over="ignore"):
            passes = np.abs(self.difference) <= atol + rtol * np.abs(self.expected)
        return min(float(self.weight @ ~passes), 1.0)


class _Comparison:
    """The parts of a mixture's failure rate that do not depend on the pair, in its unit.

    A failure needs the error to pass `start` = allowed - `reach`, the most that the last roundings
    add. From there its chance rises evenly over `ramp`, the width of the value's cell.
    """

    def __init__(self, dist: ScenarioMixture) -> None:
        error, self.tie_chance, self.noisy_reference = (
            dist.error,
            dist.tie_chance,
            dist.noisy_reference,
        )
        self.tail = Tail(error)
        self.magnitude = np.abs(dist.value) / dist.unit
        outward = np.where(dist.value < 0, -error.bias, error.bias)
        casts = [(c, sign) for c, sign in ((dist.actual, 1), (dist.expected, -1)) if c is not None]
        # The step is that of where the result lands, which may be the next binade up.
        noise = np.minimum(np.sqrt(error.variance), error.cap)
        landing = np.abs(self.magnitude + outward) + error.bias_radius + noise
        highest = np.maximum(landing, self.magnitude if dist.expected else 0) * dist.unit
        steps = [cast.format.spacing(highest) / dist.unit for cast, _ in casts]

        self.ramp = np.maximum.reduce([*steps, np.full_like(self.magnitude, 1e-300)])
        self.reach: Any = 0.0
        self.stochastic = sum(cast.rounding == "stochastic" for cast, _ in casts)
        # Rounding down is a shift by half a step, which cancels where both sides have it.
        shifted = len(casts) < 2 or casts[0][0] != casts[1][0]
        for (cast, sign), step in zip(casts, steps, strict=True):
            whole = cast.rounding == "stochastic" or (cast.rounding == "floor" and shifted)
            self.reach = self.reach + (step if whole else step / 2)
            if cast.rounding == "truncate":
                outward = outward - sign * step / 2
        self.means = np.stack(
            np.broadcast_arrays(outward + error.bias_radius, error.bias_radius - outward)
        )
        # Where the two directions hardly differ, the worse one is worked out for both.
        self.directions = 1
        if np.all(np.abs(outward) <= 1e-3 * self.tail.deviation * (error.variance > 0)):
            self.means, self.directions = self.means.max(axis=0, keepdims=True), 2

        self.same_grid = len(casts) == 2 and casts[0][0].format == casts[1][0].format
        if self.same_grid:
            fmt = casts[0][0].format
            self.binade = self.ramp / fmt.eps
            self.headroom = self.magnitude - self.binade
            self.headroom[highest < 2 * fmt.smallest_normal] = np.inf
        if dist.expected is not None:
            grid = np.maximum(dist.expected.format.spacing(dist.value) / dist.unit, 1e-300)
            self.magnitude = np.floor(self.magnitude / grid) * grid
        if self.same_grid:
            # The least that expected can be, where both sides are on the coarser grid.
            self.in_binade = np.where(self.headroom < 0, self.binade, self.magnitude)

    def chances(self, atol: float, rtol: float) -> Array:
        allowed = atol + rtol * self.magnitude
        if self.same_grid:
            # A failure takes the next whole step. If one side may be in the binade below, it takes
            # the next half step, and that side's rounding adds half as much.
            whole = (np.floor((atol + rtol * self.in_binade) / self.ramp) + 1) * self.ramp
            halves = np.floor(2 * allowed / self.ramp) + 1
            half = np.minimum(halves * self.ramp / 2 + self.reach / 4, whole)
            room = self.headroom - (whole - self.ramp)
            allowed = np.where(room >= 0, whole, np.where(room > -self.binade / 2, half, allowed))
        start = allowed - self.reach - self.means
        if self.noisy_reference:
            start = np.where(start > 0, start / (1 + rtol), start)

        tail, excess = self.tail.beyond(np.abs(start))
        # Below the mean the error passes `start` unless it falls in the mirrored tail.
        passes = np.where(start < 0, 1 - tail, tail)
        overshoot = np.maximum(-start, 0) + tail * excess
        on_ramp = np.minimum(passes, overshoot / self.ramp)
        if self.stochastic:
            # Each stochastic rounding must also take its far step, which is as unlikely again.
            far = np.minimum((np.maximum(-start, 0) + 2 * excess) / self.ramp, 1)
            on_ramp = on_ramp * far**self.stochastic / 2
            passes = passes * far
        either = (on_ramp + self.tie_chance * (passes - on_ramp)).sum(axis=0) * self.directions
        return np.minimum(either, 1)
