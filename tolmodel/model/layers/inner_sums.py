"""The error of a layer's inner sums, row by row, from the engine's model of given sums."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tolmodel.formats import Array, Format
from tolmodel.model.allowances import NOISE_DEVIATIONS
from tolmodel.model.errors.cumulants import Error, envelope
from tolmodel.model.layers.roundings import Run, trimmed
from tolmodel.model.layers.rows import Rows
from tolmodel.model.sums.comparison import Side
from tolmodel.model.sums.given_sums import GivenSums
from tolmodel.model.sums.row_features import Features, measure
from tolmodel.model.sums.summation_trees import Level

# The terms that values `x` would give in the rows with these indices.
Transform = Callable[[Array, Any], Array]
# The bias of drawn rows is worked out for this many, and each takes the worst of those near it.
_MEASURED_ROWS, _NEARBY = 32, 2


def sum_error(
    run: Run,
    operands: tuple[Format, ...],
    n: int,
    rows: Features,
    bias: Callable[[Level], Any],
    active: Any = np.inf,
) -> Error:
    """The error of sums of n terms, on whichever hardware errs most.

    `bias` gives what the innermost level loses of its terms. Only `active` terms are large enough
    to move the sum: adding one of the others errs by no more than that term.
    """
    none = np.zeros_like(rows.total)
    sums = GivenSums.of_rows(n, 1.0, rows)
    errors = []
    for plan in Side(run.kernel, operands).plans(n):
        error = Error(bias_radius=none + (bias(plan[0]) if plan and not plan[0].stores else 0.0))
        for stage in sums.stages(plan, last_is_cast=False):
            level, share = stage.level, 1.0
            if level.core or level.rounding == "nearest":
                share = np.minimum((active + 1) * level.part / level.span, 1)
            error += replace(stage.error.repeated(share), fourth=stage.error.fourth * share**2)
        errors.append(error)
    return trimmed(envelope(*errors))


def row_sum(rows: Rows, transform: Transform, run: Run, terms: Array | None = None) -> Error:
    """The error of adding up each row's terms, as a column. `terms` saves working them out."""
    terms = transform(rows.x, slice(None)) if terms is None else terms
    n, total, sizes = rows.n, rows.sum(terms)[:, 0], np.abs(terms)
    if rows.distribution is None:
        found = measure(lambda start, stop: terms[:, start:stop], n, (), 1.0)[1]
    else:
        found = Features.shuffled(total, rows.sum(terms * terms)[:, 0], n)
    largest, one_signed = sizes.max(axis=1), terms.min() >= 0
    if one_signed:
        # A dominant term may come first, where a shuffle has it in half of the partial sums.
        found = replace(found, wander=np.maximum(found.wander, (1 - math.sqrt(0.5)) * largest))
    reach = found.total if one_signed else np.maximum(found.reach(n, n), largest)
    step = run.accum.eps * reach[:, None] + 1e-300
    active = rows.sum(np.minimum(sizes / step, 12**-0.5) ** 2 * 12)[:, 0]

    def bias(level: Level) -> Array:
        if level.rounding != "nearest" or level.span <= 2:
            return np.zeros(len(total))
        share = level.span / n
        usual = found.total * share if one_signed else found.reach(n, level.span)
        lost = _lost(rows, transform, terms, level.format, usual)
        if share < 1:
            # The one group that holds the largest term.
            lost += share * _lost(rows, transform, terms, level.format, usual + largest)
        return lost

    error = sum_error(run, (run.accum,), n, found, bias, active)
    if one_signed:
        # The worst path is already taken, so no other fattens the tail.
        error = trimmed(replace(error, fourth=0.0))
    return error.map(lambda field: np.broadcast_to(field, total.shape)[:, None])


def _lost(rows: Rows, transform: Transform, terms: Array, fmt: Format, reach: Array) -> Array:
    """The bias of rounding every term onto the two coarsest grids that its sum reaches."""
    step = fmt.spacing(reach)[:, None]
    if rows.distribution is None:
        bias = np.zeros(len(reach))
        for grid in (step, step / 2):
            scaled = terms * (1 / grid)
            error = np.rint(scaled) - scaled
            noise = NOISE_DEVIATIONS * np.sqrt(np.einsum("ij,ij->i", error, error))
            bias = np.maximum(bias, grid[:, 0] * (np.abs(error.sum(axis=1)) - noise))
        return bias

    # Rows are alike where their steps are, measured in the upper quartile of their terms.
    quartile = np.searchsorted(np.cumsum(rows.count), rows.n / 4)
    order = np.argsort(np.abs(terms[:, quartile]) / (reach + 1e-300))
    picked = order[np.linspace(0, len(order) - 1, _MEASURED_ROWS).astype(int)]
    stretch, centre = (np.broadcast_to(x, step.shape)[picked] for x in (rows.stretch, rows.centre))
    low, high = (
        transform(x * stretch + centre, picked) / step[picked]
        for x in (rows.distribution.low, rows.distribution.high)
    )
    shares = np.maximum(
        np.abs(_mean_rounding(low, high) @ rows.distribution.mass),
        np.abs(_mean_rounding(2 * low, 2 * high) @ rows.distribution.mass) / 2,
    )
    nearby = sliding_window_view(np.pad(shares, _NEARBY), 2 * _NEARBY + 1).max(axis=1)
    place = np.argsort(order) * _MEASURED_ROWS // len(order)
    return rows.n * step[:, 0] * nearby[place]


def _mean_rounding(low: Array, high: Array) -> Array:
    """The mean of rint(t) - t for t evenly between two bounds."""
    first, last, width = np.rint(low) - low, np.rint(high) - high, high - low
    wide = np.abs(width) > 1e-6
    return np.where(wide, (first * first - last * last) / np.where(wide, 2 * width, 1), first)
