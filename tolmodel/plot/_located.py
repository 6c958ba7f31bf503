"""The picture of where a model goes wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tolmodel.checks.models.located import Located, title
from tolmodel.errors import usual_errstate
from tolmodel.plot import _canvas as canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOKS = {
    "noise": ("rounding explains it", canvas.BLUE, ".", 14),
    "unclear": ("unclear", canvas.ORANGE, "s", 20),
    "suspect": ("suspect", canvas.RED, "^", 45),
}
# An exact module is drawn at this height.
_LOWEST = 0.05


@usual_errstate()
def located(found: Located, *, ax: Axes | None = None) -> Axes:
    """Each module's own error over the expected one, in the order in which they finish.

    Exact modules lie along the bottom, and those with an infinite or NaN output along the top.
    """
    canvas.require_matplotlib()
    if not isinstance(found, Located):
        raise TypeError(f"found must be what locate returned; got {found!r:.60}")
    ratios = np.array([x.ratio for x in found.modules])
    top = 3 * ratios[np.isfinite(ratios)].max(initial=2)
    ratios = np.clip(ratios, _LOWEST, top)
    verdicts = np.array([x.verdict for x in found.modules])
    ax = canvas.axes(ax)
    ax.axhline(1, color=canvas.GREY, linestyle="--", label="as expected")
    for verdict, (label, colour, marker, size) in _LOOKS.items():
        if (places := np.flatnonzero(verdicts == verdict)).size:
            ax.scatter(places, ratios[places], size, colour, marker=marker, label=label)
    ax.set_yscale("log")
    ax.set_ylim(_LOWEST / 1.5, top * 1.5)
    ax.locator_params("x", integer=True)
    heading = "No module is suspect" if found.first is None else f"First: {title(found.first)}"
    return canvas.finish(ax, heading, "module, in order of finishing", "error / expected error")
