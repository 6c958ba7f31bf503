"""What is true of a single rounding, whatever computes the value."""

import math
from typing import Any

import numpy as np

from tolmodel.formats import Array, Format
from tolmodel.model.errors.cumulants import Error

# The mean of (ULP / 2u x)^2 over a binade, for x evenly spread in its logarithm.
BINADE_MEAN = 3 / (8 * math.log(2))
# The RMS relative error of rounding to nearest, in units of u, for such an x.
ROUNDING = math.sqrt(BINADE_MEAN / 3)
# The fourth moment over the squared variance, for an error that is even over a cell.
EVEN_KURTOSIS = 9 / 5


def within(bound: Any) -> Error:
    """An error that is uniform up to this bound."""
    return Error(variance=bound * bound / 3, cap=bound)


def repeats(spread: Any, step: Any) -> Array:
    """How much of one rounding error is shared by values that scatter normally by `spread`.

    The error is a sawtooth of period `step`. Averaging damps its first harmonic by
    exp(-2 (pi spread / step)^2) and the others by far more, so twice that covers them all.
    """
    return np.minimum(2 * np.exp(-2 * np.minimum(np.pi * spread / (step + 1e-300), 9) ** 2), 1)


def split_bias(total: Array, squares: Array, n: int, parts: int, fmt: Format) -> Array:
    """The most bias in a sum of n terms that is cut into up to so many parts, added in `fmt`.

    Like parts repeat their error, which is half a step at worst, while the sum rises through each
    binade. Fewer parts differ more, and repeat less.
    """
    size, steps = np.abs(total) + 1e-300, fmt.spacing(total) / 2.0 ** np.arange(6)[:, None]
    spread = np.sqrt(np.maximum(squares - total**2 / n, 0) / parts)
    shares = np.clip(size - steps / fmt.eps, 0, steps / fmt.eps) / size
    return parts * np.sum(shares * repeats(spread, steps) * steps / 2, axis=0)
