"""The error of one addition.

A partial sum lies on its own grid, so adding x errs as rounding x onto the result's grid does.
Its cumulants for each grid, taken from the distribution of x, hold swamping, constants, ties and
exact sums together.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from tolmodel.formats import Array, Rounding
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.sums.terms import Terms

# "truncate" cuts the term toward zero, as a tensor core does. A truncated *sum* moves the term
# down when the sum is positive and up when it is negative.
Direction = Rounding | Literal["down", "up"]


class Added(NamedTuple):
    error: Error
    # The chance that the term is off the grid, and the error's regression on the term.
    inexact: Array
    slope: Array


class GridErrors:
    """The error of rounding one term onto each grid, worked out when first needed."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._row, self._columns = cache(self._on_grid), cache(self._stacked)

    def on(self, step: Array, direction: Direction = "nearest") -> Added:
        """`step` holds the grids' spacings, all powers of two."""
        table, index = self._table(step, direction)
        bias, variance, third, fourth, cap, inexact, slope = table.take(index, 1)
        return Added(Error(bias, 0.0, variance, third, fourth, cap), inexact, slope)

    def inexact(self, step: Array, count: Any) -> Array:
        """The chance that some of `count` terms is off the grid."""
        table, index = self._table(step, "nearest")
        exact = np.log1p(-np.minimum(table[5], 1 - 1e-12))
        return (
            -np.expm1(count * exact[index]) if np.ndim(count) else -np.expm1(count * exact)[index]
        )

    def _table(self, step: Array, direction: Direction) -> tuple[Array, Any]:
        """A column for each grid from the finest of these to the coarsest, and each one's place."""
        index = step.view(np.int64) >> 52
        low, high = int(index.min()), int(index.max())
        return self._columns(low, high, direction), index - low

    def _stacked(self, low: int, high: int, direction: Direction) -> Array:
        return np.transpose(
            [self._row(2.0 ** (i - 1023), direction) for i in range(low, high + 1)]
        ).copy()

    def _on_grid(self, step: float, direction: Direction) -> tuple[float, ...]:
        terms, mass = self.terms, self.terms.mass
        x = terms.value / step
        nearest = np.rint(x)
        inexact = float(mass @ (nearest != x))
        second: Any
        third: Any
        fourth: Any
        slope: Any
        if direction == "stochastic":
            up = x - np.floor(x)
            spread = up * (1 - up)
            second, third = mass @ spread, mass @ (spread * (1 - 2 * up))
            mean, fourth, cap, slope = 0.0, mass @ (spread * (1 - 3 * spread)), 1.0, 0.0
        else:
            error = (nearest if direction == "nearest" else _ROUNDERS[direction](x)) - x
            mean = float(mass @ error)
            error = error - mean
            square = error * error
            second, third, fourth = mass @ square, mass @ (square * error), mass @ (square * square)
            if direction == "nearest":
                mean = self._mean_to_nearest(x, nearest, step)
            cap = float(np.abs(error).max()) if second else 0.0
            centred = terms.value - terms.mean
            variance = mass @ (centred * centred)
            slope = step * (mass @ (error * centred)) / variance if variance else 0.0
        excess = max(fourth - 3 * second * second, 0.0)
        scaled = (mean * step, second * step**2, third * step**3, excess * step**4, cap * step)
        return (*scaled, inexact, slope)

    def _mean_to_nearest(self, x: Array, nearest: Array, step: float) -> float:
        """This mean is far smaller than a sample's noise, yet n times it can be the whole error."""
        terms = self.terms
        if terms.listed:
            # Ties go to the even sum, so the sum's parity decides them: a chain of two states.
            error = nearest - x
            tie = np.abs(error) == 0.5
            ties = terms.mass @ tie
            flips = terms.mass @ (~tie & (np.rint(nearest / 2) * 2 != nearest))
            evenness = ties / (ties + 2 * flips) if ties else 0.0
            return float(terms.mass @ np.where(tie, evenness * error, error))
        # The error is a sawtooth with the integral -e^2 / 2, so its mean over a cell is exact.
        low, high = terms.low / step, terms.high / step
        first, last = np.rint(low) - low, np.rint(high) - high
        width = high - low
        means = np.divide((first - last) * (first + last), 2 * width, first.copy(), where=width > 0)
        return float(terms.mass @ means)


_ROUNDERS = {"truncate": np.trunc, "down": np.floor, "up": np.ceil}


def regridding(value: Array, step: Array, lattice: Any, rounding: Rounding, chance: Any) -> Error:
    """The error of moving a value from a finer lattice onto the grid of spacing `step`.

    Its last bits are taken as uniform, except that they are nonzero with at most `chance`.
    A lattice of half a step makes every inexact case a tie.
    """
    ratio = np.minimum(lattice / step, 1)
    inexact = np.minimum(chance, 1 - ratio)
    if not inexact.any():
        return Error()
    square, bias = step * step, 0.0
    # The second moment of an inexact case, and the fourth over its square (as for a uniform one).
    if rounding == "nearest":
        second, kurtosis = square * (1 + 2 * ratio * ratio) / (12 * np.maximum(1 - ratio, 0.5)), 1.8
    elif rounding == "stochastic":
        second, kurtosis = square * (1 + ratio) / 6, 2.4
    else:
        second, kurtosis = square * (2 - ratio) / 6, 1.8
        bias = -np.sign(value) * inexact * step / 2
    variance = inexact * second
    fourth = np.maximum(kurtosis * second - 3 * variance, 0) * variance
    cap = (inexact > 0) * (step / 2 if rounding == "nearest" else step - np.abs(bias))
    return Error(bias, 0.0, variance - bias * bias, 0.0, fourth, cap)
