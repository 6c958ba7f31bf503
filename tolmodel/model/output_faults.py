"""Faults that need no knowledge of the op, from a sample of its true results."""

import numpy as np

from tolmodel.formats import Array, Format, fp32
from tolmodel.model.analysis import GAIN
from tolmodel.model.errors.distributions import SampledErrors


def output_faults(
    weight: Array, exact: Array, out: Format, reference: Format | None
) -> dict[str, SampledErrors]:
    expected = reference.round(exact) if reference else exact
    results = {"zeros": np.zeros_like(exact), "gain": out.round(exact * GAIN)}
    if out.precision < fp32.precision:
        results["truncation"] = out.round(exact, "truncate")
    return {name: SampledErrors(weight, expected, x - expected) for name, x in results.items()}
