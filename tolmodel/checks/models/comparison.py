"""One recorded tensor against its true value, in units of the simulated errors."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.special import fdtri
from torch import Tensor

from tolmodel.checks.models.replay import RUNS, Simulated
from tolmodel.formats import Array, fp32

# The whole tensor's mean square, each row's, each column's, each element, and the gain.
_TESTS = 5
# However large the tensor, its errors may be this many times the simulated ones: another kernel
# rounds in other places. Correct ones reach about half of it in benchmarks.models.
_LEAST_LIMIT = 2.0
# In a mean square, an error counts as at most this many deviations, which a normal one passes with
# a chance of 1e-12. A deviation that came out far too small then cannot fail a whole row.
_CLIP = 7.0
# A true value below this, or below half its format's least, stands for minus infinity. Another
# stand-in must then be below _MASKED: the usual ones go from -1e4 down.
_MASK, _MASKED = -9e8, -9e3
# float32 functions are polynomials whose few ULPs of error keep one sign over a range of inputs.
_FUNCTION_BIAS = 8 * fp32.unit_roundoff
# Elements that are worked on at once: their runs then stay in a CPU's cache.
_PIECE = 2**15
_FREEDOMS = np.geomspace(1, 2**12, 73)


@dataclass(frozen=True)
class Comparison:
    """The tensors are matrices, of the last axis against all others, and zero where left out."""

    # The root mean square of the errors, over that of the simulated ones.
    ratio: float
    # Of the limit of the test that comes nearest to failing.
    used: float
    test: str
    smallest_gain: float
    compared: int
    # Elements that are infinite or NaN where the true value is not, or the other way round.
    broken: int
    # The share of the rows that fail by themselves.
    failed_rows: float
    error: Tensor
    exact: Tensor
    deviation: Tensor

    @property
    def relative(self) -> float:
        """The error's norm over that of the true values."""
        return float(self.error.norm() / self.exact.norm().clamp_min(1e-300))

    @property
    def fails(self) -> bool:
        return self.used > 1


def compare(
    actual: Tensor, one: Simulated, real: Tensor | None, rate: float, ranks: int = 1
) -> Comparison:
    """If `actual` errs as the noisy runs do, `fails` has a chance of at most `rate`.

    The errors are taken as jointly normal, with any correlation. An element's variance is its own
    mean square in the runs plus its row's, so an error that is small for its row counts as small.
    Only positions that are `real` are compared.
    """
    width = one.exact.shape[-1] if one.exact.ndim else 1
    exact, actual = one.exact.reshape(-1, width), actual.double().reshape(-1, width)
    kept, broken = _comparable(actual, exact, one, real)
    error, truth = actual - exact, exact
    if kept is not None:
        error, truth = error.where(kept, 0), exact.where(kept, 0)
    rows, noisy = len(exact), [x.reshape(-1, width) for x in one.noisy]
    deviation = torch.empty_like(error)
    by_row = exact.new_empty(rows, RUNS, RUNS)
    by_column = exact.new_zeros(RUNS, RUNS, width, dtype=torch.float32)
    along = exact.new_zeros(RUNS)
    step = max(_PIECE // width, 4 * RUNS)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        drawn = torch.stack([x[part] for x in noisy], 1).sub_(exact[part, None])
        drawn.nan_to_num_(0, 0, 0)
        if kept is not None:
            drawn.mul_(kept[part, None])
        if ranks > 1:
            drawn.mul_(_across(ranks))
        variance = drawn.square().mean(1)
        pooled = variance.mean(1, keepdim=True)
        # A library's sigmoid or tanh may hold float32's accuracy only against a usual value.
        floor = pooled.median() * min(fp32.unit_roundoff / one.unit, 1) ** 2
        deviation[part] = variance.add_(pooled.clamp_min_(floor + 1e-300)).sqrt_()
        drawn /= deviation[part, None]
        by_row[part] = drawn @ drawn.mT
        along += (drawn @ (truth[part] / deviation[part])[..., None]).sum((0, 2))
        drawn = drawn.float()
        for run in range(RUNS):
            by_column[run, run:] += (drawn[:, run, None] * drawn[:, run:]).sum(0)

    count = exact.numel() if kept is None else int(kept.sum())
    scaled, signal = error / deviation, truth / deviation
    squares, rate = scaled.square(), rate / _TESTS
    energy, largest = float(squares.sum()), math.sqrt(squares.max())
    squares.clamp_(max=_CLIP**2)
    # Every element of an even row has half its variance from the row.
    even = (rows if kept is None else kept.sum(0)) / 2
    whole = by_row.sum(0, keepdim=True)
    in_row, in_column = _distinct(truth.float()), _distinct(truth.float().T)
    distinct = torch.minimum(in_row.sum(), in_column.sum())
    allowed = float(_allowed(whole, rate, distinct))
    row_use = squares.sum(1) / _allowed(by_row, rate / rows, in_row)
    column_use = squares.sum(0) / _allowed(
        by_column.permute(2, 0, 1), rate / width, in_column, even
    )
    if one.unit <= fp32.unit_roundoff:
        # Sums that begin with the same terms share those roundings, which the tracer draws apart.
        # In float32 they are most of the error, so a whole row or column may be far out together.
        row_use = torch.minimum(row_use, squares.mean(1) / (_CLIP**2 / 2))
        column_use = torch.minimum(column_use, squares.mean(0) / (_CLIP**2 / 2))
    element_limit = math.sqrt(_limits(rate / exact.numel())[0])

    strength = float(signal.square().sum()) + 1e-300
    gain, spread = float((scaled * signal).sum()) / strength, _rms(along) / strength
    # Real roundings can lean one way, as where values crowd just below 1, but by under an ULP.
    gain_limit = spread * math.sqrt(_limits(rate)[0]) + 2 * max(one.unit, _FUNCTION_BIAS)
    uses = {
        "whole": math.sqrt(float(squares.sum()) / allowed),
        "gain": abs(gain) / gain_limit,
        "row": math.sqrt(row_use.max()),
        "column": math.sqrt(column_use.max()),
        "element": largest / element_limit,
        "finite": math.inf if broken else 0.0,
    }
    test = max(uses, key=uses.__getitem__)
    expected = float(whole[0].diagonal().mean())
    gains = gain_limit + 3 * spread, _shown_by_mean_square(signal, allowed, expected, whole)
    return Comparison(
        math.inf if broken else math.sqrt(energy / expected) if expected else energy and math.inf,
        uses[test],
        test,
        min(gains) if strength > 1e-300 else math.inf,
        count,
        broken,
        float(((row_use > 1) | (scaled.abs().amax(1) > element_limit)).double().mean()),
        error,
        truth,
        deviation,
    )


def _comparable(
    actual: Tensor, exact: Tensor, one: Simulated, real: Tensor | None
) -> tuple[Tensor | None, int]:
    """Which elements have an error to measure (None: all), and how many are plainly wrong."""
    mask = max(_MASK, -one.format.max / 2) if one.format.max > -_MASKED else _MASK
    if real is None and (actual.sum() + exact.sum()).isfinite() and exact.min() > mask:
        return None, 0
    kept = ~exact.isnan()
    if real is not None:
        kept &= real.to(exact.device).expand(one.exact.shape).reshape(exact.shape)
    masked = exact <= mask
    wrong = torch.where(masked, ~(actual < _MASKED), ~actual.isfinite() | exact.isinf())
    wrong &= kept & (actual != exact)
    return kept & ~masked & ~wrong & exact.isfinite(), int(wrong.sum())


def _across(ranks: int) -> float:
    """How much more a sum over ranks errs, if it is rounded at each addition.

    In units of one rounding of the total, the k-th addition's variance is k / ranks. The
    simulation has 2: the total's rounding, and the parts', whose variances come to 1.
    """
    return math.sqrt((1 + sum(range(2, ranks + 1)) / ranks) / 2)


def _distinct(rows: Tensor) -> Tensor:
    """The most independent errors that each row can be worth.

    Equal sums err alike, as over padded audio, though the tracer draws their errors apart. One
    error that fills a share f of a row leaves it worth at most 1 / f^2.
    """
    repeated = ((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] != 0)).sum(1) + 1
    return (rows.shape[1] / repeated.double()).square_().clamp_(max=rows.shape[1])


