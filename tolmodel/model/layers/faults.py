"""What faulty layers would return: central estimates, rounded for real."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, Rounding
from tolmodel.model.allowances import CENTRAL_ERROR
from tolmodel.model.analysis import GAIN
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.layers.outputs import Piece, runs
from tolmodel.model.numerics import exceeded

# About this many of the test's own results are kept.
_KEPT = 2**17
# An event is in 99% of runs once they expect this many.
_NEARLY_SURE = math.log(100)


def fault_distributions(
    problem: Problem, pieces: Iterable[Piece], rows: int
) -> dict[str, SampledErrors]:
    """`rows` is how many independent rows one run compares."""
    run, rng = replace(runs(problem)[0], rounded_to=None), np.random.default_rng(0)
    kernel, out = run.kernel, run.kernel.out_dtype
    faulty = kernel.narrow_accumulator(problem.dtype)
    narrows = faulty.accum_dtype.precision < run.accum.precision
    stride = (problem.numel // _KEPT | 1) if problem.has_tensors else 1

    columns = []
    for piece in pieces:
        outputs = piece(replace(run, kernel=faulty, stored=()) if narrows else run)
        error = outputs.error
        fields = (
            outputs.weight,
            outputs.value,
            outputs.dropped(),
            error.bias_radius,
            error.variance,
        )
        columns.append([outputs.flat(column)[::stride] for column in fields])
    weight, value, dropped, radius, variance = np.nan_to_num(np.hstack(columns), nan=np.inf)
    weight = weight / weight.sum()

    def cast(x: Array, rounding: Rounding = kernel.rounding) -> Array:
        return out.round(np.clip(x, -out.max, out.max), rounding, rng)

    reference = problem.reference.format
    expected = value if reference is None else reference.round(value)

    def dist(actual: Any) -> SampledErrors:
        return SampledErrors(weight, expected, actual - expected)

    def usual(error: Array) -> Array:
        """Cut to what nearly every run holds: a row's elements share its error, and its luck."""
        size = np.abs(value) + weight @ np.abs(value) + 1e-300
        most = exceeded(np.abs(error) / size, weight, min(_NEARLY_SURE / rows, 0.5)) * size
        return np.clip(error, -most, most)

    dists = {
        "zeros": dist(0.0),
        "gain": dist(cast(value * GAIN)),
        "dropped_term": dist(cast(value + usual(dropped))),
    }
    if narrows:
        noise = radius * np.sign(value) + np.sqrt(variance) * rng.standard_normal(len(value))
        dists["narrow_accumulator"] = dist(cast(value + usual(CENTRAL_ERROR * noise)))
    if not out.holds(run.accum) and kernel.rounding != "truncate":
        dists["truncation"] = dist(cast(value, "truncate"))
    return dists
