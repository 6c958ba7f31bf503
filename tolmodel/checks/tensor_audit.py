"""Which wrong outputs a pair would accept, from the expected values alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolmodel.describe.layout import slabs
from tolmodel.errors import usual_errstate
from tolmodel.formats import Array, Format, array_format, as_float64, check_dense, fp64, one_array
from tolmodel.model.analysis import GAIN
from tolmodel.report.judgement import Audit
from tolmodel.report.layout import share

_BETTER_TESTS = (
    "exact equality where both sides should round alike, small-integer inputs that make every sum "
    "exact, or a wider output format with a wider reference"
)
# What to change where even a one-ULP pair would pass a fault.
_HOPELESS = {
    "zeros": "every expected value is zero. Use inputs whose results are not",
    "sign": "every expected value is zero. Use inputs whose results are not",
    "constant": "the expected values are within a rounding of each other. Use wider inputs, of "
    "both signs",
    "gain": f"1% is within one ULP of these values. Use {_BETTER_TESTS}",
    "unchanged": "no element moves by more than one ULP. Exact equality is the right test, or "
    "make the change larger",
}


@dataclass
class _Extent:
    """What one pass over the finite expected values finds."""

    # For each fault, the largest |output - expected| - rtol |expected|: a smaller atol catches it.
    # The first is at the audited rtol and the second at one ULP.
    excess: dict[str, Array]
    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    under_ulp: int = 0
    change: float = 0.0


@usual_errstate()
def audit_tensor(atol: float, rtol: float, expected: Any, before: Any) -> Audit:
    expected, fmt = _read(expected, "expected")
    arrays = [expected]
    if before is not None:
        arrays.append(before := _read(before, "before")[0])
        if tuple(before.shape) != tuple(expected.shape):
            raise ValueError(
                f"before has shape {tuple(before.shape)}, and expected {tuple(expected.shape)}"
            )
    with np.errstate(over="ignore", invalid="ignore"):
        seen = _survey(arrays, atol, rtol, fmt)
    size = math.prod(expected.shape)
    if not seen.count:
        cause = "holds only NaN or infinities" if size else "is empty"
        raise ValueError(f"expected {cause}, so no tolerance is ever applied")

    rates = {fault: float(excess[0] > atol) for fault, excess in seen.excess.items()}
    notes = [
        f"For {size:,} expected value{'s' * (size != 1)} in {expected.dtype}, "
        f"from {seen.low:.3g} to {seen.high:.3g}.",
        "With no op named, how often a correct kernel fails is unknown.",
    ]
    if seen.count < size:
        notes.append(f"NaN and infinities ({size - seen.count:,}) are left out.")
    advice = [_advice(fault, seen) for fault, rate in rates.items() if not rate]
    if fmt and seen.under_ulp and (atol or rtol):
        advice.append(
            f"The pair is under one ULP of {fmt} for {share(seen.under_ulp / seen.count)} of the "
            f"elements, where it demands equality. Allow rtol={fmt.eps:.3g}, or assert equality."
        )
    elif fmt and not seen.under_ulp:
        advice.append(
            f"Every element may move by one ULP of {fmt}, so one rounding more or fewer passes, as "
            "it does any pair that allows for rounding. Against that, exact equality is the right "
            "test."
        )
    return Audit(atol, rtol, rates, notes=tuple(notes), advice=tuple(advice))


def _read(values: Any, argument: str) -> tuple[Any, Format | None]:
    """The array, and its format unless it holds integers."""
    check_dense(values, argument)
    if not hasattr(values, "dtype"):
        given, values = values, one_array(values, argument)
        if values.dtype.kind not in "biufc":
            raise TypeError(f"{argument} must be a tensor, an array or numbers; got {given!r:.60}")
    if str(values.dtype).removeprefix("torch.").startswith(("int", "uint", "bool")):
        return values, None
    return values, array_format(values, argument)


def _survey(arrays: list[Any], atol: float, rtol: float, fmt: Format | None) -> _Extent:
    grid, rtols = fmt or fp64, (rtol, fmt.eps if fmt else 0.0)
    seen = _Extent({})
    for expected, *before in _finite(arrays):
        size = np.abs(expected)
        errors = {"zeros": size, "sign": 2 * size}
        # A gain that only shows by overflowing is not one that the pair catches.
        errors["gain"] = np.abs(grid.round((expected * GAIN).clip(-grid.max, grid.max)) - expected)
        if before:
            errors["unchanged"] = np.nan_to_num(np.abs(before[0] - expected), nan=np.inf)
            seen.change = max(seen.change, errors["unchanged"].max())
        for fault, error in errors.items():
            excess = [(error - r * size).max() for r in rtols]
            seen.excess[fault] = np.maximum(seen.excess.get(fault, -np.inf), excess)
        seen.low, seen.high = min(seen.low, expected.min()), max(seen.high, expected.max())
        seen.count += size.size
        step = grid.spacing(size) * (size > 0)
        seen.under_ulp += int(np.count_nonzero(atol + rtol * size < step))
    if seen.count:
        constant = np.array([constant_excess(seen.low, seen.high, r, fmt) for r in rtols])
        seen.excess = {"zeros": seen.excess["zeros"], "constant": constant} | seen.excess
    return seen


def _finite(arrays: list[Any]) -> Iterator[list[Array]]:
    for pieces in slabs(*arrays):
        values: list[Array] = [as_float64(piece).ravel() for piece in pieces]
        finite = np.isfinite(values[0])
        if finite.any():
            yield values if finite.all() else [piece[finite] for piece in values]


def constant_excess(low: float, high: float, rtol: float, fmt: Format | None = None) -> float:
    """The least atol at which one value, of `fmt` if given, passes for all from low to high.

    For rtol < 1 both edges of the band rise with the value, so the two extremes decide.
    """
    if rtol >= 1:
        return 0.0  # Zero is in every band.
    above, below = high - rtol * abs(high), low + rtol * abs(low)
    best = above / 2 + below / 2
    best = float(fmt.round(best)) if fmt else best
    return max(above - best, best - below)


def _advice(fault: str, seen: _Extent) -> str:
    excess, at_one_ulp = seen.excess[fault]
    if at_one_ulp <= 0:
        return f"No pair can catch {fault} and allow a rounding: {_HOPELESS[fault]}."
    # Less half a percent, so that rounding to three digits cannot overshoot.
    # An excess as small as float64's own rounding is none.
    real = excess > 2**10 * fp64.eps * at_one_ulp / (GAIN - 1)
    fix = f"An atol under {0.995 * excess:.3g}" if real else "Only a smaller rtol"
    span = seen.high - seen.low
    why = {
        "zeros": f": the largest |expected| is {max(-seen.low, seen.high):.3g}",
        "constant": f", as may wider inputs of both signs: the values span {span:.3g}",
        "unchanged": f": the largest change is {seen.change:.3g}. Or make the change larger",
    }
    return f"{fix} catches {fault}{why.get(fault, '')}."
