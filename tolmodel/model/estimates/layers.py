"""The estimates for layers: an inner sum, a few single roundings, and what is stored in 16 bits."""

import math
from collections.abc import Sequence

from tolmodel.describe.problem import Problem
from tolmodel.model.estimates.arithmetic import (
    RMS,
    Estimate,
    deviation_of,
    half_ulp,
    moments,
    number,
)
from tolmodel.model.estimates.sums import Terms, of_side, write
from tolmodel.model.layers.outputs import runs
from tolmodel.model.layers.roundings import Run
from tolmodel.model.sums.comparison import Side
from tolmodel.platforms.intermediates import DIFFERENCES

_OMITS = "each row's own values, and the rows that err most"


def _sides(problem: Problem) -> list[Run]:
    """The kernel, and a reference that rounds as coarsely."""
    actual, other = runs(problem)
    return [actual, *[x for x in [other] if x and x.accum.precision <= actual.accum.precision]]


def _row_sum(sheet: Estimate, problem: Problem, n: int, spread: float) -> str:
    """Add the lines for a sum of positive terms, and `total`: its relative error."""
    sides = _sides(problem)
    terms = Terms(
        n, sides[0].accum.precision, min(spread, math.sqrt(n)), True, problem.element_rate
    )
    sources = [x for run in sides for x in of_side(sheet, Side(run.kernel, (run.accum,), 2), terms)]
    parts = write(sheet, problem, sources, True, most=2)[1]
    sheet.add("total", " + ".join(parts) or "0", "the relative error of a row's sum")
    return "total"


def _narrow(sheet: Estimate, sides: Sequence[Run], sizes: Sequence[str]) -> list[str]:
    """Add a line for the values of these sizes that a 16-bit kernel may store on the way."""
    out = sides[0].kernel.out_dtype
    if not sizes or not sides[0].stored:
        return []
    both = " * 2" * all(run.stored for run in sides[1:]) * (len(sides) > 1)
    why = f"storing {', '.join(sides[0].stored)} in {out}"
    total = sizes[0] if len(sizes) == 1 else f"({' + '.join(sizes)})"
    why += ", on both sides" * bool(both)
    sheet.add(
        "stored", f"{half_ulp(out)} * {total}{both}".replace(" * 1 ", " ").removesuffix(" * 1"), why
    )
    return ["stored"]


def _cast_inputs(sheet: Estimate, run: Run, size: str) -> list[str]:
    if run.rounded_to is None:
        return []
    sheet.add("inputs", f"{half_ulp(run.rounded_to)} * {size}", f"casting x to {run.rounded_to}")
    return ["inputs"]


def of_softmax(problem: Problem, *, logarithm: bool, one_result: bool) -> Estimate:
    """The relative error of a softmax is the absolute error of its logarithm."""
    sheet, sides, n = Estimate(omits=_OMITS), _sides(problem), problem["n"]
    run, spread = sides[0], deviation_of(problem.inputs[0])
    sheet.add_z(problem)
    parts = [_row_sum(sheet, problem, n, math.sqrt(math.expm1(min(spread, 9) ** 2)))]
    sheet.omits = _OMITS
    ulps, log = run.kernel.device.function_ulps, max(math.log(n), 1)
    gap = number(max(spread * math.sqrt(2 * log), 1))
    size = number(log + spread**2 / 2 if spread < 2 else float(gap))
    rounded = f"its result is near {size}" if logarithm else f"x - max, near {gap}, rounds twice"
    sheet.add(
        "single",
        f"{half_ulp(run.accum)} * ({2 * ulps} + {size if logarithm else f'2 * {gap}'})"
        + " * sqrt(2)" * (len(sides) > 1),
        f"{'log' if logarithm else 'exp'} errs by {ulps} ULP, and {rounded}",
    )
    parts += ["single", *_cast_inputs(sheet, run, f"2 * {gap}")]
    if not logarithm:
        parts += _narrow(sheet, sides, ["1"])
        sheet.add_pair(problem, [number(run.kernel.out_dtype.smallest_subnormal)], parts)
        return sheet
    parts += _narrow(sheet, sides, ["1", f"{size} / 2", *["1"] * (DIFFERENCES in run.stored)])
    if not one_result or log < 2 * spread**2:
        return sheet.add_pair(problem, parts, [])
    # No result is near zero, so rtol can carry an absolute error.
    return sheet.add_pair(problem, [], [f"({' + '.join(parts)}) / {size}"])


