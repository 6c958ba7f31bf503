"""The engine's sums of products, for operands that are codes times scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Array, Format, fp32
from tolmodel.model import sampling
from tolmodel.model.errors.cumulants import Error, envelope
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.quantized.fidelity import ProductBlocks
from tolmodel.model.sums.base import Stage, Sums, View
from tolmodel.model.sums.comparison import Side
from tolmodel.model.sums.random_sums import RandomSums
from tolmodel.model.sums.summation_trees import Level, Plan, plans

# Two scales and two products with them, or the two operands read back and their scales.
_SCALE_ROUNDINGS = 4
# Moving a rising sum along its binades changes its error by at most this: the integral of ULP^2
# up to a sum S runs from S^3 / 7 to 0.2016 S^3. Its last step weighs a further 2 / steps.
_PHASE = 1.19
# How many of the engine's scenarios, neighbours in their total, are mixed into one.
_MIXED = 64


@dataclass(frozen=True)
class ScaledSide(Side):
    """`dtypes` hold the operands as they read back; a matrix unit sees them as `multiplied`."""

    multiplied: Format = fp32
    # For each operand, the 16-bit format that it may be read back into before it is multiplied.
    dequantized: tuple[Format | None, ...] = (None, None)

    def views(self, stored: Sequence[Format]) -> list[list[View]]:
        plain = super().views(stored)
        more: list[View] = [((fmt, "nearest"),) if fmt else () for fmt in self.dequantized]
        rounded = [[a + b for a, b in zip(views, more, strict=True)] for views in plain]
        return plain + rounded * any(more)

    def plans(self, n: int) -> list[Plan]:
        return plans(self.kernel, n, self.multiplied)

    @property
    def sum_is_result(self) -> bool:
        return False


class ScaledSums(Sums):
    """`inner`, with what scales add. `quantization` is the error against unquantised operands."""

    def __init__(self, inner: Sums, *, float_scales: bool) -> None:
        self._inner, self._float_scales = inner, float_scales
        self.quantization = Error()
        # What else each side's sum may err by.
        self.further: Error | None = None
        self.dequantized: Format | None = None
        self._ratio: Any = 1.0
        self.n, self.unit, self.magnitude = inner.n, inner.unit, inner.magnitude
        self.weight, self.total, self.value = inner.weight, inner.total, inner.value
        self.typical_term, self.alike = inner.typical_term, inner.alike
        self.squares, self.halves, self.one_term = inner.squares, inner.halves, inner.one_term

    def _error(self, error: Error) -> Error:
        return error

    def _mean(self, field: Any) -> Any:
        return field

    def tie_chance(self, kernel: Kernel) -> Any:
        return self._mean(self._inner.tie_chance(kernel))

    def stages(self, plan: Plan, *, last_is_cast: bool, variant: str = "forward") -> list[Stage]:
        inner, stages = self._inner, []
        # Codes add up in other binades than their values do. Given sums assume the worst anyway,
        # and sums about zero meet every binade.
        shifted = self._float_scales and isinstance(inner, RandomSums) and inner.terms.mean
        for stage in inner.stages(plan, last_is_cast=last_is_cast, variant=variant):
            factor = min(_PHASE + 2 * stage.level.part / stage.level.span, 2) if shifted else 1
            error = self._error(stage.error.scaled(factor))
            stages.append(replace(stage, error=error, peak=self._mean(stage.peak) * self._ratio))
        if self._float_scales:
            u, size = fp32.unit_roundoff, np.abs(self.total)
            variance, cap = u * u * self.squares, 2 * u * np.sqrt(self.n * self.squares)
            error = Error(bias_radius=_SCALE_ROUNDINGS * u * size, variance=variance, cap=cap)
            stages.append(Stage(Level(self.n, self.n, fp32), _SCALE_ROUNDINGS, error, size))
        if self.further:
            stages[-1] = replace(stages[-1], error=stages[-1].error + self.further)
        return stages

    def input_error(self, actual: Sequence[View], expected: Sequence[View]) -> Error:
        size, inner = np.abs(self.total), self._inner
        # A weight-only kernel may round the weights that it reads back, or its sum before scaling.
        u = self.dequantized.unit_roundoff if self.dequantized else 0.0
        variance = u * u * np.maximum(size * size, self.squares * (not any(expected))) / 3
        rounded = Error(variance=variance, cap=u * np.maximum(size, np.sqrt(self.n * self.squares)))
        if not any(expected):
            return self.quantization + rounded
        # Equal codes round alike, which adds up where the terms have a mean. So they do for a
        # reference in a narrow format.
        drift = abs(inner.terms.mean) * self.n if isinstance(inner, RandomSums) else 0.0
        alike = 2 * min(view[-1][0].unit_roundoff for view in expected) * self._float_scales
        error = inner.input_error(actual, expected) + Error(bias_radius=alike * size + u * drift)
        return envelope(error, rounded) if u else error


def measured(sums: Sums, errors: SampledErrors) -> Error:
    """Errors of given tensors that are known one by one, as the worst for each of their sums."""
    sizes, kind = np.unique(sums.value, return_inverse=True)
    place = np.searchsorted(sizes, errors.expected / sums.unit, "right") - 1
    worst = np.zeros(len(sizes))
    np.maximum.at(worst, np.maximum(place, 0), errors.difference / sums.unit)
    return Error(bias_radius=worst[kind])


@dataclass(frozen=True)
class Measured:
    """The known errors of a result: the largest, its NMSE, and its mean error.

    `spread` is the root mean square of the true results over their mean magnitude.
    """

    errors: SampledErrors
    nmse: float
    mean_error: float
    spread: float


class MeasuredSums(ScaledSums):
    """Given tensors against their unquantised product."""

    def __init__(self, inner: Sums, known: Measured, float_scales: bool) -> None:
        super().__init__(inner, float_scales=float_scales)
        self.quantization, self.known = measured(inner, known.errors), known


class SimulatedSums(ScaledSums):
    """Drawn operands against their unquantised product, in the scenarios of their blocks.

    Each takes its accumulation error from the engine's scenarios that have about its total.
    """

    def __init__(self, inner: Sums, blocks: ProductBlocks, float_scales: bool, bias: Any) -> None:
        super().__init__(inner, float_scales=float_scales)
        self.weight, self.total, self.quantization = blocks.scenarios(self.unit)
        count = len(self.weight)
        added = bias.at_score(ndtri(sampling.even(count, 1))) / self.unit if bias else 0.0
        # The engine wants the sum of the rounded terms, and takes their bias out again.
        self.value = self.total + added + self.quantization.bias
        self._group = np.argsort(np.argsort(inner.total)) // _MIXED
        firsts = np.sort(inner.total)[::_MIXED]
        self._rows = np.maximum(np.searchsorted(firsts, self.total, "right") - 1, 0)
        self.magnitude = float(self.weight @ np.abs(self.total + added))
        # Errors follow the size of the sum from the engine's scenarios to these.
        theirs = self._mean(np.abs(inner.total)) + inner.magnitude
        self._ratio = (np.abs(self.total) + self.magnitude) / np.maximum(theirs, 1e-300)
        self.squares, self.halves = (
            self._mean(field) * self._ratio**2 for field in (inner.squares, inner.halves)
        )
        self.one_term = np.resize(inner.one_term, count)

    def _mean(self, field: Any) -> Array:
        weight = self._inner.weight + 1e-300
        means = np.bincount(self._group, weight * field) / np.bincount(self._group, weight)
        return means[self._rows]

    def _error(self, error: Error) -> Error:
        mixed = replace(error, cap=0.0).map(self._mean)
        unsteady = np.maximum(self._mean(np.square(error.variance)) - mixed.variance**2, 0)
        return replace(mixed, fourth=mixed.fourth + 3 * unsteady, cap=1e100).scaled(self._ratio)
