"""One recorded tensor against its true value, by the simulated errors."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tolmodel.checks.models.simulation import Simulated, Simulation
from tolmodel.checks.models.steps import RUNS
from tolmodel.formats import fp32
from tolmodel.judge import causes
from tolmodel.judge.arrays import as_grid, sampled_places
from tolmodel.judge.expected import Expected, Rounding
from tolmodel.judge.outcome import Outcome
from tolmodel.tracing.record.copies import same_bits
from tolmodel.tracing.rules.attention import MASKED

# A true value below this, or below half its format's least, stands for minus infinity. Another
# stand-in must then be below MASKED.
_MASK = -9e8
# From 8 runs Student's t is about 35 at the usual rates, and from this many about 9.
_MORE_RUNS, _NARROWER = 35, 9 / 35
# One deviation holds the row's variance as well as the element's, so a correct slice's RMS error is
# 0.7 of it. This is twice that.
_DOUBTFUL = 1.4
# What eager torch reproduces holds no fault, so a few runs and a sample serve for its figures.
_FEW_RUNS, _SAMPLE = 2, 2**11
# Another order of a float32 sum of 4,096 terms moves it by about 2^-19 of a usual sum, and 8 times
# that is allowed. It takes under 1% of fp16 results across a rounding boundary.
_FLOAT32_SUM, _FLIPPED = 2.0**-16, 0.01
# A comparison that would pass this gain says nothing about the module.
GROSS = 0.5


@dataclass(frozen=True)
class Comparison:
    """`actual` and `truth` are as they were judged, with what was left out made equal."""

    outcome: Outcome
    compared: int
    actual: Tensor
    truth: Tensor

    @property
    def broken(self) -> bool:
        """Whether a value is infinite or NaN where the true one is not, or the other way round."""
        return bool(self.outcome.scan.not_finite or self.outcome.scan.wrongly_finite)

    @property
    def ratio(self) -> float:
        """The RMS of the errors, over the expected one."""
        if math.isnan(self.outcome.ratio):  # None is expected.
            return 0.0 if self.outcome.passed else math.inf
        return math.inf if self.broken else self.outcome.ratio

    @property
    def failed_rows(self) -> Tensor:
        """Marks the rows that fail by themselves, with a last axis of one."""
        failed = torch.zeros((*self.truth.shape[:-1], 1), dtype=torch.bool, device="cpu")
        failed.view(-1)[[*self.outcome.scan.rows, *self.outcome.rows]] = True
        return failed

    def cause(self, one: Simulated, given: Tensor | None) -> str:
        """`given` is the module's input."""
        facts = causes.Facts(
            one.terms,
            lengths=(one.terms or self.truth.shape[-1],),
            float32_product=one.float32_product,
            source=given,
            exact=True,
        )
        errors = causes.Errors(self.actual, self.truth, one.format, self.outcome, facts)
        return str(causes.findings(errors)[0])


def compare(
    actual: Tensor, simulation: Simulation, real: Tensor | None, rate: float, ranks: int = 1
) -> Comparison:
    """If `actual` errs as the noisy runs do, it fails with a chance of at most `rate`.

    Only positions that are `real` are compared.
    """
    if _is_reproduced(actual, simulation.eager, real):
        found = _sampled(actual, simulation.at_least(_FEW_RUNS), real, rate / 2)
        if found.compared and found.outcome.passed and not _is_doubtful(found.outcome):
            return found
    found = _compare(actual, one := simulation.at_least(RUNS), real, rate / 2, ranks)
    # The errors of a large tensor are kept in 16 bits, and more runs of it would not fit.
    if one.errors.itemsize > 2 and _is_doubtful(found.outcome):
        return _compare(actual, simulation.at_least(_MORE_RUNS), real, rate / 2, ranks)
    return found


def _is_reproduced(actual: Tensor, eager: Tensor, real: Tensor | None) -> bool:
    """Whether it is eager torch's result, but for a few last roundings that went the other way."""
    if actual.dtype != eager.dtype or actual.itemsize < 2:
        return False
    if real is not None:
        actual, eager = (x.where(real.to(x.device), 0) for x in (actual, eager))
    if not (size := float(torch.linalg.vector_norm(eager, dtype=torch.float64))) < math.inf:
        return False
    if same_bits(actual, eager):
        return True
    if (differs := actual != eager).count_nonzero() > _FLIPPED * eager.numel():
        return False
    own, other, eps = (
        actual[differs].double(),
        eager[differs].double(),
        torch.finfo(eager.dtype).eps,
    )
    # A sum that cancels is only as accurate as a usual one is in float32.
    floor = _FLOAT32_SUM * size / math.sqrt(eager.numel())
    return bool(((own - other).abs_() <= other.abs().mul_(eps).add_(floor)).all())


