"""Faulty means of stochastic roundings, simulated."""

import numpy as np

from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, Format, fp32
from tolmodel.model.analysis import GAIN, ErrorDistribution
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.stochastic.casting import FAULT_SAMPLES
from tolmodel.model.stochastic.draw_mean import averaging_kernels, rounded_input
from tolmodel.model.stochastic.grid_positions import Cells

# A narrow accumulator is run draw by draw, and so on fewer elements: this many draws in all.
_NARROW_DRAWS = 2**21


def draw_faults(problem: Problem, cells: Cells) -> dict[str, ErrorDistribution]:
    """Each fault's errors, from binomial counts drawn for a sample of the inputs."""
    fmt, n, kernel = problem.dtype, problem["n"], problem.kernel
    rng = np.random.default_rng(0)
    x = cells.sample(FAULT_SAMPLES, rng)
    down, step = fmt.round(x, "truncate"), fmt.spacing(x)
    chance = (x - down) / step
    if bits := problem["random_bits"]:
        chance = np.floor(chance * 2.0**bits) / 2.0**bits

    def mean(draws: int) -> Array:
        return (draws * down + step * rng.binomial(draws, chance)) / n

    expected = x
    if cast := rounded_input(problem):
        expected = cast.round(x)
    for other in averaging_kernels(problem)[1:]:
        expected = other.out_dtype.round(mean(n))

    def dist(actual: Array, every: int = 1) -> SampledErrors:
        return SampledErrors.even(
            kernel.out_dtype.round(actual) - expected[::every], expected[::every]
        )

    faults: dict[str, ErrorDistribution] = {
        "zeros": dist(0 * x),
        "gain": dist(GAIN * mean(n)),
        "dropped_term": dist(mean(n - 1)),
    }
    if n > 1 and not fmt.holds(kernel.accum_dtype) and not fmt.holds(fp32):
        # By 4 / eps draws, each is under half a step of the sum, which has stalled.
        draws = min(n, int(4 / fmt.eps))
        every = max(draws * FAULT_SAMPLES // _NARROW_DRAWS, 1)
        total = _narrow_sum(fmt, draws, down[::every], chance[::every], rng)
        faults["narrow_accumulator"] = dist(total / n, every)
    return faults | {"truncation": dist(down), "nearest": dist(fmt.round(x))}


def _narrow_sum(fmt: Format, n: int, down: Array, chance: Array, rng: np.random.Generator) -> Array:
    total, step = np.zeros_like(down), fmt.spacing(down)
    for _ in range(n):
        total = fmt.round(total + down + step * (rng.random(down.shape) < chance))
    return total
