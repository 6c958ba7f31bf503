"""From a few simulated errors of each element to the distribution of all of them.

Each element's error is taken as normal with its own deviation. A few runs give that deviation
only roughly, and the largest of a million such estimates is far above the largest true one. So
elements of like magnitude are pooled, and the sampling noise is removed from their histogram by
maximum likelihood (Richardson-Lucy deconvolution). A deviation that few elements support is then
widened by its own uncertainty, which gives Student's tail.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import chdtr

from tolmodel.formats import Array

# A row is an eighth of a binade of the result, read from the bits of a float64. The largest _ROWS
# are kept apart, and the rest count as zero.
_ROW_SHIFT, _ROWS = 49, 128
# Deviations lie on a grid of this many levels to a binade, down from each row's largest estimate.
_PER_BINADE, _LEVELS = 8, 64
# Levels above that estimate: 8 runs understate a deviation 16-fold with a chance of 1e-8.
_ABOVE = 32
# Levels that stay apart in the distribution; those below are merged upward by whole binades.
_FINE = 8
_ITERATIONS = 100
_PIECE = 2**16


@dataclass(frozen=True)
class Spread:
    """`count` elements of magnitude at least `value` have errors of this `deviation`."""

    count: Array
    value: Array
    deviation: Array


def spread(exact: Array, deviation: Array, freedom: int, independent: float, rate: float) -> Spread:
    """`deviation` has `freedom` degrees for each element, and the elements are worth `independent`
    separate ones. Whatever has a chance well under `rate` is left out."""
    value, top, counts = _histogram(exact, deviation)
    true = _deconvolved(counts, freedom)

    # An estimate is supported by the elements within a binade whose deviations are as large.
    level = top[:, None] - np.arange(_LEVELS)
    near = np.abs(np.log2(value + 1e-300)[:, None] - np.log2(value + 1e-300)) <= 1
    reach = np.clip(top[None, :, None] - level[:, None, :] + 2, -1, _LEVELS - 1) + 1
    at_least = np.pad(np.cumsum(true, axis=1), ((0, 0), (1, 0)))
    support = (at_least[np.arange(len(top))[None, :, None], reach] * near[:, :, None]).sum(axis=1)
    doublings = np.log2(np.clip(support, 1, min(max(independent, 1), 64))).astype(int)
    widened = sum(
        np.where(doublings == i, true, 0) @ _posterior(freedom << int(i))
        for i in np.unique(doublings)
    )
    return _merged(value, top, np.asarray(widened), rate * exact.size * 1e-3)


def _pieces(exact: Array, deviation: Array) -> Iterator[tuple[Any, Any]]:
    """Each element's row and level. One that is not finite is masked, and counts as zero."""
    for start in range(0, exact.size, _PIECE):
        size = np.abs(exact[start : start + _PIECE])
        size[size == np.inf] = 0
        level = np.log2(deviation[start : start + _PIECE] + 1e-300) * _PER_BINADE
        yield (size.view(np.int64) >> _ROW_SHIFT).astype(np.int16), np.rint(level).astype(np.int16)


def _histogram(exact: Array, deviation: Array) -> tuple[Array, Any, Array]:
    lowest = -(2**14)
    tops = np.full(1 << (63 - _ROW_SHIFT), lowest, np.int16)
    pieces = list(_pieces(exact, deviation))
    for key, level in pieces:
        np.maximum.at(tops, key, level)
    keys = np.flatnonzero(tops > lowest)
    row_of = np.zeros(len(tops), np.int64)
    merged = max(len(keys) - _ROWS, 0)
    row_of[keys[merged:]] = np.arange(len(keys) - merged)
    top, value = (
        tops[keys[merged:]].astype(np.int64),
        (keys[merged:] << _ROW_SHIFT).view(np.float64),
    )
    if merged:
        top[0], value[0] = tops[keys[: merged + 1]].max(), 0.0
    counts = np.zeros(len(top) * _LEVELS)
    for key, level in pieces:
        row = row_of[key]
        cell = row * _LEVELS + np.minimum(top[row] - level, _LEVELS - 1)
        counts += np.bincount(cell, minlength=len(counts))
    return value, top, counts.reshape(-1, _LEVELS)


