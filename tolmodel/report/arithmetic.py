"""The estimate in words: its lines, how far the solver lies from it, and what moves it most."""

import math
import re
from typing import Any

from tolmodel import ops
from tolmodel.errors import NoUsefulTolerance, usual_errstate
from tolmodel.report import code
from tolmodel.report.layout import wrapped
from tolmodel.report.solution import Solution

# Within this factor the two numbers, or two bands, are told as the same.
_ALIKE = 1.1


def table(tol: Solution, width: int, *, split: bool = False) -> list[str]:
    """Python that can be pasted and run: each formula, then its value and its reason.

    With `split`, a formula that is wider than `width` takes several lines.
    """
    pad, found = max(len(line.name) for line in tol.estimate), []
    starts = [f"{line.name:{pad}} = {line.formula}" for line in tol.estimate]
    column = max((len(start) for start in starts if len(start) < width // 2), default=0)
    for line, start in zip(tol.estimate, starts, strict=True):
        comment = (
            f"{line.value:.3g}: {line.why}" if line.formula != f"{line.value:.3g}" else line.why
        )
        if len(start) > column:
            whole = f"{line.name:{pad}} = ({line.formula})"
            found += (
                wrapped(whole, width, "", " " * (pad + 4))
                if split and len(start) > width
                else [start]
            )
            found += wrapped(comment, width, *[" " * column + "  # "] * 2)
        else:
            found += wrapped(comment, width, f"{start:{column}}  # ", " " * column + "  # ")
    return found


def deciding(tol: Solution) -> str:
    """The formula of the number that makes up most of the band, with the figures that it takes."""
    larger = "atol" if tol.atol > tol.rtol * tol.analysis.distribution.mean_magnitude else "rtol"
    line = next(x for x in tol.estimate if x.name == larger)
    names = re.findall(r"[a-z]\w*", line.formula)
    given = ", ".join(f"{x.name} = {x.value:.3g}" for x in tol.estimate if x.name in names)
    forms = " = ".join(dict.fromkeys([line.formula, f"{line.value:.3g}"]))
    return f"{line.name} ~ {forms}" + f", with {given}" * bool(given)


def remarks(tol: Solution) -> list[str]:
    """What the estimate's constants are, and how the pair differs from it."""
    legend = tol._estimate.legend
    return [*[f"Here {'; '.join(legend)}"] * bool(legend), difference(tol)]


def difference(tol: Solution) -> str:
    """One sentence on how the pair differs from the estimate, and why."""
    values = dict(zip(tol.keys(), tol._estimate.pair, strict=True))
    parts = []
    for name, ours in zip(tol.keys(), tol, strict=True):
        if ours > _ALIKE * values[name] or values[name] > _ALIKE * ours:
            times = ours / values[name] if values[name] else 0
            near = 0.01 < times < 100
            parts.append(f"{name} is {times:.2g}x this" if near else f"{name} is {ours:.3g}")
    if not parts:
        return "The pair above, from a numerical solver, agrees with this within 10%"
    ratio = _band(tol, *tol._estimate.pair) / (_band(tol, *tol) or math.inf)
    moved = (tol.atol - values["atol"]) * (tol.rtol - values["rtol"]) < 0 and 1 / 2 < ratio < 2
    trade = ", and trades atol against rtol for the narrowest mean band" * moved
    return f"The solver's {' and '.join(parts)}: it also follows {tol._estimate.omits}{trade}"


@usual_errstate()
def effects(tol: Solution) -> list[tuple[dict[str, Any], float]]:
    """Other assumptions, and the factor by which each moves the estimate's band; largest first."""
    problem, op, found = tol.problem, ops.of(tol.problem), []
    base = _band(tol, *tol._estimate.pair)
    if not op.arguments or not base or tol.basis == "stated":
        return []
    for change in [
        *op.variations(problem),
        {"flake_rate": float(f"{problem.flake_rate / 1000:g}")},
    ]:
        try:
            other = op.estimate(ops.restate(problem, change))
        except (ValueError, TypeError, NoUsefulTolerance):  # It does not fit this description.
            continue
        ratio = _band(tol, *other.pair) / base if other else 1
        if ratio and not 1 / _ALIKE < ratio < _ALIKE:
            found.append((change, ratio))
    found.sort(key=lambda one: -abs(math.log(one[1])))
    # The largest few, and the best way to narrow the band.
    narrower = [one for one in found if one[1] < 1][:1]
    return found[:3] + [one for one in narrower if one not in found[:3]]


def effect(change: dict[str, Any], ratio: float) -> tuple[str, str]:
    """A change to the reference is left out where it only follows one to the kernel."""
    shown = dict([next(iter(change.items()))])
    factor = float(f"{max(ratio, 1 / ratio):.2g}")
    return code.keywords(shown), f"{factor:,g}x {'wider' if ratio > 1 else 'narrower'}"


def _band(tol: Solution, atol: float, rtol: float) -> float:
    return float(atol + rtol * tol.analysis.distribution.mean_magnitude)
