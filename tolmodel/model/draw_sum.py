"""A bound on the rounding of a sum of draws.

The draws take two neighbouring values, so their rounding errors repeat and do not average out.
Each addition is charged half the spacing at its result, and nothing while the result is exact.
"""

import math

import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked
from tolmodel.formats import Array, Format, fp32

# torch's CPU sum is a cascade of four levels. The first three add runs of at least this length.
_CASCADE_RUN = 16
# It then adds, in sequence, the four levels, four unrolled sums and up to sixteen vector lanes.
_CASCADE_MERGES = 3 + 3 + 15


def mean_rounding(kernel: Kernel, n: int, largest: Array, step: Array) -> Array:
    """The most that adding n draws and dividing by n moves their mean, before the last cast.

    Each draw is a multiple of `step`, and at most `largest`.
    """
    fmt = kernel.accum_dtype
    # Many entries share their cell. A complex number makes the two fields one key.
    keys, at = np.unique(largest + 1j * step, return_inverse=True)
    largest, step = keys.real.copy(), keys.imag.copy()
    entry = _rounding(largest, step, fmt)

    def nested(lengths: list[int]) -> Array:
        """Runs of these lengths, the sums of each being the terms of the next."""
        error, count = entry, 1
        for length in lengths:
            # The last run of a level may be short, but is no worse for each of its draws.
            length = min(length, -(-n // count))
            error = error + _run(length, count * (largest + error), step, fmt) / (count * length)
            count *= length
        return error

    if isinstance(kernel.order, Blocked):
        error = nested([kernel.order.size, n])
    elif kernel.order == "tree":
        # The partial sums of one level add up to the whole; those of a level are exact or not.
        sizes = np.minimum(2.0 ** np.arange(1, (n - 1).bit_length() + 1), n)[:, None]
        levels = np.count_nonzero(_rounding(sizes * largest, step, fmt), axis=0)
        error = entry + np.expm1(levels * math.log1p(fmt.unit_roundoff)) * (largest + entry)
        error += np.where(step < fmt.smallest_subnormal, fmt.smallest_subnormal, 0)
        if fmt.holds(fp32) and n > 2:
            run = max(_CASCADE_RUN, 2 ** ((n - 1).bit_length() // 4))
            # Lanes and threads shorten the row, and so perhaps the runs: the last level then grows.
            last = min(-(-n // _CASCADE_RUN**3), 8 * run)
            cascade = nested([run, run, run]) + _run(last, largest * (n / last), step, fmt) / n
            merges = min(_CASCADE_MERGES, n - 1) * _rounding(n * largest, step, fmt) / n
            error = np.maximum(error, cascade + merges)
    else:
        # No order has larger partial sums than the sequential one.
        error = nested([n])
    if n > 1:
        # The division, or on a GPU a product with the rounded reciprocal; n itself may be rounded.
        scalars = 0 if n.bit_count() == 1 else 1 + (n > 2**fmt.precision)
        error = error + scalars * fmt.unit_roundoff * (largest + error)
        error += _rounding(largest + error, step / n if not scalars else 0 * step, fmt)
    return error[at]


def _rounding(largest: Array, grain: Array, fmt: Format) -> Array:
    """The most that rounding moves a multiple of `grain` no larger than `largest`."""
    spacing = fmt.spacing(np.nextafter(largest, 0))
    return np.where(spacing > grain, np.minimum(spacing / 2, largest), 0.0)


def _run(length: int, term: Array, grain: Array, fmt: Format) -> Array:
    """The total error of adding `length` terms in sequence, followed through the binades."""
    left, partial = np.full_like(term, length - 1), np.maximum(2 * term, grain)
    error = np.zeros_like(term)
    while left.any():
        spacing = fmt.spacing(partial)
        # An addition can lose the term, but no more.
        each = np.where(spacing > grain, np.minimum(spacing / 2, term), 0.0)
        top = 2 * spacing / fmt.eps
        room = (top - partial) / np.maximum(term + each, grain)
        additions = np.minimum(left, room)
        error, left, partial = error + additions * each, left - additions, top
    return error
