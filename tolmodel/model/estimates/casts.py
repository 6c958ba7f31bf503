"""The estimates for roundings of given values: one cast, the mean of many, and scaled codes."""

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked
from tolmodel.describe.problem import Problem
from tolmodel.formats import Format, ulp
from tolmodel.formats.scaled import Scaled
from tolmodel.model.estimates.arithmetic import MEAN, Estimate, code_step, half_ulp, number
from tolmodel.model.fit import rtol_floor
from tolmodel.model.stochastic.draw_mean import averaging_kernels


def _with_ulp(fmt: Format) -> Estimate:
    sheet = Estimate()
    sheet.add("ulp", number(fmt.eps), f"{fmt}'s largest relative step")
    return sheet


def of_cast(problem: Problem, whole_step: bool) -> Estimate:
    """A rounding errs by half a step or by a whole one, and nothing else errs."""
    sheet, share = _with_ulp(problem.dtype), "" if whole_step else " / 2"
    sheet.add("atol", number(problem.dtype.smallest_subnormal) + share, _SUBNORMAL)
    why = "either neighbour may be taken" if whole_step else "the nearer neighbour is taken"
    sheet.add("rtol", f"ulp{share}", why)
    sheet.omits = "which values the inputs really take"
    return sheet


def of_budget(fmt: Format, ulps: float, scale: float) -> Estimate:
    sheet = _with_ulp(fmt)
    sheet.add("atol", f"{ulps:g} * {number(ulp(scale, fmt))}", f"the budget, in ULPs of {scale:g}")
    sheet.add("rtol", f"{ulps:g} * ulp", "the budget, for larger results")
    return sheet


def of_draw_mean(problem: Problem) -> Estimate:
    """Halfway between two neighbours, a draw has its largest deviation: half a step."""
    fmt, n, kernels = problem.dtype, problem["n"], averaging_kernels(problem)
    sheet, paired = _with_ulp(fmt), len(kernels) == 2
    sheet.add(
        "sigma",
        f"ulp / (2 * sqrt({n}{' / 2' * paired}))",
        "a coin toss between two neighbours" + ", on both sides" * paired,
    )
    sheet.add_z(problem, most="ulp / sigma" * (n < 64))
    parts = ["z * sigma"]
    if (bits := problem["random_bits"]) and not paired:
        parts += _if_it_matters(sheet, "bias", f"ulp * 2**-{bits}", f"of only {bits} random bits")
    why = f"adding the draws in {kernels[0].accum_dtype}: like values repeat their errors"
    drift = " + ".join(_drift(kernel, fmt, n) for kernel in kernels)
    drifts = _if_it_matters(sheet, "drift", f"min({drift}, 1)", why)
    parts += drifts
    floor, name = rtol_floor(problem)
    parts += _if_it_matters(sheet, "cast", number(floor), name.partition(",")[0])
    subnormal = max(x.smallest_normal for x in (fmt, problem.kernel.out_dtype))
    sheet.add("rtol", " + ".join(parts), "for the worst input, just above a power of two")
    # So near zero, the draws add exactly.
    sheet.add("atol", f"{'z * sigma' if drifts else 'rtol'} * {number(subnormal)}", _SUBNORMAL)
    sheet.omits = "the binomial's exact tail" + " over the described inputs" * bool(problem.inputs)
    if drifts:
        sheet.omits = "the worst case of each partial sum's rounding"
    return sheet


def _drift(kernel: Kernel, fmt: Format, n: int) -> str:
    """Half a step of each partial sum, over n. The first draws add exactly: they have few bits."""
    accum, order = kernel.accum_dtype, kernel.order
    u, exact = half_ulp(accum), min(2 ** max(accum.precision - fmt.precision, 0), n)
    if order == "tree":
        return f"{u} * log2({n} / {exact})"
    if isinstance(order, Blocked):
        return f"{MEAN} * {u} * ({order.size} + {n} / {order.size}) / 2"
    return f"{MEAN} * {u} * ({n} - {exact}**2 / {n}) / 2"


def _if_it_matters(sheet: Estimate, name: str, formula: str, why: str) -> list[str]:
    if sheet.value(formula) < sheet.value("z * sigma") / 20:
        return []
    sheet.add(name, formula, why)
    return [name]


def of_codes(problem: Problem, fmt: Scaled, against_codes: bool) -> Estimate:
    """Codes err like a cast, in steps that the largest value of a group sets."""
    sheet, whole = Estimate(), against_codes or fmt.rounding != "nearest"
    share = "" if whole else " / 2"
    why = "the smallest step, under the scale of the largest value in any run"
    sheet.add("step", code_step(fmt, problem.inputs[0], problem.numel / problem.flake_rate), why)
    why = "a code may be either neighbour" if whole else "the nearer code is taken"
    sheet.add("atol", f"step{share}", why)
    if fmt.is_integer:
        floor, name = rtol_floor(problem)
        sheet.add("rtol", number(floor), name.partition(",")[0])
    else:
        sheet.add("rtol", number(fmt.element.eps) + share, f"the same, in ULPs of {fmt.element}")
    sheet.omits = "every scale that a group can have, and the codes that saturate under it"
    return sheet


_SUBNORMAL = "for subnormal values"