def _independent(products: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor]:
    """Each group's expected sum of squares, and what its elements are worth as independent ones.

    `products` holds the inner products of the runs. Only its upper triangle is read. That worth
    is tr(C)^2 / tr(C^2) for a covariance C. The further `products` is from a multiple of the
    identity, the lower it is; the estimate is exactly 1 if all errors move together.
    """
    own = products.diagonal(dim1=-2, dim2=-1).double()
    expected = own.mean(-1)
    apart = (own - expected[..., None]).square().sum(-1)
    for run in range(RUNS - 1):
        apart += 2 * products[..., run, run + 1 :].double().square().sum(-1)
    worth = expected.square() * (RUNS * (RUNS - 1)) / apart
    return expected, worth.nan_to_num_(1).clamp(max=size).clamp_min_(1)


def _allowed(products: Tensor, rate: float, size: Tensor, least: Tensor | float = 0.0) -> Tensor:
    """The sum of squares that each group exceeds with a chance of at most `rate`.

    Errors worth n independent ones have no eigenvalue above 1 / sqrt(n) of their total variance.
    So the far tail is at most that of sqrt(n) equal ones: Fisher's F, as the runs give the scale,
    with n degrees of freedom each.
    """
    expected, independent = _independent(products, size)
    freedom = independent.log().cpu().numpy() / 2
    limit = np.exp(np.interp(freedom, np.log(_FREEDOMS), np.log(_limits(rate))))
    return expected.clamp_min(least + 1e-300) * torch.from_numpy(limit).to(expected)


@lru_cache(maxsize=256)
def _limits(rate: float) -> Array:
    """On a mean square over its estimate, for each of _FREEDOMS."""
    limits = 1 / fdtri(np.minimum(RUNS * _FREEDOMS**2, 1e6), _FREEDOMS, rate)
    return np.maximum(limits, _LEAST_LIMIT**2)


def _shown_by_mean_square(signal: Tensor, allowed: float, expected: float, whole: Tensor) -> float:
    """The gain that fails the whole tensor, even if its roundings pull three deviations back."""
    pull = min(3 / math.sqrt(_independent(whole, signal.numel())[1]), 1)
    needed = (math.sqrt(allowed) + pull * math.sqrt(expected)) ** 2
    squares, factor = signal.square(), 0.0
    reached, slope = 0.0, float(squares.sum())
    # Newton's steps on a concave function: they stay below the answer.
    while reached < 0.99 * needed:
        if not slope:
            return math.inf
        factor += (needed - reached) / slope
        if factor * float(squares.max()) <= _CLIP**2:
            break
        reached = float((squares * factor).clamp_(max=_CLIP**2).sum())
        slope = float(squares.where(squares * factor < _CLIP**2, 0).sum())
    return math.sqrt(factor)


def _rms(x: Tensor) -> float:
    return math.sqrt(x.square().mean())
