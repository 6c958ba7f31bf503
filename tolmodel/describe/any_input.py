"""The values that stand in for "any input" wherever values must be drawn."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array, Format

# Rounding looks the same in every binade, so more would only crowd the range of a sum.
_BINADES_EACH_WAY = 8


@dataclass(frozen=True, repr=False)
class Loguniform(Distribution):
    low: float
    high: float

    def at_score(self, z: ArrayLike) -> Array:
        return self.low * (self.high / self.low) ** ndtr(z)

    def score(self, x: ArrayLike) -> Array:
        inside = np.clip(np.asarray(x, np.float64), self.low, self.high)
        return ndtri(np.log2(inside / self.low) / np.log2(self.high / self.low))


def any_input(fmt: Format) -> Distribution:
    """Positive log-uniform values over the whole binades of 2^-8 to 2^8 that `fmt` reaches.

    None overflows. Where the format's subnormals are in that range, they are drawn too.
    """
    reach = 2.0**_BINADES_EACH_WAY
    high = 2.0 ** math.floor(math.log2(min(fmt.max, reach)))
    return Loguniform(max(fmt.smallest_subnormal, 1 / reach), high)
