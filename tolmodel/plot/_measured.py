"""The pictures that hold a pair against real errors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tolmodel.api import verify
from tolmodel.describe import values
from tolmodel.errors import usual_errstate
from tolmodel.formats import Array
from tolmodel.plot import _canvas as canvas
from tolmodel.plot import _errors as errors
from tolmodel.report.layout import pair
from tolmodel.report.tolerance import Tolerance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A large tensor is drawn as this many evenly spaced elements, and this many of the worst.
_EVEN, _WORST = 3000, 300
# The shares of the band at which the measured tail is counted.
_SHARES = np.geomspace(1e-4, 1e4, 1601)


@usual_errstate()
def band(
    tol: Tolerance,
    actual: Any = None,
    expected: Any = None,
    *,
    ax: Axes | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    **verify_options: Any,
) -> Axes:
    """The band `atol + rtol * |expected|` against real errors, by magnitude.

    The errors are `actual - expected`. With no tensors they come from `verify(tol)`, which takes
    the remaining keywords. A large result is drawn as a sample that includes its worst elements.
    `atol` and `rtol` add another pair, dashed, for comparison.
    """
    canvas.require_matplotlib()
    canvas.require_tolerance(tol)
    other = (
        tol.atol if atol is None else values.non_negative(atol, "atol"),
        tol.rtol if rtol is None else values.non_negative(rtol, "rtol"),
    )
    if sides := errors.tensors(actual, expected, verify_options):
        series = {"errors": _sample(tol, *sides)}
    else:
        result = verify(tol, **verify_options)
        if not result.devices:
            raise ValueError(f"no kernel could be run: {dict(result.skipped)}")
        series = {
            name + " (emulated)" * (run.emulated and "emulated" not in name): (
                np.array(run._sample).T,
                run.trials * run.elements,
                f"worst at {run.used:.2f} of the band",
            )
            for name, run in result.devices.items()
        }

    ax = canvas.axes(ax)
    points = np.abs(np.hstack([sample for sample, _, _ in series.values()]))
    points = points[:, np.isfinite(points).all(axis=0)]
    low, high = canvas.magnitude_axis(ax, "x", points[0])
    magnitude = np.union1d(low, np.geomspace(low or high * 1e-40, high, 800))
    allowed, compared = (a + r * magnitude for a, r in (tol, other))
    # Where few errors are above zero, the band itself sets the scale.
    some = tol.atol + tol.rtol * points[0, ::20]
    canvas.magnitude_axis(ax, "y", np.append(points[1], [*some, allowed[-1], compared[-1]]))
    ax.plot(magnitude, allowed, color=canvas.GREY, lw=2, label=f"recommended: {tol}")
    ax.fill_between(magnitude, 0, allowed, color=canvas.GREY, alpha=0.12, lw=0)
    if other != tuple(tol):
        ax.plot(
            magnitude,
            compared,
            "--",
            color=canvas.PURPLE,
            lw=2,
            zorder=3,
            label=f"other: {pair(*other)}",
        )
    for number, (name, (sample, count, verdict)) in enumerate(series.items()):
        inside = np.abs(sample[:, (errors.used(tol, *sample) <= 1) & np.isfinite(sample[0])])
        size = f"{sample.shape[1]:,} of " * (sample.shape[1] < count) + f"{count:,}"
        look: dict[str, Any] = canvas.style(number) | {
            "linestyle": "",
            "ms": 3,
            "mew": 0,
            "alpha": 0.6,
        }
        ax.plot(*inside, **look, label=f"{name}: {size} element{'s' * (count != 1)},\n{verdict}")
    if (outside := errors.used(tol, *points) > 1).any():
        ax.plot(*points[:, outside], "x", color=canvas.RED, ms=4, label="outside the band")
    return canvas.finish(ax, canvas.title(tol.problem), "|expected|", "|actual - expected|")


def _sample(tol: Tolerance, actual: Any, expected: Any) -> tuple[Array, int, str]:
    """Rows of expected values and errors, how many they stand for, and a verdict on them all."""
    count = math.prod(actual.shape)
    stride, seen, outside, not_finite = -(-count // _EVEN) | 1, 0, 0, 0
    even = []
    worst: Array = np.empty((4, 0))
    for wanted, error in errors.between(actual, expected):
        used = errors.used(tol, wanted, error)
        outside += int(np.sum(used > 1))
        not_finite += int(np.sum(~np.isfinite(error)))
        rows = np.stack([wanted, error, used, seen + np.arange(len(used))])
        chosen, seen = rows[3] % stride == 0, seen + len(used)
        even.append(rows[:, chosen])
        worst = np.hstack([worst, rows[:, ~chosen & np.isfinite(error)]])
        worst = worst[:, np.argpartition(-worst[2], min(_WORST, worst.shape[1]) - 1)[:_WORST]]
    kept = np.hstack([*even, worst])
    verdict = f"{outside:,} outside" if outside else f"worst at {kept[2].max():.2f} of the band"
    return kept[:2], count, verdict + f" ({not_finite:,} NaN or infinite)" * bool(not_finite)


@usual_errstate()
def tail(
    tol: Tolerance,
    actual: Any = None,
    expected: Any = None,
    *,
    ax: Axes | None = None,
    kernel: Callable[..., Any] | None = None,
    device: object = None,
    trials: int | None = None,
    elements: int | None = None,
    seed: int | None = None,
) -> Axes:
    """The share of elements whose error passes each fraction of the band: model and measurement.

    The model errs on the high side, so a correct kernel's curve lies on or below it. With no
    tensors, the errors come from the kernels that `verify` runs on one `device`, the CPU by
    default; the other keywords are as for `verify`.
    """
    canvas.require_matplotlib()
    canvas.require_tolerance(tol)
    run: dict[str, Any] = dict(
        device=device, kernel=kernel, trials=trials, elements=elements, seed=seed
    )
    sides = errors.tensors(actual, expected, run)
    pieces = errors.between(*sides) if sides else errors.of_kernels(tol, **run)
    counts = np.zeros(len(_SHARES) + 1)
    for piece in pieces:
        counts += np.bincount(_SHARES.searchsorted(errors.used(tol, *piece)), minlength=len(counts))
    total = counts.sum()
    measured = (total - counts.cumsum()[:-1]) / total

    widest = max(1.25, 1.1 * _SHARES[measured > measured[-1]].max(initial=0))
    shares = np.union1d(np.linspace(0, 1.25, 126), np.linspace(0, widest, 11))
    predicted = [tol.analysis.distribution.failure_rate(x * tol.atol, x * tol.rtol) for x in shares]
    rate = tol.problem.element_rate
    label = f"measured on {total:,.0f} element{'s' * int(total != 1)}"
    if not measured[0]:
        label += f":\nnone above {_SHARES[0]:g} of the band"

    ax = canvas.axes(ax)
    if widest > 4:
        ax.set_xscale("symlog", linthresh=1)
    ax.set(xlim=(0, widest), ylim=(min(rate, 1 / total) / 30, 2), yscale="log")
    ax.plot(shares, predicted, "--", color=canvas.ORANGE, lw=2, label="predicted")
    ax.plot(_SHARES, np.where(measured > 0, measured, np.nan), color=canvas.BLUE, label=label)
    ax.axvline(1, color=canvas.GREY, lw=1)
    ax.plot(1, rate, "D", color=canvas.GREY, label=f"promised: {rate:.2g} outside the band")
    return canvas.finish(
        ax,
        canvas.title(tol.problem),
        "|actual - expected| / (atol + rtol * |expected|)",
        "share of elements with a larger error",
    )
