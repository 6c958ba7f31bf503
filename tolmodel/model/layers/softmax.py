"""softmax, log_softmax and logsumexp: subtract the maximum, take exp, and add up."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tolmodel.formats import Array, Format
from tolmodel.model.analysis import Step
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.one_rounding import within
from tolmodel.model.layers.inner_sums import Transform, row_sum
from tolmodel.model.layers.outputs import Outputs
from tolmodel.model.layers.roundings import Run, averaged, half_step
from tolmodel.model.layers.rows import Rows
from tolmodel.platforms import intermediates as values
from tolmodel.platforms.libraries import GRAIN_SIZE

# exp(-gap) is zero in float64 from here on.
_UNDERFLOW = 750.0
# Entries this far below the maximum are masks, such as -1e4 or -1e9, rather than data.
_MASK = 5000.0


class Exponentials:
    """The weights exp(x - max) of some rows, and their total."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.top = rows, rows.x.max(axis=-1, keepdims=True)
        self.gap = np.minimum(self.top - rows.x, _UNDERFLOW)
        self.weights = np.exp(-self.gap)
        self.total = rows.sum(self.weights)
        self.p = self.weights / self.total

    @property
    def transform(self) -> Transform:
        # No value of a row is above its maximum, so the distribution is cut off there.
        return lambda x, rows: np.exp(np.minimum(x - self.top[rows], 0))

    @cached_property
    def one_share(self) -> Array:
        """The share of the total that one term, taken at random, has."""
        places = np.cumsum(np.broadcast_to(self.rows.count, self.p.shape[-1:]))
        if self.rows.distribution is None:
            return self.p[:, -1:]
        ranks = np.random.default_rng(0).random(len(self.p)) * self.rows.n
        return np.take_along_axis(self.p, np.searchsorted(places, ranks)[:, None], axis=1)

    def each(self, run: Run) -> Error:
        """The relative error of each weight."""
        # Two inputs subtract exactly where their difference has room for the last bits of both.
        lattice = run.dtype.spacing(np.minimum(np.abs(self.rows.x), np.abs(self.top)))
        return run.exp(self.gap, exact=run.accum.spacing(self.gap) <= lattice)

    def added(self, run: Run) -> Error:
        """The relative error that the additions make in the total."""
        return row_sum(self.rows, self.transform, run, self.weights).scaled(1 / self.total)

    def shortfall(self, run: Run, added: Error) -> Array:
        """The largest share of the total that can be lost."""
        # The largest term never is. And until the sum's ULP outgrows a term, half of it arrives.
        term = self.rows.sum(self.p * self.weights) / 2
        stall = term / max(run.accum.eps, run.kernel.reduce_dtype.eps)
        kept = np.minimum(stall, self.rows.sum(self.weights * (self.weights >= term)) / 2)
        most = 1 - np.maximum(kept, 1) / self.total
        return np.clip(run.reach(added), 1e-300, np.maximum(most, 1e-9))

    def from_terms(self, run: Run, each: Error) -> Error:
        """The relative error that the terms' own errors make in the total."""
        # An exp that errs one way, or the same way on equal values, is off by up to half an ULP.
        shared = Error(bias_radius=run.accum.unit_roundoff * (1 - 1 / self.total))
        return averaged(each, self.p, self.rows.count) + shared

    def shifted(self, run: Run) -> tuple[Array, Array]:
        """Each weight over the total, when its input is rounded down and when it is rounded up."""
        assert run.rounded_to is not None
        shift = np.minimum(run.rounded_to.spacing(self.rows.x) / 2, _UNDERFLOW / 3)
        shift = np.where(self.gap < _UNDERFLOW, shift, 0)
        return self.p * np.exp(-shift), self.p * np.exp(shift)


def sum_step(run: Run, n: int, what: str) -> Step:
    order, u = run.kernel.order, run.accum.unit_roundoff
    by_hand = f"u * sqrt(n) / 3 = {u * n**0.5 / 3:.2g} of the largest partial sum"
    if order == "tree":
        by_hand = f"about u = {u:.2g} of the sum"
    return Step(
        f"adds up {n:,} {what} in {run.accum}, with order={order!r}",
        f"by hand {by_hand}, and a bias where terms are lost or repeat",
    )


def _exp_step(run: Run) -> Step:
    return Step(
        f"takes exp(x - max) in {run.accum}",
        f"up to {run.kernel.device.function_ulps} ULP, and u * |x - max| for each rounding of "
        "the argument",
    )


def _input_step(run: Run) -> Step:
    return Step(f"rounds its inputs to {run.rounded_to}", "each moves by up to half an ULP")


