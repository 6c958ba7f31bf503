"""A mean of stochastic roundings as a whole: its draws, sum, last cast and reference."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, Format, fp32
from tolmodel.model.stochastic.binomial import MeanOfDraws, worst_difference, worst_errors
from tolmodel.model.stochastic.casting import ASSERTION_MARGIN, chance_error
from tolmodel.model.stochastic.draw_sum import mean_rounding
from tolmodel.model.stochastic.grid_positions import Cells, run_starts

# The share of an element's failure rate that may go to bounding entries too light to matter.
_NEGLIGIBLE = 1e-2
# Below this many draws, the chance of failing is a visible staircase in the value.
FEW_DRAWS = 64


def averaging_kernels(problem: Problem) -> list[Kernel]:
    """The kernel under test, and the reference too where that is a mean of its own draws."""
    reference = problem.reference
    other = reference.kernel if reference.kind in ("kernel", "other") else None
    return [problem.kernel, *filter(None, [other])]


def rounded_input(problem: Problem) -> Format | None:
    """The narrow format that the inputs are cast to, where that is the reference."""
    fmt = problem.reference.format
    narrow = fmt is not None and not fmt.holds(fp32)
    return fmt if narrow and problem.reference.kind in ("rounded", "dtype") else None


def input_limit(problem: Problem) -> float:
    """The largest magnitude whose draws, their sum and their mean are sure to be finite."""
    kernels = averaging_kernels(problem)
    limits = [min(k.out_dtype.max, k.accum_dtype.max / problem["n"]) for k in kernels]
    return float(problem.dtype.round(min(problem.dtype.max, *limits), "truncate"))


def mean_of_draws(problem: Problem, cells: Cells) -> MeanOfDraws:
    """The error of a mean of independent draws, with its other roundings at their worst."""
    n, fmt, kernels = problem["n"], problem.dtype, averaging_kernels(problem)
    shift, spread = np.zeros((2, len(cells.step)))
    casts = [rounded_input(problem)]
    for kernel in kernels:
        shift += mean_rounding(kernel, n, cells.top, cells.step)
        if not kernel.out_dtype.holds(fmt if n == 1 else kernel.accum_dtype):
            casts.append(kernel.out_dtype)
    # A value on the grid has nothing above it, while a run's values stay below its top.
    highest = np.where(cells.high > 0, np.nextafter(cells.top, 0), cells.top)
    for cast in filter(None, casts):
        landing = np.where(shift > cells.step / 4, cells.top + shift, highest)
        spread += np.minimum(cast.spacing(landing) / 2, cells.top + shift)

    paired = len(kernels) == 2
    # With few draws the chance of failing jumps from cell to cell, so a run's middle misleads.
    cell = cells.first_cell if paired or casts[0] or n < FEW_DRAWS else cells.cell
    expected = (cell + cells.position) * cells.step
    # Cast back to dtype, a mean that moves under a quarter step is one of the two neighbours.
    neighbours = all(k.out_dtype == fmt for k in kernels) and np.all(shift < cells.step / 4)
    if paired or (casts[0] and neighbours):
        expected = np.maximum(cell * cells.step - (0 if neighbours else shift + spread), 0)
    elif casts[0]:
        expected = np.maximum(expected - casts[0].spacing(highest) / 2, 0)
    return MeanOfDraws(
        cells,
        n,
        expected,
        # Two means of the same value share this bias.
        bias_radius=chance_error(cells, None if paired else problem["random_bits"]),
        shift=shift / cells.step,
        spread=spread / cells.step,
        cap=1.0 if neighbours else math.inf,
        paired=paired,
        negligible=_NEGLIGIBLE * problem.element_rate,
    )


@dataclass(frozen=True, eq=False)
class WorstValues:
    """The candidates for the worst input: what each errs by at the promised rate, beside its size.

    The `normal` ones lie in one binade and stand for all above it, the highest being `reach` times
    larger. The others lie below it. `draws` is the largest error of the draws alone, in steps.
    """

    error: Array
    expected: Array
    normal: NDArray[np.bool_]
    reach: float
    draws: float

    @property
    def rtol(self) -> float:
        with np.errstate(divide="ignore"):
            return float(np.max(self.error[self.normal] / self.expected[self.normal]))

    def atol(self, rtol: float) -> float:
        return float(np.max((self.error - rtol * self.expected)[~self.normal], initial=0.0))

    def pass_with(self, atol: float, rtol: float) -> bool:
        room = np.where(self.normal, atol / self.reach, atol)
        return bool(np.all(self.error <= room + rtol * self.expected))


def worst_values(problem: Problem) -> WorstValues:
    """The error that each candidate input reaches at one element's rate: binomial quantiles."""
    fmt, n, rate = problem.dtype, problem["n"], problem.element_rate
    formats = [f for k in averaging_kernels(problem) for f in (k.accum_dtype, k.out_dtype)]
    binade = max(f.smallest_normal for f in (fmt, *formats))
    # Far below every other format's smallest step, all values err alike.
    lowest = min(max(f.smallest_subnormal for f in formats) / 4, binade)
    subnormals = fmt.smallest_subnormal * np.append(0, 2.0 ** np.arange(fmt.precision))
    edges = np.unique(np.append(subnormals, run_starts(fmt, lowest, binade)))
    start, top = edges[:-1], edges[1:]
    step, ones = fmt.spacing(start), np.ones_like(start)
    # Each run is judged by its first cell, where the band is narrowest, and its top's roundings.
    dist = mean_of_draws(problem, Cells(ones, step, start / step, 0 * ones, ones, top))
    q: Array
    if dist.paired:
        q, draws = np.zeros(1), np.array([worst_difference(n, rate)])
    else:
        q, draws = worst_errors(n, rate)
    bias = np.minimum(dist.bias_radius, q[:, None])
    error = (draws[:, None] + bias + dist.shift + dist.spread) * ASSERTION_MARGIN**2
    exact = not dist.paired and rounded_input(problem) is None
    expected = start + (q[:, None] - bias) * step if exact else np.minimum(dist.expected, start)
    return WorstValues(
        np.minimum(error, dist.cap) * step,
        np.broadcast_to(expected, error.shape),
        np.broadcast_to(start >= binade, error.shape),
        max(input_limit(problem) / binade / 2, 1.0),
        float(draws.max()),
    )
