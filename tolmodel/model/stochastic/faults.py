"""Faulty means of stochastic roundings, simulated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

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


@dataclass(frozen=True)
class FewBits:
    """Stochastic rounding with fewer random bits than `described`. As one fault, it has one bit."""

    with_bits: Callable[[int], SampledErrors]
    described: int

    @property
    def mean_magnitude(self) -> float:
        return self.with_bits(1).mean_magnitude

    def failure_rate(self, atol: float, rtol: float) -> float:
        return self.with_bits(1).failure_rate(atol, rtol)


def cast_with_few_bits(x: Array, expected: Array, fmt: Format, described: int | None) -> FewBits:
    down, step = fmt.round(x, "truncate"), np.copysign(fmt.spacing(x), x)

    def errors(bits: int) -> SampledErrors:
        noise = np.random.default_rng(bits).integers(2**bits, size=len(x)) / 2**bits
        return SampledErrors.even(
            down + step * ((x - down) / step + noise >= 1) - expected, expected
        )

    return FewBits(cache(errors), described or fp32.precision)


def draw_faults(problem: Problem, cells: Cells) -> dict[str, ErrorDistribution]:
    """Each fault's errors, from binomial counts drawn for a sample of the inputs."""
    fmt, n, kernel = problem.dtype, problem["n"], problem.kernel
    rng = np.random.default_rng(0)
    x = cells.sample(FAULT_SAMPLES, rng)
    down, step = fmt.round(x, "truncate"), fmt.spacing(x)
    position, bits = (x - down) / step, problem["random_bits"]

    def cut(kept: int | None) -> Array:
        return np.floor(position * 2.0**kept) / 2.0**kept if kept else position

    def mean(up: Array, source: np.random.Generator = rng) -> Array:
        return down + step * source.binomial(n, up) / n

    chance = cut(bits)

    expected = x
    if cast := rounded_input(problem):
        expected = cast.round(x)
    for other in averaging_kernels(problem)[1:]:
        expected = other.out_dtype.round(mean(chance))

    def dist(actual: Array, every: int = 1) -> SampledErrors:
        return SampledErrors.even(
            kernel.out_dtype.round(actual) - expected[::every], expected[::every]
        )

    faults: dict[str, ErrorDistribution] = {
        "zeros": dist(0 * x),
        "gain": dist(GAIN * mean(chance)),
        "few_random_bits": FewBits(
            cache(lambda few: dist(mean(cut(few), np.random.default_rng(few)))),
            bits or fp32.precision,
        ),
    }
    if n > 1 and not fmt.holds(kernel.accum_dtype) and not fmt.holds(fp32):
        # By 4 / eps draws, each is under half a step of the sum, which has stalled.
        draws = min(n, int(4 / fmt.eps))
        every = max(draws * FAULT_SAMPLES // _NARROW_DRAWS, 1)
        total = _narrow_sum(fmt, draws, down[::every], chance[::every], rng)
        faults["narrow_accumulator"] = dist(total / n, every)
    if bits == 1:
        del faults["few_random_bits"]
    return faults | {"truncation": dist(down), "nearest": dist(fmt.round(x))}


def _narrow_sum(fmt: Format, n: int, down: Array, chance: Array, rng: np.random.Generator) -> Array:
    total, step = np.zeros_like(down), fmt.spacing(down)
    for _ in range(n):
        total = fmt.round(total + down + step * (rng.random(down.shape) < chance))
    return total
