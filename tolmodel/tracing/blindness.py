"""Whether a band is so wide that a gross fault passes it."""

import math

from scipy.special import ndtri

# A gross fault moves results by this share. Leaving out one of n like layers moves them by about
# 1 / sqrt(n) of their RMS, so this stands for models of up to 100 layers.
GROSS = 0.1
INSTEAD = (
    "tolmodel.check gives each element of a kernel its own band, and tolmodel.locate judges a "
    "model one module at a time"
)


def least_gain(atol: float, rtol: float, largest: float) -> float:
    """The relative error, on every element alike, that takes the largest one out of the band."""
    return rtol + atol / largest if largest else math.inf


def passing_fault(atol: float, rtol: float, largest: float, rms: float, numel: int) -> str | None:
    """The grossest fault that the band passes, on `numel` results of this maximum and RMS."""
    if not largest:
        return None
    if (gain := least_gain(atol, rtol, largest)) >= 1:
        return "an all-zero output"
    if gain > GROSS:
        return f"a gain of {gain:.0%}"
    # The largest of numel normal errors is about this many deviations.
    reach = max(-float(ndtri(0.25 / numel)), 1)
    if rms and (scatter := (atol / rms + rtol) / reach) > GROSS:
        return f"errors of {scatter:.0%} of the results' RMS, as from a skipped layer,"
    return None
