"""Where inputs fall on a format's grid: in which cell, and how far along it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from tolmodel.describe.inputs import Constant, Distribution, Given, Input
from tolmodel.describe.layout import slabs
from tolmodel.errors import NoUsefulTolerance
from tolmodel.formats import Array, Format, as_float64, fp32

# Runs of cells in each binade. They start short, as the first cells have the largest relative step.
_RUNS = 16
# The lowest binades, up to this much of the mass, are moved into the highest of them.
# Relative errors stay the same and atol helps less, so that errs on the safe side.
_LUMPED = 2.0**-5
# The share of an element's failure rate that may go to cutting off a distribution's far tail.
_CUT_OFF = 1e-3
_SCORES = np.arange(-12, 12.1, 0.5)
# Tensors are kept exactly up to this many distinct values.
_DISTINCT = 4096


@dataclass(frozen=True, eq=False)
class Cells:
    """Magnitudes `(cell + q) * step`, for q uniform between `low` and `high`, each with a `weight`.

    One entry may stand for a run of cells, none of which reaches beyond `top`.
    The run's cells lie up to `half_run` on either side of `cell`.
    `lost` is the chance of a value too large for any entry: it counts as a failure.
    """

    weight: Array
    step: Array
    cell: Array
    low: Array
    high: Array
    top: Array
    lost: float = 0.0
    half_run: Array | float = 0.0

    @cached_property
    def position(self) -> Array:
        return (self.low + self.high) / 2

    @cached_property
    def magnitude(self) -> Array:
        return (self.cell + self.position) * self.step

    @cached_property
    def first_cell(self) -> Array:
        """Where a run starts, `cell` being its middle. A band in steps is narrowest there."""
        return np.clip(2 * self.cell + 1 - self.top / self.step, self.cell / 2, self.cell)

    def mean(self, values: Array) -> float:
        return float(self.weight @ values / self.weight.sum())

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Magnitudes in proportion to the weights, none left to chance but its place in a piece."""
        shares = (np.arange(count) + 0.5) / count * self.weight.sum()
        at = np.searchsorted(np.cumsum(self.weight), shares)
        return (np.rint(self.cell[at]) + rng.uniform(self.low[at], self.high[at])) * self.step[at]


def place(
    source: Input, fmt: Format, limit: float, rate: float, pieces: int, resolved: float = math.inf
) -> Cells:
    """The inputs on the grid of `fmt`, with each cell cut into `pieces` (an even number).

    Magnitudes above `limit` overflow, which is refused if it is as likely as `rate`.
    Binades above `resolved` keep their own scale however light they are.
    """
    limit = min(limit, fp32.max)
    if isinstance(source, Given):
        cells, largest = _of_values(source.array, fmt)
    elif isinstance(source, Constant):
        stored = fp32.round(source.value) if abs(source.value) <= fp32.max else source.value
        cells, largest = _of_values(np.array(stored), fmt)
    else:
        if (chance := float(source.beyond(limit))) > rate * (1 - 2 * _CUT_OFF):
            raise NoUsefulTolerance(
                f"{source} overflows: it passes {limit:.4g} with chance {chance:.2g} for each "
                f"element, and {rate:.2g} is allowed. Scale the inputs down or use a wider format."
            )
        return _of_distribution(source, fmt, limit, rate, pieces, resolved)
    if largest > limit:
        raise NoUsefulTolerance(
            f"inputs reach {largest:g}, and anything beyond {limit:g} overflows. "
            "Scale the inputs down or use a wider format."
        )
    return cells


def run_starts(fmt: Format, lowest: float, highest: float) -> Array:
    """Where the runs of cells start, from the binade of `lowest` to just past `highest`."""
    first, last = (math.frexp(max(x, fmt.smallest_normal))[1] - 1 for x in (lowest, highest))
    shares = np.square(np.arange(_RUNS + 1) / _RUNS)
    starts = np.ldexp(1 + shares, np.arange(first, last + 1)[:, None]).ravel()
    return np.unique(_floor(starts, fmt))


def _floor(x: Array, fmt: Format) -> Array:
    step = fmt.spacing(x)
    return np.floor(x / step) * step


def _between(source: Distribution, low: Array, high: Array) -> Array:
    """P(low < |value| <= high), each side taken from its nearer tail so that none cancels."""
    start, stop = source.score(np.stack([low, -high])), source.score(np.stack([high, -low]))
    flip = np.where(start > 0, -1, 1)
    return np.abs(ndtr(flip * stop) - ndtr(flip * start)).sum(axis=0)


