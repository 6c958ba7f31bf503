"""The exact distribution of one cast."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tolmodel.formats import Array, Format, Rounding, fp32
from tolmodel.model.stochastic.grid_positions import Cells

# An assertion in float32 rounds rtol, its product, the sum with atol and the difference.
ASSERTION_MARGIN = (1 + fp32.unit_roundoff) ** 4
# Faults are simulated on this many elements, which resolves a chance of 1e-5 for each.
FAULT_SAMPLES = 2**17


def overflow_limit(fmt: Format, rounding: Rounding) -> float:
    """The largest magnitude that is sure to round to a finite value."""
    reach = {"nearest": 0.5, "truncate": 1.0, "stochastic": 0.0, "floor": 0.0}[rounding]
    if not reach or fmt.holds(fp32):
        return fmt.max
    return float(np.nextafter(fmt.max + reach * fmt.spacing(fmt.max), 0))


def chance_error(cells: Cells, random_bits: int | None) -> Array:
    """How far the chance of rounding up may be from q, for each entry.

    r random bits give a multiple of 2^-r, next below or above q as the kernel has it. That is q
    itself where float32 has no more bits than r to lose.
    """
    if random_bits is None:
        return np.zeros_like(cells.step)
    grain = 2.0**-random_bits
    rest = cells.low % grain
    known = np.where(rest > 0, np.maximum(rest, grain - rest), 0.0)
    unknown = np.where(fp32.spacing(cells.magnitude) / cells.step < grain, grain, 0.0)
    return np.where(cells.low == cells.high, known, unknown)


@dataclass(frozen=True, eq=False)
class CastErrors:
    """A cast compared with its input (`reference` is None), or with another cast of it.

    Within a piece of a cell each outcome fails on an interval of q, found in closed form.
    """

    cells: Cells
    rounding: Rounding
    reference: Rounding | None
    random_bits: int | None = None

    @cached_property
    def mean_magnitude(self) -> float:
        return self.cells.mean(self.cells.magnitude)

    def failure_rate(self, atol: float, rtol: float) -> float:
        cells = self.cells
        rate = self._rate_at(cells.cell - cells.half_run, atol, rtol)
        if self.reference is None:
            # The chance is convex along a run: its middle says too little, and its ends enough.
            rate = (rate + self._rate_at(cells.cell + cells.half_run, atol, rtol)) / 2
        return min(rate + cells.lost, 1.0)

    def _rate_at(self, cell: Array, atol: float, rtol: float) -> float:
        """The rate if each run lay in this one of its cells."""
        cells = self.cells
        if self.reference is None:
            atol, rtol = atol / ASSERTION_MARGIN, rtol / ASSERTION_MARGIN
        with np.errstate(over="ignore"):
            allowed = np.minimum(atol / cells.step + rtol * cell, 2.0)
        if self.reference is None:
            # Down fails where q > allowed + rtol q, and up where 1 - q > allowed + rtol q.
            start = allowed / (1 - rtol) if rtol < 1 else np.full_like(allowed, np.inf)
            stop = (1 - allowed) / (1 + rtol)
            down_from, up_to = (np.clip(q, cells.low, cells.high) for q in (start, stop))
            width = cells.high - cells.low
            spread = np.where(width > 0, width, 1)
            down = np.where(width > 0, (cells.high - down_from) / spread, cells.low > start)
            up = np.where(width > 0, (up_to - cells.low) / spread, cells.low < stop)
            chances = down * self._chances(self.rounding, (down_from + cells.high) / 2)[0]
            chances += up * self._chances(self.rounding, (cells.low + up_to) / 2)[1]
        else:
            down, up = self._chances(self.rounding, cells.position)
            other_down, other_up = self._chances(self.reference, cells.position)
            chances = up * other_down * (allowed < 1) + down * other_up * (allowed + rtol < 1)
        return float(cells.weight @ chances)

    def _chances(self, rounding: Rounding, q: Array) -> tuple[Array, Array]:
        """The chances of rounding toward zero and away from it, each on the high side."""
        if rounding == "stochastic":
            return np.minimum(1 - q + self._chance_error, 1), np.minimum(q + self._chance_error, 1)
        if rounding == "floor":
            # The way depends on the sign, which cells do not keep: each may go either way.
            return np.ones_like(q), np.where(q > 0, 1.0, 0.0)
        # A tie is counted both ways, as an entry may stand for odd and even cells.
        half = 0.5 if rounding == "nearest" else np.inf
        return np.where(q <= half, 1.0, 0.0), np.where(q >= half, 1.0, 0.0)

    @cached_property
    def _chance_error(self) -> Array:
        return chance_error(self.cells, self.random_bits)
