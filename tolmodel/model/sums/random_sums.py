"""Sums whose terms, or the factors of whose terms, are drawn from distributions."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.describe.kernel import Kernel
from tolmodel.errors import NoUsefulTolerance
from tolmodel.formats import Array, Format
from tolmodel.model import sampling
from tolmodel.model.allowances import RESOLUTION
from tolmodel.model.errors.cumulants import Error, envelope
from tolmodel.model.errors.one_rounding import EVEN_KURTOSIS
from tolmodel.model.numerics import power_below
from tolmodel.model.sums.accumulation import Accumulation
from tolmodel.model.sums.base import Stage, Sums, View, seen_as
from tolmodel.model.sums.equal_terms import constant_errors, is_deterministic
from tolmodel.model.sums.partial_sums import PartialSums
from tolmodel.model.sums.running_sums import weighted_paths
from tolmodel.model.sums.summation_trees import Plan
from tolmodel.model.sums.terms import alignment, operand_terms, product_terms

Operand = tuple[Distribution, Format]

# Results within _NEAR deviations of zero lend their errors to those within _CLOSE, which are
# spread over this many binades; the last of these counts as zero.
_NEAR, _CLOSE, _BINADES, _TOP = 1 / 2, 1 / 16, 12, 2
_COPIES, _OPERAND_POINTS = 1024, 16384


def check_range(operand: Operand, draws: int, rate: float, name: str = "an input") -> None:
    """Refuse inputs of which one in `draws` overflows its format more often than `rate`."""
    distribution, fmt = operand
    limit = fmt.max + float(fmt.spacing(fmt.max)) / 2
    if (chance := min(draws * float(distribution.beyond(limit)), 1)) > rate:
        raise NoUsefulTolerance(
            f"{name} from {distribution} overflows {fmt} (largest value {fmt.max:g}) with chance "
            f"{chance:.2g} for each result, more than the flake rate allows. "
            "Scale the inputs down, or use a format with more range."
        )


class RandomSums(Sums):
    """Importance-sampled paths, with extra scenarios close to zero, where only atol protects."""

    def __init__(
        self,
        operands: Sequence[Operand],
        n: int,
        plans: Sequence[Plan],
        bias: Operand | None = None,
    ) -> None:
        self.operands, self.n = operands, n
        self._accumulation = _accumulation(tuple(operands))
        self._partial, self.terms = self._accumulation.sums, self._accumulation.terms
        self.unit, self.typical_term = self._accumulation.unit, self.terms.typical
        if not math.isfinite(self.terms.largest * self.unit * n):
            raise NoUsefulTolerance("the sum overflows float64. Scale the inputs down.")
        self._paths = paths = weighted_paths(self._partial, n, plans, bias is not None)
        self._stages: dict[tuple[Plan, bool, str], list[Stage]] = {}

        total, weight = paths.sums[-1], paths.weight
        self._bias: Any = 0.0
        if bias is not None:
            # Twice as wide as it really is, to reach the bias's own tail.
            z = 2 * ndtri(sampling.even(len(weight), 5))
            self._bias = operand_terms(*bias).at_score(z) / self.unit
            weight = weight * np.exp(-3 * z * z / 8)
            weight /= weight.sum()
        value = total + self._bias
        self.magnitude = float(weight @ np.abs(value))
        signed = self.terms.low.min() < 0 < self.terms.high.max() or bias is not None
        spread = self._partial.spread(n) if signed else 0.0
        self._rows, self.weight, self.value = _closer_to_zero(weight, value, spread)
        self.total = self.value - self._pick(self._bias)

        lengths, half = np.diff(paths.knots), paths.at(n / 2)
        # Terms too large to be expected in a sum are the paths' jumps, and are left out here.
        usual = np.minimum(
            np.abs(self.terms.value - self.terms.mean), self.terms.size_exceeded(1 / (16 * n))
        )
        second, fourth = self.terms.mass @ usual**2, self.terms.mass @ usual**4
        within = (n - len(lengths)) * second
        self._squares_variance = (n - len(lengths)) * max(fourth - second**2, 0)
        between = (1 / lengths) @ np.diff(paths.sums, axis=0) ** 2
        self.squares = self._pick(between + within + paths.jump**2 * (n > len(lengths)))
        self.halves = self._pick(half**2 + (total - half) ** 2)
        self.one_term = self.terms.at_score(ndtri(sampling.even(len(self.weight), 6)))
        self.alike = self.terms.deviation < abs(self.terms.mean) * operands[0][1].eps * 4

    def _pick(self, field: Any) -> Any:
        return field[self._rows] if np.ndim(field) else field

    def stages(self, plan: Plan, *, last_is_cast: bool, variant: str = "forward") -> list[Stage]:
        key = (plan, last_is_cast, variant)
        if key not in self._stages:
            paths = self._paths.reversed() if variant == "reversed" else self._paths
            start = self._bias if variant == "from bias" else 0.0
            stages = self._accumulation.stages(plan, paths, last_is_cast=last_is_cast, start=start)
            stages = [replace(stage, error=_widened(stage.error)) for stage in stages]
            if plan and not self.terms.deviation and not np.any(start) and is_deterministic(plan):
                term = self.terms.mean * self.unit
                errors = constant_errors(term, self.n, plan, last_is_cast=last_is_cast)
                exact = envelope(*(Error(bias=error / self.unit) for error in errors))
                stages = [replace(s, error=exact if s is stages[-1] else Error()) for s in stages]
            self._stages[key] = [
                replace(stage, error=stage.error.map(self._pick), peak=self._pick(stage.peak))
                for stage in stages
            ]
        return self._stages[key]

    def tie_chance(self, kernel: Kernel) -> Any:
        step = self._accumulation.spacing(kernel.out_dtype, self.value)
        # Each side of the cell gets half of the ties, and at most half of all sums are ties.
        ties: Any = 1 / 2
        if not kernel.out_dtype.holds(kernel.reduce_dtype) and kernel.partials.holds(
            kernel.reduce_dtype
        ):
            # A sum on a lattice r times finer than the output's is a tie once in r times.
            grids = self._accumulation.grids
            lattices = sum((1 - grids.inexact(step / r, self.n)) / r for r in (4, 16, 64))
            # Each of these lattices also stands for the one twice as coarse, with twice its ties.
            ties = np.minimum(2 * lattices + kernel.reduce_dtype.eps / kernel.out_dtype.eps, ties)
        # Results that hardly vary have no uniform place in their cell.
        return np.where(self._partial.spread(self.n) < step, 1.0, ties / 2)

    def flushed(self, formats: Collection[Format]) -> Error:
        error, factors = Error(), [operand_terms(*operand) for operand in self.operands]
        for place, (source, fmt) in enumerate(self.operands):
            ends = ndtr(source.score([-fmt.smallest_normal, fmt.smallest_normal]))
            if fmt not in formats or not (chance := float(ends[1] - ends[0])):
                continue
            lost = fmt.round(source.at_score(ndtri(ends[0] + chance * sampling.even(256))))
            lost = lost * (np.abs(lost) < fmt.smallest_normal) / self.unit
            other = factors[1 - place]
            m1, m2, m4 = (
                chance * np.mean(lost**p) * (other.mass @ other.value**p) for p in (1, 2, 4)
            )
            # The flushed terms' share of the spread is also their share of the sum's surplus.
            share = min(max(m2 - m1 * m1, 0.0) / (self.terms.deviation**2 or np.inf), 1)
            variance = max(m2 - m1 * m1, 0.0) * (1 - share)
            kept = max(float(self.terms.mass @ self.terms.value**4) - m4, 0.0)
            fourth = max(m4 * (1 - share) ** 4 + kept * share**4 - 3 * variance**2, 0.0)
            most = 2 * np.abs(lost).max() * other.largest + share * self.terms.largest
            each = Error(bias=-m1, variance=variance, fourth=fourth, cap=most)
            error += each.repeated(self.n) + Error(
                bias=share * (self.n * self.terms.mean - self.total)
            )
        return error

    def input_error(self, actual: Sequence[View], expected: Sequence[View]) -> Error:
        shifts = [
            _Shift(operand, *views)
            for operand, *views in zip(self.operands, actual, expected, strict=True)
        ]
        mean_gain = math.prod(1 + shift.mean_gain for shift in shifts) - 1
        gain = math.prod(1 + shift.gain for shift in shifts) - 1
        if not any(expected):
            # The gains are of the unrounded values, and the sums are of the rounded ones.
            mean_gain, gain = mean_gain / (1 + mean_gain), gain / (1 + gain)
        drift = self.n * self.terms.mean
        # What subnormal operands lose, times the other operand, for one term.
        offset = absolute = fourth = most = 0.0
        for shift in shifts:
            others = [other for other in shifts if other is not shift]
            offset += shift.tiny_mean * math.prod(other.mean for other in others) / self.unit
            rms = shift.tiny_rms / self.unit
            square = (rms * math.prod(other.rms for other in others)) ** 2
            absolute += square
            fourth += square**2 * max(EVEN_KURTOSIS * math.prod(o.kurtosis for o in others) - 3, 0)
            most += math.sqrt(3) * rms * math.prod(other.extreme for other in others)
        absolute *= self.n
        relative = sum(shift.variance for shift in shifts)
        largest = sum(shift.largest for shift in shifts)
        return Error(
            bias=mean_gain * drift + gain * (self.total - drift) + self.n * offset,
            bias_radius=sum(shift.bias_radius for shift in shifts) * np.abs(self.total),
            variance=relative * self.squares + absolute,
            fourth=3 * relative**2 * self._squares_variance + self.n * fourth,
            cap=largest * np.sqrt(self.n * self.squares) + self.n * most,
        )


@lru_cache(maxsize=8)
def _accumulation(operands: tuple[Operand, ...]) -> Accumulation:
    """What depends on the terms alone, and so serves every length and kernel."""
    terms = product_terms(*operands) if len(operands) > 1 else operand_terms(*operands[0])
    unit = power_below(terms.typical or 1.0)
    binades = alignment([operand_terms(*x) for x in operands], [fmt for _, fmt in operands])
    return Accumulation(PartialSums(terms.scaled(1 / unit)), unit, binades.scaled(1 / unit))


def _widened(error: Error) -> Error:
    variance = error.variance * (1 + RESOLUTION) ** 2
    return replace(
        error, variance=variance, bias_radius=error.bias_radius + RESOLUTION * np.abs(error.bias)
    )


class _Shift:
    """How one operand differs between two views, relative to its size, from evenly spread draws."""

    def __init__(self, operand: Operand, actual: View, expected: View) -> None:
        distribution, fmt = operand
        z = ndtri(sampling.even(_OPERAND_POINTS // 2))
        x = np.clip(distribution.at_score(np.concatenate([z, -z])), -fmt.max, fmt.max)
        scale = float(np.abs(x).max()) or 1.0
        shift, x = (seen_as(x, actual) - seen_as(x, expected)) / scale, x / scale
        self.mean, self.rms = scale * float(x.mean()), scale * math.sqrt(np.mean(x * x))
        # A subnormal's shift is not in proportion to it.
        tiny = np.abs(x) * scale < fmt.smallest_normal
        self.tiny_mean = scale * float(np.mean(shift * tiny))
        self.tiny_rms = scale * math.sqrt(np.mean(shift * shift * tiny))
        if np.ptp(x):
            # However rare subnormals are, they make up the smallest results of a short sum.
            step = max((one.smallest_subnormal for one, _ in {*actual} ^ {*expected}), default=0)
            self.tiny_rms = max(self.tiny_rms, min(step / math.sqrt(12), self.rms))
        self.kurtosis = float(np.mean(x**4) / (np.mean(x * x) ** 2 or 1.0))
        reach = distribution.at_score([-sampling.REACH, sampling.REACH])
        self.extreme = min(float(np.abs(reach).max()), fmt.max)
        shift, power = shift * ~tiny, float(x @ x) or 1.0
        self.gain = float(shift @ x) / power
        # Where the mean is lost in the spread, its shift says nothing more than the gain does.
        one_sided = abs(x.mean()) > x.std() / 2
        self.mean_gain = float(shift.mean() / x.mean()) if one_sided else self.gain
        rest = shift - self.gain * x
        self.variance = float(rest @ rest) / power
        self.largest = float(np.abs(rest[~tiny] / x[~tiny]).max(initial=0))
        # Three standard errors of the gain, from half as many independent points.
        self.bias_radius = 3 * math.sqrt(2) * float(np.linalg.norm(rest * x)) / power


def _closer_to_zero(weight: Array, value: Array, spread: float) -> tuple[Any, Array, Array]:
    """Rows of the scenarios, with new weights and values, that resolve results close to zero."""
    kept = np.flatnonzero(np.abs(value) >= _CLOSE * spread)
    near = np.flatnonzero(np.abs(value) < _NEAR * spread)
    # They decide atol and need no walk of their own, so each is used several times.
    copies = max(max(len(weight) // 8, _COPIES) // max(len(near), 1), 1)
    # Each goes into the top binades, which hold most of the chance, and again into the rest.
    deep = np.arange(2 * copies * len(near)) % 2
    near, binades = np.repeat(near, 2 * copies), np.where(deep, _BINADES - _TOP, _TOP)
    depth = deep * _TOP + binades * np.repeat(sampling.even(len(near) // 2, 7), 2)
    share = 2**-depth * _CLOSE / _NEAR
    close = np.where(depth < _BINADES - 1, np.copysign(share * _NEAR * spread, value[near]), 0)
    # The last binade also stands for all below it, which weigh as much again.
    near_weight = weight[near] / copies * share * binades * math.log(2) * np.where(close, 1, 2)
    weights = np.concatenate([weight[kept], near_weight])
    return np.concatenate([kept, near]), weights, np.concatenate([value[kept], close])