def _of_distribution(
    source: Distribution, fmt: Format, limit: float, rate: float, pieces: int, resolved: float
) -> Cells:
    quantiles = np.unique(np.minimum(np.abs(source.at_score(_SCORES)), limit))
    beyond = source.beyond(quantiles)
    highest = quantiles[min(int(np.sum(beyond > rate * _CUT_OFF)), len(quantiles) - 1)]
    # A tail that ends within a cell or two, as a uniform's does, is kept whole.
    if quantiles[-1] <= highest + fmt.spacing(highest):
        highest = quantiles[-1]
    tiny = fmt.smallest_normal
    binades = np.ldexp(1.0, np.arange(fmt.min_exponent, math.frexp(max(highest, tiny))[1]))
    light = binades[(source.beyond(binades) >= 1 - _LUMPED) & (binades <= resolved)]
    lump = max(float(light.max(initial=0.0)) / 2, tiny)

    quantiles = quantiles[(quantiles <= highest) & ((quantiles >= 2 * lump) | (quantiles < tiny))]
    marks = _floor(np.append(quantiles, highest), fmt)
    subnormal = _floor(tiny * np.square(np.arange(_RUNS + 1) / _RUNS), fmt)
    cuts = [run_starts(fmt, lump, highest), subnormal, marks]
    cuts += [marks[[0, -1]] + fmt.spacing(marks[[0, -1]]), np.array([fmt.smallest_subnormal])]
    edges = np.unique(np.concatenate(cuts))
    edges = edges[edges <= marks[-1] + fmt.spacing(marks[-1])]
    start, stop = edges[:-1], edges[1:]
    step = fmt.spacing(start)
    # The stretch from the subnormals up to `lump` is lumped: it gets no entries of its own.
    kept = (start < tiny) | (start >= lump)
    single, run = kept & (stop - start == step), kept & (stop - start > step)
    fractions = np.linspace(0, 1, pieces + 1)

    # A single cell is cut at the quantiles too, and so follows a density of any steepness.
    inner = (start[single, None] + step[single, None] * fractions).ravel()
    points = np.unique(np.concatenate([inner, quantiles, [highest]]))
    left, right = points[:-1], points[1:]
    base = _floor(left, fmt)
    inside = np.isin(base, start[single]) & (right <= highest)
    left, right, base = left[inside], right[inside], base[inside]
    width = fmt.spacing(base)
    below = float(_between(source, np.array(tiny), np.array(lump)))

    def mass(low: Array, high: Array) -> Array:
        moved = np.where((low >= lump) & (high <= 2 * lump), below * (high - low) / lump, 0.0)
        return _between(source, low, high) + moved

    weight, step, cell, low, high, top = (
        np.concatenate([alone, np.broadcast_to(shared, (pieces, run.sum())).ravel()])
        for alone, shared in (
            (mass(left, right), mass(start[run], stop[run]) / pieces),
            (width, step[run]),
            (base / width, (start + stop)[run] / step[run] / 2 - 0.5),
            ((left - base) / width, fractions[:-1, None]),
            ((right - base) / width, fractions[1:, None]),
            (base + width, stop[run]),
        )
    )
    if weight.sum() < 0.5:
        # Too narrow for float64 to tell its quantiles apart.
        return _of_values(source.at_score(0.0), fmt)[0]
    at, lost = weight > 0, float(source.beyond(highest))
    half_run = top / step - 1 - cell
    return Cells(weight[at], step[at], cell[at], low[at], high[at], top[at], lost, half_run[at])


def _chunks(array: Any) -> Iterator[Array]:
    return (np.abs(as_float64(piece)).ravel() for (piece,) in slabs(array))


def _of_values(array: Any, fmt: Format) -> tuple[Cells, float]:
    """Known values, and the largest. Many are binned, and each bin counted at both extremes."""
    counts: Array = np.zeros(0)
    distinct, largest = np.zeros(0), 0.0
    for chunk in _chunks(array):
        if not np.isfinite(chunk).all():
            raise NoUsefulTolerance(
                "inputs holds NaN or an infinity, and no tolerance covers those. "
                "Pass the finite values, and compare the others for equality."
            )
        largest = max(largest, chunk.max(initial=0.0))
        if len(distinct) <= _DISTINCT:
            found, times = np.unique(chunk, return_counts=True)
            distinct, at = np.unique(np.append(distinct, found), return_inverse=True)
            counts = np.bincount(at, np.append(counts, times)).astype(np.float64)
    if len(distinct) > _DISTINCT and largest <= fp32.max:
        return _binned(array, fmt, largest), largest
    if not len(distinct):
        distinct, counts = np.zeros(1), np.ones(1)
    step = fmt.spacing(distinct)
    cell, position = np.divmod(distinct / step, 1)
    top = np.ceil(distinct / step) * step
    return Cells(counts / counts.sum(), step, cell, position, position, top), largest


def _binned(array: Any, fmt: Format, largest: float) -> Cells:
    pieces = 32
    starts = run_starts(fmt, max(fmt.smallest_normal, fp32.smallest_subnormal), largest)
    starts = np.unique(np.append(starts, [0, fmt.smallest_subnormal, fmt.smallest_normal]))
    # One more bin in each run holds the values that are on the grid already.
    size = len(starts) * (pieces + 1)
    count, most = np.zeros(size), np.zeros((2, size))
    least = np.full((2, size), np.inf)
    for chunk in _chunks(array):
        step = fmt.spacing(chunk)
        base = np.floor(chunk / step) * step
        position = (chunk - base) / step
        run = np.searchsorted(starts, chunk, side="right") - 1
        at = run * (pieces + 1) + np.ceil(position * pieces).astype(np.intp)
        count += np.bincount(at, minlength=size)
        for row, field in enumerate((base, position)):
            np.minimum.at(least[row], at, field)
            np.maximum.at(most[row], at, field)
    used = count > 0
    (base, low), (last, high) = least[:, used], most[:, used]
    step, weight = fmt.spacing(base), count[used] / count.sum()
    two = high > low
    weight, step, cell, top = (
        np.append(field, field[two]) for field in (weight, step, base / step, last + step)
    )
    position = np.append(low, high[two])
    return Cells(weight, step, cell, position, position, top)