def softmax(rows: Rows, run: Run) -> Outputs:
    """p = exp(x - max) / total. It errs by p times the relative errors of both, as independent."""
    row, out = Exponentials(rows), run.kernel.out_dtype
    p, each, added = row.p, row.each(run), row.added(run)
    # A total that is too small by the share r makes p too large by r / (1 - r).
    growth = 1 / (1 - row.shortfall(run, added))
    # Under the smallest normal number, exp may flush to zero.
    flushed = Error(bias_radius=p * (p < run.accum.smallest_normal))
    parts = {
        _exp_step(run): (each + row.from_terms(run, each)).scaled(p) + flushed,
        sum_step(run, rows.n, "exponentials"): added.scaled(growth * p),
        Step("multiplies by the total's reciprocal", "each rounding is within u of the result"): (
            within(run.accum.unit_roundoff * p * (row.total > 1)) + run.last(p)
        ),
    }
    if run.stored:
        own = within(p * np.expm1(_stored_gap(row, run)))
        if {values.NUMERATORS, values.EXPONENTIALS} & set(run.stored):
            half = half_step(row.weights, out, row.weights * run.reach(each)) * (row.gap > 0)
            own += within(np.minimum(half, 1 - row.weights + run.accum.eps) / row.total)
        parts[_stored_step(run)] = own + _stored_total(row, run, run.reach(added)).scaled(p)
    if run.rounded_to:
        low, high = row.shifted(run)
        most = high / (high + np.maximum(rows.sum(low) - low, 0) + 1e-300)
        least = low / (low + np.maximum(rows.sum(high) - high, 0) + 1e-300)
        parts[_input_step(run)] = Error(bias_radius=np.maximum(most - p, p - least))
    return Outputs(
        p,
        rows.weight * rows.count,
        parts,
        dropped=lambda: p * row.one_share / np.maximum(1 - row.one_share, 1e-30),
        lost=added.bias_radius,
        held=_held(row, run),
    )


def log_softmax(rows: Rows, run: Run) -> Outputs:
    """(x - max) - log(total): the errors of logsumexp's logarithm, and of two subtractions."""
    row, finite = Exponentials(rows), np.isfinite(rows.x)
    whole = _logarithm(row, run)
    gap, log, parts = np.where(finite, row.top - rows.x, 0), whole.value, whole.parts
    value = -(gap + log) * finite
    subtraction = within(np.minimum(half_step(gap, run.accum), np.abs(row.top)))
    parts[Step("subtracts the maximum, then the logarithm", "each within half an ULP")] = (
        subtraction + run.last(np.minimum(np.abs(value), log / run.accum.unit_roundoff))
    )
    if values.DIFFERENCES in run.stored:
        parts[_stored_step(run)] += within(half_step(gap, run.kernel.out_dtype))
    if run.rounded_to:
        own = np.where(finite, run.rounded_to.spacing(rows.x) / 2, 0)
        parts[_input_step(run)] += Error(bias_radius=own)
    return replace(
        whole,
        value=value,
        weight=rows.weight * rows.count * finite,
        dropped=lambda: -whole.dropped(),
        ordinary=gap < _MASK if rows.distribution is None else True,
    )


def logsumexp(rows: Rows, run: Run) -> Outputs:
    """max + log(total). The total's relative error is the logarithm's absolute one."""
    row = Exponentials(rows)
    log = _logarithm(row, run)
    value = row.top + log.value
    log.parts[Step("adds the maximum", "within u of the result")] = run.last(value)
    cancels = rows.distribution is not None and np.abs(value) < log.value / 2
    return replace(log, value=value, cancels=cancels)


def _logarithm(row: Exponentials, run: Run) -> Outputs:
    """log(total), for each row."""
    rows, added, log = row.rows, row.added(run), np.log(row.total)
    shortfall, ulps = row.shortfall(run, added), run.kernel.device.function_ulps
    parts = {
        _exp_step(run): row.from_terms(run, row.each(run)),
        sum_step(run, rows.n, "exponentials"): added.scaled(-np.log1p(-shortfall) / shortfall),
        Step("takes the logarithm", f"up to {ulps} ULP"): run.function(log),
    }
    if run.stored:
        parts[_stored_step(run)] = _stored_total(row, run, run.reach(sum(parts.values(), Error())))
    if run.rounded_to:
        low, high = row.shifted(run)
        moved = np.maximum(np.log(rows.sum(high)), -np.log(rows.sum(low)))
        parts[_input_step(run)] = Error(bias_radius=moved)
    return Outputs(
        log,
        rows.weight,
        parts,
        dropped=lambda: np.log(np.maximum(1 - row.one_share, 1e-300)),
        lost=added.bias_radius,
        held=_held(row, run),
    )


def _stored_step(run: Run) -> Step:
    title = f"may store {', '.join(run.stored)} in {run.kernel.out_dtype}, as torch's does"
    return Step(title, "half an ULP of each, carried to the result")


def _stored_gap(row: Exponentials, run: Run) -> Any:
    half = np.minimum(half_step(row.gap, run.kernel.out_dtype), row.gap / 2)
    return half * (values.DIFFERENCES in run.stored)


def _stored_total(row: Exponentials, run: Run, earlier: Any) -> Error:
    """What the stored values add to the error of log(total), which is `earlier` already."""
    out, terms = run.kernel.out_dtype, row.p * np.expm1(_stored_gap(row, run))
    moved = 0.0
    if values.EXPONENTIALS in run.stored:
        terms += half_step(row.weights, out) / row.total * (row.gap > 0)
        # They are then added by a 16-bit sum, whose threads store their own sums.
        moved = out.unit_roundoff * (row.rows.n > GRAIN_SIZE)
    error = Error(bias_radius=moved + row.rows.sum(terms))
    if values.TOTAL in run.stored:
        half = half_step(row.total, out, row.total * (earlier + error.bias_radius))
        error += within(np.minimum(half / row.total, row.total - 1))
    if values.LOGARITHM in run.stored:
        error += within(half_step(np.log(row.total), out, earlier + error.bias_radius + error.cap))
    return error


def _held(row: Exponentials, run: Run) -> dict[tuple[str, Format], Any]:
    held = {("the sum of the exponentials", run.accum): row.total}
    if values.TOTAL in run.stored:
        held["the total that torch's kernel stores", run.kernel.out_dtype] = row.total
    return held
