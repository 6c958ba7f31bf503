"""A running sum that stopped at a power of two, where its terms fell under half an ULP.

The result may be the sum itself, a mean, a root, or a softmax over it, so each reading is tried.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tolmodel import ops
from tolmodel.checks import elements
from tolmodel.checks.dependence import typical_values
from tolmodel.checks.finding import DESCRIPTION, Finding
from tolmodel.checks.inspection import Inspection
from tolmodel.describe.inputs import Given
from tolmodel.formats import Array, Format, bf16, fp16, fp32

STALLED = "stalled_sum"
_ACCUMULATORS = (fp32, fp16, bf16)
# The true sum must be this many of the result's own ULPs further, or a cast could explain it.
_SHORT_BY = 8
# From the result to the sum.
Reading = Callable[[Array], Any]


def stalled(seen: Inspection) -> Iterator[Finding]:
    if seen.scan.not_finite or np.array_equal(seen.actual, seen.expected):
        return
    for count in _lengths(seen):
        for reading, (got, true) in _readings(seen, count):
            if text := _stall(reading, got, true, count, seen.format):
                yield Finding(STALLED, text)
                return
            if text := _stall(reading, true, got, count, seen.format):
                yield Finding(DESCRIPTION, f"in expected, not in actual, {text}")
                return


def _lengths(seen: Inspection) -> list[int | None]:
    """How many terms a sum may have, if enough to stall. None where nothing is known."""
    problem = seen.tol.problem
    if seen.tol.basis == "stated":
        return [None]
    found = {ops.of(problem).terms(problem) or dict(problem.parameters).get("n") or 0}
    if not any(found):
        shapes = [x.shape for x in problem.inputs if isinstance(x, Given)]
        found = {size for shape in shapes for size in (*shape, math.prod(shape))}
    return [*sorted(size for size in found if size > 2**bf16.precision)]


def _readings(seen: Inspection, count: int | None) -> Iterator[tuple[Reading, list[Array]]]:
    sides = [seen.actual.ravel(), seen.expected.ravel()]
    yield np.abs, sides
    if count:
        yield lambda x: np.abs(x) * count, sides
    if ops.of(seen.tol.problem).only_adds:
        return
    yield np.square, sides
    if count:
        top = float(typical_values(seen.tol.problem.inputs[0]).max(initial=-np.inf))
        yield lambda x: np.exp(x - top), sides
    # A softmax's largest term is 1, so its largest result is the reciprocal of the sum.
    peaks = [[side.max(axis) for side in (seen.actual, seen.expected)] for axis in (1, 0)]
    for found in peaks if seen.actual.size == seen.numel else [_peak(seen)]:
        yield np.reciprocal, found
        yield lambda x: np.exp(-x), found


def _peak(seen: Inspection) -> list[Array]:
    pieces = elements.flat_pieces(*seen.arrays)
    expected, actual = max((e.max(), a[e.argmax()]) for _, (a, e) in pieces)
    return [np.array([actual]), np.array([expected])]


def _stall(reading: Reading, got: Array, true: Array, count: int | None, out: Format) -> str | None:
    total, full = reading(got), reading(true)
    step = np.abs(reading(got + out.spacing(got)) - total) + total * out.eps / 2
    # Only the large sums count, since a small one may have cancelled; and only where the result
    # tells the sum well enough for a power of two to mean something.
    told = (full > full.max() / 4) & (2 * _SHORT_BY * step < total)
    wrong = told & (np.abs(full - total) > _SHORT_BY * step)
    total, full, step = total[wrong], full[wrong], step[wrong]
    power = np.rint(np.log2(total))
    stopped = (np.abs(total - 2**power) <= step) & (full > total)
    for fmt in _ACCUMULATORS:
        # A sum stops in the first binade whose half ULP is no less than its terms. Terms that
        # vary evenly have half the mean of the largest. With no count, they are taken to be ones.
        term = (full / count if count else 1) / (2**power * fmt.unit_roundoff)
        fits = stopped & (term <= 1 + 2 * step / total) & (term > (1 / 4 if count else 1 / 2))
        if 2 * fits.sum() > len(fits):
            first = fits.argmax()
            return (
                f"a running sum stalled at 2^{power[first]:.0f}, short of {full[first]:.6g}: from "
                f"there each term is at most half an ULP of {fmt}, and is lost. Add in blocks, as "
                "a tree, or in a wider format"
            )
    return None
