"""layer_norm and rms_norm: y = (x - mean) / sqrt(variance + eps) * weight + bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array, Format
from tolmodel.model import sampling
from tolmodel.model.analysis import Step
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.one_rounding import repeats, within
from tolmodel.model.layers.inner_sums import row_sum
from tolmodel.model.layers.outputs import Outputs
from tolmodel.model.layers.roundings import Run, averaged, half_step, rounding
from tolmodel.model.layers.rows import Rows
from tolmodel.model.layers.softmax import sum_step
from tolmodel.platforms.intermediates import NORMALISED

# Draws whose tails matter are made this many times as wide as they are, and weighted back.
_WIDTHS = np.array([1.0, 2.0, 3.5])


@dataclass(frozen=True)
class Norm:
    centred: bool
    eps: float
    one_pass: bool = False


@dataclass(frozen=True, eq=False)
class Affine:
    """The weight and the bias of each column, if any, and how likely such values are."""

    weight: Array | None = None
    bias: Array | None = None
    chance: Any = 1.0


def wide_scores(shape: tuple[int, ...], stream: int) -> tuple[Array, Array]:
    """Normal scores that reach far out together along the first axis, and their weights."""
    z = sampling.noise(shape[0], 2 * int(np.prod(shape[1:])), stream)
    z = z[:, : z.shape[1] // 2]
    z = (z * np.resize(_WIDTHS, z.shape[1])).reshape(shape)
    ratios = np.sum(z * z, axis=0)[..., None] * (1 - _WIDTHS**-2) / 2 - shape[0] * np.log(_WIDTHS)
    chance = np.exp(-logsumexp(ratios, axis=-1, b=1 / len(_WIDTHS)))
    return np.clip(z, -sampling.REACH, sampling.REACH), chance


def drawn_affine(sources: Sequence[Distribution], fmt: Format, rows: Rows) -> Affine:
    """An independent weight and bias for each value of the rows, with their tails oversampled."""
    if not sources:
        return Affine()
    # One more column, for a value at the row's mean.
    z, chance = wide_scores((len(sources), len(rows.x), rows.x.shape[1] + 1), stream=11)
    weight, *bias = (
        fmt.round(np.clip(source.at_score(scores), -fmt.max, fmt.max))
        for source, scores in zip(sources, z, strict=True)
    )
    return Affine(weight, bias[0] if bias else None, chance)


def normalise(rows: Rows, affine: Affine, norm: Norm, run: Run) -> Outputs:
    """Each rounding carried to y, as independent; the variance's error is not taken as small."""
    n, accum, x, count = rows.n, run.accum, rows.x, rows.count
    mean = rows.sum(x) / n if norm.centred else np.zeros((len(x), 1))
    variance = rows.sum((x - mean) ** 2) / n
    spread = variance + norm.eps
    if rows.distribution is not None:
        # A value at the mean itself, where only atol protects, weighs as much as all those near.
        near = rows.sum(np.where(np.abs(x - mean) <= np.sqrt(variance), 1.0, 0.0)) + 1
        x, count = np.hstack([x, mean]), np.hstack([np.tile(count, (len(x), 1)), near])
    weight = 1.0 if affine.weight is None else affine.weight
    gain = np.abs(weight) / np.sqrt(spread)
    scaled = (x - mean) / np.sqrt(spread) * weight
    value = scaled if affine.bias is None else scaled + affine.bias
    size = np.abs(scaled)

    parts, mean_error = {}, Error()
    if norm.centred:
        # Welford's running mean rounds as a sequence does, and twice more where runs are merged.
        mean_error = row_sum(rows, lambda v, _: v, run).scaled(1 / n)
        mean_error += rounding(mean, accum, 2 * (n > 1) or 1)
        parts[sum_step(run, n, "values for the mean")] = mean_error.scaled(gain)
    squares, lost = _variance_error(rows, mean, variance, mean_error, norm, run)
    # A variance that is too small by the share r makes y too large by 1 / sqrt(1 - r) - 1.
    least = norm.eps + (0.0 if norm.one_pass else np.max((x - mean) ** 2, 1, keepdims=True) / n)
    left = np.sqrt(np.clip(1 - run.reach(squares) / spread, least / spread + 1e-12, 1))
    growth = 1 / (left * (1 + left) * spread)
    what = "squares, less the squared mean," if norm.one_pass else "squares"
    parts[sum_step(run, n, what)] = squares.scaled(growth).scaled(size)

    # Adding eps moves y by u / 2; rsqrt is as good as a square root and a division.
    relative = rounding(0.5, accum) + run.function(1.0)
    products = int(affine.weight is not None) + (affine.bias is not None)
    finish = relative.scaled(size) + rounding(size, accum).repeated(products) + run.last(value)
    if norm.centred:
        # Either (x - mean) * rstd, or x * rstd - mean * rstd, which rounds both before they cancel.
        finish += rounding(np.maximum(np.abs(x), np.abs(x - mean)) * gain, accum)
        finish += rounding(mean * gain, accum)
    ulps = run.kernel.device.function_ulps
    formula = f"rsqrt is within {ulps} ULP, and each product within u of itself"
    parts[Step("scales by rsqrt(variance + eps)", formula)] = finish

    if NORMALISED in run.stored and affine.weight is not None:
        out = run.kernel.out_dtype
        step = Step(f"may round to {out} before the weight is applied", "half an ULP, times it")
        unweighted = x / np.sqrt(spread)
        moved = np.abs(unweighted) * run.reach(squares.scaled(growth) + relative)
        parts[step] = within(half_step(unweighted, out, moved) * np.abs(weight))
    if fmt := run.rounded_to:
        shift, total = _from_inputs(rows, mean, variance, fmt)
        error = (
            Error(bias_radius=fmt.spacing(x) / 2) + (shift if norm.centred else Error())
        ).scaled(gain)
        left = np.sqrt(np.clip(1 - run.reach(total) / spread, norm.eps / spread + 1e-12, 1))
        error = error.scaled(1 / left) + total.scaled(size / (left * (1 + left) * spread))
        if affine.weight is not None:
            error += Error(bias_radius=fmt.spacing(weight) / 2 * np.abs(x - mean) / np.sqrt(spread))
        if affine.bias is not None:
            error += Error(bias_radius=fmt.spacing(affine.bias) / 2)
        parts[Step(f"rounds its inputs to {fmt}", "each moves by up to half an ULP")] = error

    def dropped() -> Array:
        columns = np.cumsum(np.broadcast_to(rows.count, rows.x.shape[1:]))
        ranks = (
            np.random.default_rng(0).random(len(x)) * n if rows.distribution else np.full(len(x), n)
        )
        one = np.take_along_axis(rows.x, np.searchsorted(columns, ranks)[:, None], axis=1)
        less = np.maximum(spread - (one - mean) ** 2 / n, 1e-300)
        return (x - mean + norm.centred * one / n) / np.sqrt(less) * weight - scaled

    drawn = rows.distribution is not None
    return Outputs(
        value,
        rows.weight * count * affine.chance,
        parts,
        dropped,
        cancels=drawn and affine.bias is not None and np.abs(value) < size / 2,
        ordinary=np.arange(x.shape[1]) < rows.x.shape[1],
        lost=lost,
        held={("the sum of the squares", accum): n * (variance + norm.one_pass * mean * mean)},
    )