def _below(freedom: int, levels: Any) -> Array:
    """The chance that an estimate is under its true deviation times 2^(levels / _PER_BINADE)."""
    return chdtr(freedom, freedom * 4.0 ** (levels / _PER_BINADE))


def _deconvolved(counts: Array, freedom: int) -> Array:
    step = np.arange(_LEVELS)
    above = step[:, None] - step
    # From the true level to the estimated one. The last level also holds all that lie below it.
    kernel = _below(freedom, above + 0.5) - _below(freedom, above - 0.5) * (step < _LEVELS - 1)
    true = counts @ kernel.T
    for _ in range(_ITERATIONS):
        true = true * ((counts / (true @ kernel + 1e-100)) @ kernel.T) + 1e-100
    return true


@lru_cache(maxsize=64)
def _posterior(freedom: int) -> Array:
    """From an estimated level to the true one, on a grid that starts _ABOVE levels higher."""
    place = np.arange(_ABOVE + _LEVELS)
    above = place - _ABOVE - np.arange(_LEVELS)[:, None]
    upto = _below(freedom, above + 0.5)
    upto[:, -1] = 1
    return np.diff(upto, axis=1, prepend=0)


def _merged(value: Array, top: Any, counts: Array, negligible: float) -> Spread:
    place = np.arange(counts.shape[1])
    reached = np.cumsum(counts, axis=1)
    # The fine levels run from the first that matters to a binade past the row's first element.
    first = (reached > negligible / len(value)).argmax(axis=1)[:, None]
    coarse = (reached >= 0.5).argmax(axis=1)[:, None] + _FINE
    level = np.maximum(place, first)
    level = np.where(level > coarse, level - (level - coarse) % _PER_BINADE, level)
    cell = np.arange(len(value))[:, None] * len(place) + level
    count = np.bincount(cell.ravel(), counts.ravel(), counts.size).astype(np.float64)
    row, level = np.divmod(np.flatnonzero(count > 1e-80), len(place))
    deviation = 2.0 ** ((top[row] + _ABOVE - level) / _PER_BINADE)
    return Spread(count[count > 1e-80], value[row], np.where(deviation > 1e-280, deviation, 0))


def independent_elements(errors: Array, numel: int) -> float:
    """What all the elements are worth as separate ones, from some of them in each of a few runs.

    If they were n independent ones, two runs would correlate by about 1 / sqrt(n).
    """
    errors = errors[:, errors.any(axis=0)]
    runs, count = errors.shape
    if count < 2:
        return 1.0
    errors = errors / np.abs(errors).max(axis=0)
    errors /= np.sqrt(np.square(errors).mean(axis=0))
    products = errors @ errors.T / count
    square = (np.square(products).sum() - np.square(products.diagonal()).sum()) / (
        runs * (runs - 1)
    )
    return 1 / max(square - 1 / count + 1 / numel, 1 / numel)


def measured_freedom(errors: Array) -> int:
    """The degrees of freedom of each column's mean square, if all columns are distributed alike.

    Over n runs, the mean fourth power of normal errors is 3n / (n + 2) times their squared mean
    square, and they have n degrees. The degrees grow as that ratio falls toward 1. Errors that
    are sums of random signs have at least n.
    """
    errors = errors[:, errors.any(axis=0)]
    runs, squares = len(errors), np.square(errors / np.abs(errors).max(axis=0))
    ratio = np.mean(np.square(squares).mean(axis=0) / squares.mean(axis=0) ** 2)
    return int(runs * max((3 * runs / (runs + 2) - 1) / max(ratio - 1, 1e-6), 1))
