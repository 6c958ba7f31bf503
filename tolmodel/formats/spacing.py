"""Distances in units in the last place."""

from typing import Any

import numpy as np

from tolmodel.errors import usual_errstate
from tolmodel.formats.arrays import as_float64
from tolmodel.formats.catalogue import as_format
from tolmodel.formats.format import Array, Format


@usual_errstate()
def ulp(x: Any, dtype: object) -> Any:
    """The spacing of `dtype` at x: the width of the cell that holds |x|.

    A float for a scalar, else a float64 array. At a power of two it is the step upward.
    """
    fmt = as_format(dtype)
    values = as_float64(x)
    _rounded_in_range(values, fmt, "x")
    spacing = fmt.spacing(values)
    return spacing if spacing.ndim else float(spacing)


@usual_errstate()
def ulp_distance(a: Any, b: Any, dtype: object) -> Any:
    """How many steps of `dtype` lie between a and b, each first rounded to nearest.

    Equal infinities, as in a mask, are no steps apart.
    An int for scalars, else an int64 array (uint64 where float64's range needs it).
    """
    fmt = as_format(dtype)
    a, b = as_float64(a), as_float64(b)
    masked = np.isinf(a) & (a == b)
    first = fmt.index(_rounded_in_range(np.where(masked, 0, a), fmt, "a"))
    second = fmt.index(_rounded_in_range(np.where(masked, 0, b), fmt, "b"))
    high, low = np.maximum(first, second), np.minimum(first, second)
    steps = np.subtract(high.astype(np.uint64), low.astype(np.uint64))
    if not steps.ndim:
        return int(steps)
    return steps if np.any(steps >= 2**63) else steps.astype(np.int64)


def _rounded_in_range(values: Array, fmt: Format, argument: str) -> Array:
    if np.isnan(values).any():
        raise ValueError(f"{argument} holds NaN, which has no place on the grid of {fmt}")
    rounded = fmt.round(values)
    if np.isinf(rounded).any():
        raise ValueError(
            f"{argument} reaches {np.abs(values).max():g}, which overflows {fmt} "
            f"(largest finite value {fmt.max:g})"
        )
    return rounded
