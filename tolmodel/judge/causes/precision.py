"""The right mathematics with the wrong rounding: another mode, a narrower format, one more cast."""

import math
from collections.abc import Iterator

import numpy as np

from tolmodel.formats import as_format, bf16, fp16, fp32, fp64, tf32
from tolmodel.judge.causes.errors import Errors, mean, rms
from tolmodel.judge.causes.finding import Finding
from tolmodel.judge.causes.registry import Rank, cause
from tolmodel.judge.outcome import FEWEST
from tolmodel.model.errors.one_rounding import ROUNDING
from tolmodel.report.layout import share

# A measured size fits a predicted one within this factor: the same rounding errs twice as much at
# one end of a binade as at the other.
FITS = 2.0
# The errors of up to six roundings, in units of one's. More are an accumulator's.
_FEW_ROUNDINGS = 2.5
_E5M2, _E4M3 = map(as_format, ("float8_e5m2", "float8_e4m3fn"))


def fits(measured: float, predicted: float) -> bool:
    return bool(predicted) and 1 / FITS < measured / predicted < FITS


@cause(Rank.CAST)
def nearest(errors: Errors) -> Iterator[Finding]:
    if any(x.name == "pull" and x.value > 0 for x in errors.outcome.exceeded):
        yield Finding("nearest", "results lean to the nearest value, not stochastically")


@cause(Rank.CAST)
def stored_narrow(errors: Errors) -> Iterator[Finding]:
    for fmt in (_E5M2, _E4M3, bf16, fp16, fp32):
        actual, expected = (
            np.array_equal(fmt.round(x), x) for x in (errors.actual, errors.expected)
        )
        narrower = fmt.precision < errors.format.precision
        if narrower and actual and not expected and errors.size <= fmt.eps:
            yield Finding(
                "lower_precision", f"every result is a {fmt} value: it passes through that"
            )
            return


@cause(Rank.CAST)
def truncation(errors: Errors) -> Iterator[Finding]:
    """Half a step toward zero at every place in a binade, where a gain grows along it."""
    if errors.count < 4 * FEWEST and not errors.exceeds("truncation"):
        return
    large = np.abs(errors.value) >= np.median(np.abs(errors.value))
    outward = (errors.error * np.sign(errors.value) / errors.inner_step)[large]
    place = (np.abs(errors.value) / errors.inner_step)[large]
    # A few large errors, as in one bad column, must not make up the half step.
    outward = outward.clip(-2, 2)
    average = mean(outward)
    as_gain = outward - place * mean(outward * place) / (mean(place * place) or 1)
    inside = mean((outward >= -1) & (outward <= 0))
    # Among like results a gain looks the same, but is rarely just half a step. The slack in each
    # comparison is that of a sample of this size.
    even = rms(outward - average) <= rms(as_gain) * (1.002 + 8 / errors.count)
    half = abs(average + 1 / 2) < 1 / 16 + 2 / math.sqrt(errors.count)
    if (half and even and inside > 0.9) or errors.exceeds("truncation"):
        yield Finding(
            "truncation",
            f"results lie {-average:.2f} ULP closer to zero on average and almost never further "
            f"from it, as from a truncating cast to {errors.format}",
        )


@cause(Rank.CAST)
def tf32_operands(errors: Errors) -> Iterator[Finding]:
    """Each factor moves by a rounding to 11 bits; truncated, it also shrinks by as much."""
    if not errors.facts.float32_product or not errors.spread or errors.few:
        return
    # The root of the sum of the terms' squares: a mean that they share adds up without it.
    offset, terms = mean(errors.value) ** 2, errors.facts.terms
    size = math.sqrt(max(1 - offset, 0) + offset / terms) if terms else 1.0
    noise = math.sqrt(2) * ROUNDING * tf32.unit_roundoff * size
    rounded = abs(errors.gain) < noise and not errors.grows(2)
    if fits(errors.noise, noise) and (rounded or fits(errors.gain, -tf32.eps / math.log(4))):
        if errors.facts.tried and "tf32" not in errors.platforms:
            return
        how = "rounded to TF32 or float16" if rounded else "truncated to TF32, as tl.dot does"
        yield Finding(
            "tf32",
            f"the relative error of {errors.size:.2g} is that of operands {how}. If that is meant, "
            'state input_precision="tf32"'
            + ', which library="triton" implies on a GPU'
            * (not rounded),
        )


def narrow_accumulator(errors: Errors) -> Finding:
    wanted = fp64 if errors.format == fp64 else errors.facts.accumulator
    return Finding(
        "narrow_accumulator",
        f"the relative error of {errors.size:.2g} is that of partial sums kept in a narrower "
        f"format than {wanted}",
    )


@cause(Rank.SIZE)
def more_roundings(errors: Errors) -> Iterator[Finding]:
    """Errors of a few more roundings to the result's format, or of many to a 16-bit one."""
    if not errors.spread or errors.few:
        return
    if errors.size <= _FEW_ROUNDINGS * ROUNDING * errors.format.unit_roundoff:
        differing = f" ({share(mean(errors.error != 0))} of the elements differ)" * errors.on_grid
        yield Finding(
            "extra_rounding",
            f"errors stay near one ULP{differing}, as from an extra rounding: one side keeps an "
            f"intermediate or a partial sum in {errors.format}, and the other does not"
            + ". If both should round alike, test for equality"
            * errors.on_grid,
        )
        return
    # A sequence of n additions errs by at most sqrt(n) roundings.
    terms, unit = errors.facts.terms, max(errors.format.unit_roundoff, bf16.unit_roundoff)
    within = terms > 1 and errors.size <= FITS * ROUNDING * unit * math.sqrt(terms)
    # Errors that owe nothing to the running sum, such as the inputs', are as large everywhere.
    if within and (abs(mean(errors.value)) > 1 / 2 or errors.grows(1.25)):
        yield narrow_accumulator(errors)


@cause(Rank.SIZE)
def platform(errors: Errors) -> list[Finding]:
    return errors.platforms


@cause(Rank.SIZE)
def narrower_inside(errors: Errors) -> Iterator[Finding]:
    if not errors.spread or errors.few or errors.platforms:
        return
    for fmt in (fp32, fp16, bf16, _E4M3):
        # From half of one rounding's error, as where only one operand is narrow, to a few's.
        roundings = errors.size / (ROUNDING * fmt.unit_roundoff)
        if fmt.precision < errors.format.precision and 1 / FITS < roundings < FITS * _FEW_ROUNDINGS:
            yield Finding(
                "lower_precision",
                f"the relative error of {errors.size:.2g} is the size of operands or intermediates "
                f"in {fmt}, or of a formula that is off by as little",
            )
            return