def _variance_error(
    rows: Rows, mean: Array, variance: Array, mean_error: Error, norm: Norm, run: Run
) -> tuple[Error, Array]:
    """The error in the variance, and the share of its sum that the accumulator loses."""
    n, centre = rows.n, mean * (not norm.one_pass)
    terms = (rows.x - centre) ** 2
    power = rows.sum(terms) / n
    added = row_sum(rows, lambda v, some: (v - centre[some]) ** 2, run, terms).scaled(1 / n)
    # A square rounds once, and carries twice the error of the subtraction before it.
    each = rounding(terms, run.accum)
    if norm.centred and not norm.one_pass:
        each += rounding(2 * terms, run.accum)
    own = averaged(each, np.full(terms.shape, 1 / n), rows.count)
    alike = repeats(np.sqrt(rows.sum((terms - power) ** 2) / n), run.dtype.eps * power * 4)
    own = replace(own, bias_radius=alike * own.cap, cap=(1 - alike) * own.cap)
    error = added + own + rounding(power, run.accum, 2)
    if norm.one_pass:
        error += mean_error.scaled(2 * np.abs(mean)) + rounding(mean * mean, run.accum)
    elif norm.centred:
        # Two passes add the mean's squared error. Welford's updates each meet that error as it
        # then is: 2 * sum((x - mean) * error) / n.
        error += Error(bias_radius=run.reach(mean_error) ** 2)
        noisy = within(np.sqrt(3 * mean_error.variance) + mean_error.bias_radius)
        error += replace(noisy, cap=noisy.cap * n**0.5).scaled(2 * np.sqrt(variance / n))
    return error, added.bias_radius / (power + 1e-300)


def _from_inputs(rows: Rows, mean: Array, variance: Array, fmt: Format) -> tuple[Error, Error]:
    """What rounding the inputs does to the mean and to the variance."""
    half = fmt.spacing(rows.x) / 2
    alike = repeats(np.sqrt(variance), 2 * half.max(axis=1, keepdims=True))
    shift, total = (
        averaged(within(half), share / rows.n, rows.count)
        for share in (np.ones_like(half), 2 * np.abs(rows.x - mean))
    )
    total += Error(bias_radius=rows.sum(half * half) / rows.n)
    return shift + Error(bias_radius=alike * shift.cap), total + Error(
        bias_radius=alike * total.cap
    )
