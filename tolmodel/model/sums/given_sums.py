"""The error of sums of given terms, from their features.

Where a partial sum falls in its binade is not followed: every ULP is taken at its largest, 2u
times the sum. The partial sums are those of a shuffle of the terms, plus what was measured
beyond that.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Array, Format
from tolmodel.model import sampling
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.one_rounding import repeats
from tolmodel.model.sums.base import Stage, Sums, View
from tolmodel.model.sums.operand_shifts import (
    OperandShifts,
    Subnormals,
    aligned_squares,
    flushed_sum,
    shifted_sum,
)
from tolmodel.model.sums.row_features import Features, Probe
from tolmodel.model.sums.summation_trees import Level, Plan, groups_by_level
from tolmodel.platforms.units import GUARD_BITS


def probe_of(plan: Plan, *, from_bias: bool = False) -> Probe | None:
    """What must be measured on the terms to know the bias of the plan's innermost level."""
    if not plan or plan[0].stores or plan[0].rounding == "stochastic":
        return None
    level = plan[0]
    if level.core and level.core.design != "fused":
        return Probe(level.format, level.span, False, from_bias)
    fmt = level.core.aligned if level.core else level.format
    return Probe(fmt, level.span, bool(level.core), from_bias)


class GivenSums(Sums):
    """Sums of known terms. Each rounding is uniform within u times its partial sum."""

    def __init__(
        self,
        n: int,
        unit: float,
        weight: Array,
        value: Array,
        magnitude: float,
        bias: Array,
        features: Features,
        probes: Sequence[Probe],
        shifts: Sequence[OperandShifts] = (),
        example: Array | None = None,
    ) -> None:
        self.n, self.unit, self.weight = n, unit, weight
        self.value, self._example, self.magnitude = value, example, magnitude
        self._bias, self._rows, self._shifts = bias, features, shifts
        self._coherence = dict(zip(probes, features.coherence, strict=True))
        self.total, self.squares = features.total, features.root**2
        # The middle of a sorted row's running sum is sqrt(3) times its root mean square.
        self.halves = self.total**2 / 2 + features.scatter**2 + 6 * features.wander**2
        self.typical_term = float(weight @ features.root) / math.sqrt(n)
        z = np.take(sampling.noise(1, 2**14, stream=8), np.arange(len(weight)), mode="wrap")
        self.one_term = self.total / n + features.scatter / math.sqrt(n) * z
        # Terms within a few ULPs of 16-bit formats of one another.
        self.alike = features.steadiness > 2**5 * math.sqrt(n)

    @classmethod
    def of_rows(
        cls, n: int, unit: float, rows: Features, probes: Sequence[Probe] = ()
    ) -> "GivenSums":
        """One scenario for each row, with no bias."""
        none = np.zeros_like(rows.total)
        return cls(n, unit, none + 1 / len(none), rows.total, 0.0, none, rows, probes)

    @property
    def example(self) -> Array:
        return self.value if self._example is None else self._example

    @property
    def bias_size(self) -> Array:
        return self._bias

    def tie_chance(self, kernel: Kernel) -> Any:
        return 1.0

    @property
    def _subnormals(self) -> list[Subnormals]:
        return [operand.subnormals for operand in self._shifts]

    def flushed(self, formats: Collection[Format]) -> Error:
        return flushed_sum(self._subnormals, formats, self.squares, self.n)

    def stages(self, plan: Plan, *, last_is_cast: bool, variant: str = "forward") -> list[Stage]:
        stages: list[Stage] = []
        probe = probe_of(plan, from_bias=variant == "from bias")
        for level, _, roundings in reversed(list(groups_by_level(plan, self.n))):
            count = roundings - (last_is_cast and level is plan[-1])
            start = self._bias if variant == "from bias" and not stages else 0.0
            error, peak = self._level(level, roundings, count, start)
            if not stages and probe in self._coherence and count:
                reach = np.maximum(self._rows.reach(self.n, probe.span), self._floor(level)) + start
                bias = self._coherence[probe] * self.n * probe.format.unit_roundoff * reach
                error += Error(bias_radius=np.minimum(bias, math.sqrt(self.n) * self._rows.root))
            stages.append(Stage(level, roundings, error, peak))
        return stages

    def _floor(self, level: Level) -> float:
        return level.format.smallest_normal / self.unit

    def _level(self, level: Level, roundings: int, count: int, start: Any) -> tuple[Error, Array]:
        """`count` of the level's roundings: their error, and the size of what they round."""
        rows, n, u = self._rows, self.n, level.format.unit_roundoff
        parts, share, groups = (
            math.ceil(level.span / level.part),
            min(level.span / n, 1),
            n / level.span,
        )
        # The mean of x and of x^2 over the partial sums, each holding the share x of the terms.
        first = share if parts <= 2 else share * (parts + 2) / (2 * parts)
        second = share**2 if parts <= 2 else first**2 + (share * (parts - 2) / parts) ** 2 / 12
        spread = rows.scatter**2
        # Within a group, one large term may come first, so the whole group's spread counts.
        shuffled = spread * (first - second if share == 1 else share)
        clumped = np.minimum(
            rows.clumping * spread * n * second, 2 * (rows.wander + rows.scatter) ** 2
        )
        # A sorted row's running sum climbs by sqrt(12) times its root mean square in each length.
        ordered = rows.wander * min(math.sqrt(12 * second), 1 if share == 1 else 2)
        ordered = ordered if share == 1 else np.maximum(ordered, np.sqrt(clumped))
        size = np.sqrt(self.total**2 * second + shuffled) + ordered + start
        size = np.maximum(size, self._floor(level) * (rows.root > 0))

        # Errors are uniform within u * size. Like operands make ties, which add half as much again.
        strength = count * u * u / 3 * (1.5 if parts <= 4 else 1)
        strength *= 2 if level.rounding == "stochastic" else 1
        # The squared partial sums vary with their leading shape, whose eigenvalue is spread / pi^2.
        leading = spread * (1 if share == 1 else 4 * share * share) / np.pi**2
        varying = shuffled + self.total**2 * second / 2 * (parts > 2)
        bound = u * count * (np.maximum(np.sqrt(n * share * share * self.squares), size) + start)
        error = Error(
            variance=strength * size**2,
            fourth=3 * strength**2 * 2 * leading * varying * (shuffled > 0),
            cap=bound * (1 if level.rounding == "nearest" else 2),
        )
        if level.rounding == "truncate":
            # Each sum loses half an ULP on average, toward zero; equal terms may lose a whole one.
            lost = count * u * self.total * first * (1 + self.alike) / 2
            wandering = (count * u) ** 2 * spread / (12 if share == 1 else 3 * groups**2)
            error += Error(-lost, lost + count * u * (ordered + start), wandering, cap=bound)
        elif level.rounding == "nearest" and level.source is not None:
            # Parts that differ by less than an ULP repeat their error.
            steps = math.sqrt(level.part / n) / (2 * u * share * np.maximum(rows.steadiness, 1e-9))
            most = count * np.minimum(u * size, self.total * level.part / n)
            error += Error(bias_radius=repeats(steps, 1.0) * most)
        if level.core is not None:
            # Each product is cut at the last kept bit of the largest product, or of the running
            # sum.
            lifted = level.core.width * aligned_squares(self._subnormals, self.squares)
            largest, fused = level.core.width * self.squares + lifted, level.core.design == "fused"
            cut = level.core.aligned.eps**2 * (n * size**2 * fused + largest) / 3
            # Terms of one sign all lose. The running sum's share of that is measured by the probe.
            one_sided = self.total / (np.sqrt(self.squares) + 1e-300)
            lost = level.core.aligned.unit_roundoff * np.sqrt(lifted) * one_sided
            guard = count * u * size * 2.0**-GUARD_BITS * (level.core.design == "products first")
            error += Error(bias_radius=lost + guard, variance=cut, cap=np.sqrt(3 * n * cut))
        return error, np.maximum(self.total * share, size)

    def input_error(self, actual: Sequence[View], expected: Sequence[View]) -> Error:
        pairs = list(zip(actual, expected, strict=True))
        return shifted_sum(self._shifts, pairs, self.total, self.squares, self.n)
