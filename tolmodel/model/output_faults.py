"""Faults that need no knowledge of the op, from a sample of its true results."""

import numpy as np

from tolmodel.formats import Array, Format, Rounding
from tolmodel.model.analysis import GAIN
from tolmodel.model.errors.distributions import SampledErrors


def output_faults(
    exact: Array,
    expected: Array,
    out: Format,
    rounding: Rounding = "nearest",
    weight: Array | None = None,
    *,
    casts: bool = True,
) -> dict[str, SampledErrors]:
    """Zeros, a gain, and the wrong modes of the last rounding, if the kernel `casts` at all."""
    rng, weight = np.random.default_rng(0), np.ones(len(exact)) if weight is None else weight
    faults: dict[str, tuple[float, Rounding]] = {"zeros": (0, rounding), "gain": (GAIN, rounding)}
    if casts and rounding != "truncate":
        faults["truncation"] = 1, "truncate"
    if casts and rounding == "stochastic":
        faults["nearest"] = 1, "nearest"
    return {
        name: SampledErrors(
            weight / weight.sum(),
            expected,
            out.round(np.clip(gain * exact, -out.max, out.max), mode, rng) - expected,
        )
        for name, (gain, mode) in faults.items()
    }
