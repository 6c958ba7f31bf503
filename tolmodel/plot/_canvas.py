"""What the pictures share: axes, colours, scales and the legend. rcParams are only read."""

from __future__ import annotations

import importlib
import math
import textwrap
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tolmodel.describe.kernel import PRODUCT_ARGUMENTS
from tolmodel.describe.problem import Problem
from tolmodel.report.assumptions import setting
from tolmodel.report.code import keywords
from tolmodel.report.tolerance import Tolerance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind safe palette. Dashes and markers tell series apart as well.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, GREY = "#CC79A7", "#56B4E9", "#808080"
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED)
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"
# Characters of the title's small type that fit in an inch.
_CHARACTERS = 14


def require_matplotlib() -> None:
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError(
            "Pictures need matplotlib. Run `pip install matplotlib` (the extra tolmodel[plot])"
        ) from error


def require_tolerance(tol: object) -> None:
    if not isinstance(tol, Tolerance):
        raise TypeError(f"tol must be what recommend returned; got {tol!r:.60}")


def axes(ax: Axes | None) -> Axes:
    """Called once the numbers are in, so that an error leaves no empty figure behind."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(7, 4.4), layout="constrained")[1]


def style(number: int) -> dict[str, Any]:
    """The look of one of several series."""
    looks = {"color": _COLOURS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: choices[number % len(choices)] for name, choices in looks.items()}


def magnitude_axis(ax: Axes, which: Literal["x", "y"], values: Any) -> tuple[float, float]:
    """A log scale around `values`, with a linear stretch down to 0 if some lie far below."""
    positive = values[values > 0] if values.any() else np.ones(1)
    # Beyond these, matplotlib's own arithmetic leaves float64.
    positive = np.clip(positive, max(1e-280, 1e-200 * positive.max()), 1e280)
    bulk, high = np.quantile(positive, 0.02, method="lower"), 1.5 * positive.max()
    if values.size and values.min() >= bulk / 10:
        low = positive.min() / 1.5
        getattr(ax, f"set_{which}scale")("log")
    else:
        linear = 10.0 ** math.floor(math.log10(bulk))
        decades = max(math.log10(high / linear), 1)
        low = -linear / 4
        getattr(ax, f"set_{which}scale")("symlog", linthresh=linear, linscale=decades / 9)
        ticks = linear * 10.0 ** np.arange(0, decades, math.ceil(decades / 7))
        getattr(ax, f"set_{which}ticks")([0, *ticks])
    getattr(ax, f"set_{which}lim")(low, high)
    return max(low, 0.0), high


def title(problem: Problem) -> str:
    """What is compared, and below it what the caller said of the kernel."""
    kernel = {name: value for name, value in problem.stated.items() if name in PRODUCT_ARGUMENTS}
    return f"{setting(problem)}\n{keywords(kernel)}"


def finish(ax: Axes, title: str, x: str, y: str) -> Axes:
    """Label the axes. The legend goes below them, where it covers nothing."""
    from matplotlib.transforms import ScaledTranslation

    inches = ax.figure.dpi_scale_trans
    width = ax.bbox.transformed(inches.inverted()).width
    # Long tick labels take their room from the axes, and so from the title.
    labels = [tick.get_text() for tick in ax.get_yticklabels()]
    room = _CHARACTERS * width - max((len(text) for text in labels if "$" not in text), default=0)
    lines = [textwrap.fill(line, max(int(room), 20)) for line in title.splitlines()]
    ax.set_title("\n".join(lines), loc="left", fontsize="medium", parse_math=False)
    ax.set(xlabel=x, ylabel=y)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, -0.5, inches),
        ncols=2 if width > 5 else 1,
        frameon=False,
        fontsize="small",
        markerscale=1.3,
    )
    return ax
