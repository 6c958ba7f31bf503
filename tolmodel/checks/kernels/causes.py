"""The likeliest cause of a failure: the simplest fault that would leave these errors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tolmodel.checks.kernels.bands import Band, Codes, Verdict
from tolmodel.formats import Array, Format, bf16, fp16, fp32, tf32

# A fault explains the errors if no more than this share of their size is left without it.
_LEFT = 1 / 4
# Fewer elements fit any fault.
_FEWEST = 8
# The most that a few more roundings in the output's format move a result, in ULPs of a typical one.
_FEW_ULPS = 4

# The RMS error that operands cut to a format would cause; None if fn has no float32 product.
CutError = Callable[[Format], float | None]


def likeliest(band: Band | Codes, actual: Any, verdict: Verdict, fused: bool, cut: CutError) -> str:
    if isinstance(band, Codes):
        return (
            _region(verdict.outside) or "other decisions than fn's, too far from a tie for rounding"
        )
    special = verdict.outside & ~(np.isfinite(actual) & np.isfinite(band.exact))
    if (special & ~np.isfinite(actual)).any():
        return "NaN or infinity: an intermediate overflows, 0 / 0, or memory that was never written"
    if special.any():
        return "a finite value where the true result is NaN or infinite, as under a missing mask"
    if not actual.any():
        return "the result is all zeros or missing, as if never written"
    error = band.errors(actual)
    return (
        _truncation(band, error)
        or _fitted(band, error)
        or _local(band, error, verdict)
        or _precision(band, actual, error, cut)
        or _extra_rounding(band, error, fused)
        or "another computation than fn's: no gain, bias, region or lower precision explains it"
    )


def _rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.square(x)))) if x.size else 0.0


def _truncation(band: Band, error: Array) -> str | None:
    """It errs inward by half an ULP on average, for small and large mantissas alike."""
    step = band.format.spacing(band.exact)
    clear = (band.weight * step > 1 / 4) & (band.exact != 0)
    inward = (-error * np.sign(band.exact) / step)[clear]
    if len(inward) < _FEWEST or not 0.3 < inward.mean() < 0.65:
        return None
    # A gain would also push results past the next value down, or leave them rounded up.
    noisy = inward.std() > 0.45
    if not noisy and np.mean((inward < -0.05) | (inward > 1.05)) > 0.02:
        return None
    return f"a truncating cast: results are {inward.mean():.2f} ULP too near zero on average"


def _fitted(band: Band, error: Array) -> str | None:
    active = band.weight > 0
    scores, weight = (error * band.weight)[active], band.weight[active]
    signal, found = band.exact[active] * weight, []
    for pattern, words in (
        (signal, lambda x: f"a gain: results are {100 * x:+.3g}% off, as from a wrong scale"),
        (weight, lambda x: f"a bias: results are {x:+.3g} off, as from a wrong constant"),
    ):
        amount = float(pattern @ scores / (pattern @ pattern))
        left = _rms(scores - amount * pattern)
        # What is left may be the rounding itself, whose scores have an RMS of 1 at most.
        if left < max(_LEFT * _rms(scores), min(1.25, 0.9 * _rms(scores))):
            found.append((left, words(amount)))
    return min(found)[1] if found and len(scores) > 1 else None


def _local(band: Band, error: Array, verdict: Verdict) -> str | None:
    if verdict.outside.any():
        # A fault that is everywhere also leaves the other elements near their limits.
        box = np.ix_(*_indices(verdict.outside))
        rest = band.weight > 0
        rest[box] = False
        if verdict.worst.used > 2 and _rms((error * band.weight)[rest]) < 1.5:
            return _region(verdict.outside)
    failed = [x for x in verdict.findings if x.used > 1 and x.test != "element"]
    if failed and all(any(i is not None for i in x.where) for x in failed):
        return f"a fault in one slice, {place(failed[0].where)}"
    return None


def _indices(outside: Any) -> list[Any]:
    axes = range(outside.ndim)
    return [np.flatnonzero(outside.any(tuple(j for j in axes if j != i))) for i in axes]


def _region(outside: Any) -> str | None:
    indices, spans = _indices(outside), []
    if np.prod([len(x) for x in indices]) > outside.size / 2:
        return None
    for found, length in zip(indices, outside.shape, strict=True):
        first, last = found[0], found[-1] + 1
        if len(found) == 1:
            spans.append(str(first))
        elif len(found) > (last - first) / 2:
            spans.append(":" if last - first > 0.9 * length else f"{first}:{last}")
        else:
            spans.append(f"({', '.join(map(str, found[:6]))}{', ...' * (len(found) > 6)})")
    return f"some rows or one tile, as from a wrong mask or index: only [{', '.join(spans)}] is off"


def _precision(band: Band, actual: Array, error: Array, cut: CutError) -> str | None:
    if not band.format.holds(fp32):
        return None
    size = _rms(error)
    relative = size / (_rms(band.exact[np.isfinite(band.exact)]) or 1)
    for fmt in (bf16, fp16, fp32):
        if not fmt.holds(band.format) and np.array_equal(fmt.round(actual), actual, equal_nan=True):
            return f"lower precision: every result is a {fmt} value"
    if band.format == fp32 and fp16.unit_roundoff / 16 < relative < 16 * bf16.unit_roundoff:
        # The simulated cut covers truncation, which errs about twice as much as rounding.
        for fmt, words, name in ((tf32, "TF32 or float16", "tf32"), (bf16, "bfloat16", "bf16")):
            if (expected := cut(fmt)) and expected / 6 < size < 1.3 * expected:
                return (
                    f"lower precision: the errors are those of products whose operands are cut to "
                    f"{words}. If that is meant, pass input_precision={name!r}"
                )
    for fmt in (fp32, fp16, bf16):
        if not fmt.holds(band.format) and 1 / 8 < relative / fmt.unit_roundoff < 2:
            return f"lower precision: the errors are the size of operands or intermediates in {fmt}"
    return None


def _extra_rounding(band: Band, error: Array, fused: bool) -> str | None:
    if _rms(error) > _FEW_ULPS * band.format.eps * _rms(band.exact[np.isfinite(band.exact)]):
        return None
    advice = ". If the kernel may round as eager code does, leave out fused=True" * fused
    return (
        f"an extra rounding, such as an intermediate or a partial sum kept in {band.format}, or an "
        f"approximation of that size{advice}"
    )


def place(where: tuple[int | None, ...]) -> str:
    return f"[{', '.join(':' if i is None else str(i) for i in where)}]"
