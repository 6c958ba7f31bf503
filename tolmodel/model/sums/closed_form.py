"""The error of a sum as a formula in two of its features, cheap enough for every element."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Array, Format
from tolmodel.model.allowances import WANDERING_TERMS
from tolmodel.model.errors.cumulants import Error, Tail, envelope
from tolmodel.model.errors.one_rounding import BINADE_MEAN
from tolmodel.model.numerics import power_below
from tolmodel.model.sums.given_sums import GivenSums, probe_of
from tolmodel.model.sums.row_features import Features, measure
from tolmodel.model.sums.summation_trees import Plan, plans

# A heavy tail is replaced by the normal one that meets it this many deviations out (1e-9).
_MATCHED_AT = 6.0


class SumTerms(NamedTuple):
    """The variance is `total` * sum^2 + `squares` * sum of squares; the bias, `drift` * |sum|."""

    total: float
    squares: float
    drift: float


@lru_cache(maxsize=1024)
def sum_terms(kernel: Kernel, n: int, operands: Format | None, *, tail: bool) -> SumTerms:
    """The error of adding n shuffled terms, whose roundings are independent, on the worst unit.

    `operands` is the format of each term's factors, if it is a product. With `tail`, the variance
    also stands in for the heavy tail.
    """
    u = kernel.accum_dtype.unit_roundoff
    if n < 2:
        return SumTerms(0.0, 0.0, 0.0)
    # The variance is a quadratic form, so two sums give it: one cancels, and one has no scatter.
    none = np.zeros(2)
    features = Features(
        np.array([1.0, 0]), np.array([n**-0.5, 1]), np.array([0, 1.0]), none, none, none
    )
    error = _error(plans(kernel, n, operands), n, 1.0, features, [])
    variance = error.variance + none
    if tail:
        multiples = np.geomspace(1, 4, 64)[:, None]
        beyond = Tail(replace(error, cap=np.inf)).beyond(_MATCHED_AT * multiples * variance**0.5)[0]
        variance = (
            variance * multiples[(beyond > ndtr(-_MATCHED_AT)).sum(axis=0).clip(0, 63), 0] ** 2
        )
    # GivenSums takes each ULP at its largest; over a binade, the mean square is a share of that.
    variance[1] *= BINADE_MEAN if n >= WANDERING_TERMS else 1
    products = u * u / 3 * (operands is not None)
    return SumTerms(
        variance[0], variance[1] + products, (np.abs(error.bias) + error.bias_radius + none)[0]
    )


def adjusted(terms: SumTerms, kernel: Kernel, operands: Format | None, rows: Array) -> SumTerms:
    """The same for rows like these, whose terms may be sorted, alike, or too small to register."""
    rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
    if not rows.size:
        return terms
    n, unit = rows.shape[1], power_below(np.abs(rows).max())
    ways = plans(kernel, n, operands)
    probes = list(dict.fromkeys(probe for plan in ways if (probe := probe_of(plan))))
    _, features = measure(lambda start, stop: rows[:, start:stop] / unit, n, probes, unit)
    error = _error(ways, n, unit, features, probes)
    total, root = features.total, features.root + 1e-150
    bias = np.abs(error.bias) + error.bias_radius
    # Where the sum cancels, a bias cannot be tied to it, and counts as variance.
    tied = total > 3 * root
    drift = max(terms.drift, np.max(bias * tied / (total + 1e-150)))
    variance = error.variance + np.where(tied, 0, np.maximum(bias - drift * total, 0) / 2) ** 2
    shuffled = terms.total * total**2 + terms.squares / BINADE_MEAN * root**2
    ratio = max(np.max(variance / shuffled), 1)
    return SumTerms(terms.total * ratio, terms.squares * ratio, drift)


def _error(ways: list[Plan], n: int, unit: float, features: Features, probes: Any) -> Error:
    sums = GivenSums.of_rows(n, unit, features, probes)
    runs = [sums.stages(plan, last_is_cast=False) for plan in ways]
    return envelope(*(sum((stage.error for stage in run), Error()) for run in runs))
