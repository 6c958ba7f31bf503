"""Small numerical tools that several parts of the model share."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np

from tolmodel.formats import Array


def exceeded(values: Any, weight: Array, chance: float) -> float:
    """The value that is exceeded with this chance: a weighted upper quantile."""
    values = np.broadcast_to(values, weight.shape)
    order = np.argsort(-values)
    place = int(np.searchsorted(np.cumsum(weight[order]), chance * weight.sum()))
    return float(values[order[min(place, len(order) - 1)]])


def least_count(holds: Callable[[int], Any]) -> int:
    """The least count from zero on that `holds`, which must also hold for all larger ones."""
    high = 1
    while not holds(high):
        high *= 2
    return bisect_left(range(high), True, key=lambda count: bool(holds(count)))


def power_below(size: float) -> float:
    """The largest power of two up to `size`, as a unit that keeps fourth powers in range."""
    return 2.0 ** max(math.frexp(size)[1] - 1, -1000)