def _sampled(actual: Tensor, one: Simulated, real: Tensor | None, rate: float) -> Comparison:
    """Of rows that hold something: most of an embedding's gradient is zero."""
    count, width = as_grid(tuple(actual.shape))
    held = (actual != 0 if real is None else (actual != 0) & real.to(actual.device)).reshape(
        count, width
    )
    rows = held.any(1).nonzero().flatten().cpu().numpy() if held.any() else np.arange(count)
    chosen = sampled_places((len(rows), width), _SAMPLE)
    places = rows[chosen // width] * width + chosen % width

    def drawn(x: Tensor) -> Tensor:
        return x.take(torch.from_numpy(places).to(x.device))

    few = replace(one, exact=drawn(one.exact), errors=torch.stack([*map(drawn, one.errors)]))
    real = None if real is None else drawn(real.expand(actual.shape))
    found = _compare(drawn(actual), few, real, rate, 1)
    return replace(found, actual=actual, truth=one.exact.reshape(actual.shape or (1,)))


def _is_doubtful(outcome: Outcome) -> bool:
    """Whether it may pass only because so few runs tell a shared error poorly."""
    large = (
        x.value > _DOUBTFUL if x.name == "RMS error" else not x.where and x.used > _NARROWER
        for x in outcome.averages
    )
    blind = (outcome.smallest_gain or 0) > GROSS and outcome.scan.largest > 0
    return outcome.passed and (blind or any(large))


def _compare(
    actual: Tensor, one: Simulated, real: Tensor | None, rate: float, ranks: int
) -> Comparison:
    shape = one.exact.shape or (1,)
    actual, truth, ignored = _comparable(actual.reshape(shape), one, real)
    # Only a lone product is sure to be computed by the candidate in the steps that the model takes.
    runs, rounded = one.errors.view(-1, *shape), one.rounded
    if ranks > 1:
        runs = runs * _across(ranks)
    if ignored is not None:
        runs = runs.masked_fill(ignored, 0)
    variance = runs.new_zeros(shape, dtype=torch.float64 if runs.itemsize > 2 else torch.float32)
    for run in runs:
        variance.addcmul_(wide := run.to(variance), wide, value=1 / len(runs))
    # Few runs tell one element's variance poorly, so its row's is added: an error that is small for
    # its row counts as small.
    pooled = variance.mean(-1, keepdim=True)
    if few := len(runs) < RUNS:
        # Fewer still tell nothing of it, so the row's is shared out by the size of the values.
        squares = truth.to(variance).nan_to_num(0, 0, 0).square_()
        variance = squares.div_(squares.mean(-1, keepdim=True)).nan_to_num_(0).mul_(pooled)
    # A library's sigmoid or tanh may hold float32's accuracy only against a usual value.
    floor = pooled.median() * min(fp32.unit_roundoff / one.unit, 1) ** 2
    deviation = variance.add_(pooled.clamp_min_(floor)).sqrt_()
    if ignored is not None:
        deviation.masked_fill_(ignored, math.inf)
    rounding = Rounding(
        one.format,
        truth,
        deviation,
        planned := max(len(runs), RUNS),
        one.unit,
        runs=runs,
        planned=planned,
        rounded=rounded,
        leans=rounded,
        sliced=not few,
    )
    outcome = Expected(rounding, rate).judge(actual)
    compared = truth.numel() - outcome.scan.masked - (0 if ignored is None else int(ignored.sum()))
    return Comparison(outcome, compared, actual, truth)


def _comparable(
    actual: Tensor, one: Simulated, real: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Both sides with one spelling of minus infinity, and zeros at the places to ignore."""
    truth = one.exact.reshape(actual.shape)
    mask = max(_MASK, -one.format.max / 2) if one.format.max > -MASKED else _MASK
    if actual.is_floating_point() and actual.itemsize > 1 and not actual.sum().isfinite():
        # An overflow is what the user is looking for, even if the model overflows there too.
        actual = actual.masked_fill(actual.isinf() & truth.isfinite() & (truth > mask), math.nan)
    if real is None and truth.min() > mask:
        return actual, truth, None
    ignored, masked = truth.isnan(), truth <= mask
    if real is not None:
        ignored |= ~real.to(truth.device)
    actual = actual.to(truth.dtype if actual.itemsize < 8 else actual.dtype)
    actual = actual.masked_fill(masked & (actual < MASKED), -math.inf).masked_fill_(ignored, 0)
    return actual, truth.masked_fill(masked, -math.inf).masked_fill_(ignored, 0), ignored


def _across(ranks: int) -> float:
    """How much more a sum over ranks errs, if it is rounded at each addition.

    In units of one rounding of the total, the k-th addition's variance is k / ranks. The
    simulation has 2: the total's rounding, and the parts', whose variances come to 1.
    """
    return math.sqrt((1 + sum(range(2, ranks + 1)) / ranks) / 2)