def of_norm(problem: Problem, *, centred: bool) -> Estimate:
    """The root halves the sum's relative error. The mean's error stays where a result is small."""
    sheet, sides, n = Estimate(), _sides(problem), problem["n"]
    run, (mean, _), spread = sides[0], moments(problem.inputs[0]), deviation_of(problem.inputs[0])
    u, both = half_ulp(run.accum), " * sqrt(2)" * (len(sides) > 1)
    sheet.add_z(problem)
    total, sheet.omits = _row_sum(sheet, problem, n, math.sqrt(2)), _OMITS
    ulps, offset = run.kernel.device.function_ulps, abs(mean) / (spread or 1)
    if centred and problem["variance"] == "one_pass":
        total += f" * {number(1 + offset**2)}"
    why = f"rsqrt errs by {ulps} ULP, and each product is rounded"
    sheet.add("single", f"{u} * {2 * ulps + len(problem.inputs)}{both}", why)
    relative = [f"{total} / 2", "single", *_cast_inputs(sheet, run, "1")]
    relative += _narrow(sheet, sides, ["1"] * (len(problem.inputs) > 1))
    if not centred:
        return sheet.add_pair(problem, [number(run.kernel.out_dtype.smallest_subnormal)], relative)
    cancelling = f"{RMS} * {u} * z**2 / (2 * pi){both}"
    if offset * math.sqrt(n) > 1:
        cancelling += f" + {number(offset)} * (total + {u})"
    sheet.add("shift", cancelling, "the error of the row's mean, in its deviations")
    absolute = [f"shift * {number(moments(x)[1])}" for x in problem.inputs[1:2]] or ["shift"]
    for bias in problem.inputs[2:]:
        # Where the bias cancels the product, what was relative to that product remains.
        absolute.append(f"{number(moments(bias)[1])} * z / 2 * ({' + '.join(relative)})")
    return sheet.add_pair(problem, absolute, relative)


def of_attention(problem: Problem) -> Estimate:
    """Each weight errs on its own, so the result errs by that share of its own deviation."""
    sheet, sides, n, width = Estimate(), _sides(problem), problem["seq_len"], problem["head_dim"]
    run, both = sides[0], " * sqrt(2)" * (len(sides) > 1)
    (_, q), (_, k), (mean, v) = map(moments, problem.inputs)
    scores, u = q * k * problem["score_scale"] * math.sqrt(width), half_ulp(run.accum)
    sheet.add_z(problem)
    # The rows that set atol: the shortest, or the one in a run whose weights are most uneven.
    top = scores * math.sqrt(2 * math.log(n * max(problem.numel // width, 1)))
    keys = 1 if problem["causal"] else 1 + n * math.exp(min(scores**2 / 2, 50) - min(top, 100))
    keys = min(keys**2, n)
    why = "the deviation of a result, in the row that leans on the fewest keys"
    sheet.add("size", f"{number(v)} / sqrt({number(keys)})", why)
    cut = run.kernel.input_precision or run.rounded_to
    each = f"{half_ulp(cut)} * sqrt(2)" if cut else f"{u} * sqrt({width} / 2)"
    why = "each weight errs as its score does" + f", from operands in {cut}" * bool(cut)
    sheet.add("scores", f"{RMS} * {each} * {number(max(scores, 1))}{both}", why)
    sheet.add("adding", f"{RMS} * {u} * sqrt({n} / 2){both}", f"{n:,} additions in {run.accum}")
    parts = ["scores", "adding"]
    if problem["style"] != "math" and not problem.dtype.holds(run.accum):
        why = f"the weights are stored in {problem.dtype}"
        sheet.add("weights", f"{RMS} * {half_ulp(problem.dtype)}{both}", why)
        parts.append("weights")
    noise, sheet.omits = f"hypot({', '.join(parts)})", _OMITS
    one_signed = abs(mean) > v / 2
    return sheet.add_pair(problem, [f"z * size * {noise}"], ["z * adding"] * one_signed)
