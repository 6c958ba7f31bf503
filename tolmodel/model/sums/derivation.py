"""The steps of a reduction's derivation, read off the comparison that gave its distribution."""

import math
from itertools import groupby

import numpy as np

from tolmodel.formats.format import ROUNDING_WORDS
from tolmodel.model.analysis import Step
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.numerics import exceeded
from tolmodel.model.sums.base import Stage, Sums
from tolmodel.model.sums.comparison import Comparison, Outcome, Side, typical_size
from tolmodel.model.sums.summation_trees import Level

# By whose accumulator it is that stalls.
STALL_ADVICE = {
    "kernel": "Accumulate in a wider format, add as a tree, or use fewer terms; if the kernel "
    "already does, say so with accum_dtype or order.",
    "reference": "Unless it is described, the reference has the kernel's accum_dtype and adds in "
    "any order. Describe it, as in reference=dict(order='tree'), or compare with float64 and pass "
    "reference='exact'.",
}


def derivation(comparison: Comparison, side: Side, other: Side | None, rate: float) -> list[Step]:
    """One step for each kind of rounding on each side. `rate` is one element's."""
    sums, dist = comparison.sums, comparison.distribution
    scale = sums.unit / side.divisor
    steps = [
        Step(
            "The size of the numbers",
            f"{sums.n:,} terms of about {sums.typical_term * sums.unit:.2g} each"
            + (f", divided by {side.divisor:,}," if side.divisor > 1 else "")
            + f" give E|result| = {sums.magnitude * scale:.3g}",
        )
    ]
    if typical_size(comparison.inputs, sums.weight):
        formula = "each operand moves by up to u of itself: " + _size(
            comparison.inputs, sums, scale
        )
        steps.append(Step("The two sides round their inputs differently", formula))
    steps += _side_steps("The kernel", comparison.actual, sums, scale)
    if other == side:
        steps.append(Step("The reference", "errs as much, independently: the variances add"))
    elif other is not None:
        steps += _side_steps("The reference", comparison.expected, sums, scale)

    deviation = np.sqrt(dist.error.variance) * sums.unit
    chance = 10.0 ** min(round(math.log10(rate) / 2), -1)
    usual, rare = (exceeded(deviation, sums.weight, share) for share in (0.5, chance))
    if rare > 1.2 * usual > 0:
        steps.append(
            Step(
                "The tail is heavier than a normal one, as larger partial sums err more",
                f"the deviation is {usual:.2g} for the median result, and {rare:.2g} for one in "
                f"{round(1 / chance):,}",
            )
        )
    return steps + dist.cast_steps()


def _side_steps(who: str, outcome: Outcome, sums: Sums, scale: float) -> list[Step]:
    steps = []
    for _, like in groupby(outcome.stages, key=lambda stage: _kind(stage.level)):
        stages = list(like)
        error = sum((stage.error for stage in stages), Error())
        count = sum(stage.roundings for stage in stages)
        followed = f"with the smaller and the exact sums counted, {_size(error, sums, scale)}"
        formula = f"{_by_hand(stages, sums)}; {followed}"
        steps.append(Step(f"{who} makes {count:,} {_kind(stages[0].level)}", formula))
    for name, error in outcome.extras.items():
        steps.append(Step(f"{who}: {name}", _size(error, sums, scale)))
    return steps


def _kind(level: Level) -> str:
    rounding = f"in {level.format}, rounded {ROUNDING_WORDS[level.rounding]}"
    if level.stores:
        return f"casts of partial sums to {level.format}"
    if level.core:
        cut = f"cut to {level.core.fraction_bits} fraction bits"
        return f"tensor-core steps of {level.core.width} products {cut}, stored {rounding}"
    if level.unordered:
        return f"additions {rounding}, in the worst order (a sequence)"
    return f"additions {rounding}, {'in pairs' if level.span <= 2 * level.part else 'in sequence'}"


def _by_hand(stages: list[Stage], sums: Sums) -> str:
    """The textbook estimate for the outermost of these levels, which a reviewer can check."""
    stage = stages[-1]
    peak = exceeded(stage.peak, sums.weight, 0.5) * sums.unit
    step = float(stage.level.format.spacing(peak))
    text = f"partial sums reach about {peak:.3g}, where an ULP is {step:.3g}"
    if len(stages) > 1:
        return f"{text}; each of the {len(stages)} levels adds ULP^2 / 12 for each of its sums"
    count = stage.roundings
    if stage.level.rounding == "truncate":
        return f"{text}; were all like that, {count:,} * ULP / 2 = {count * step / 2:.2g}"
    share = 6 if stage.level.rounding == "stochastic" else 12
    deviation = step * math.sqrt(count / share)
    return f"{text}; were all like that, ULP * sqrt({count:,} / {share}) = {deviation:.2g}"


def _size(error: Error, sums: Sums, scale: float) -> str:
    deviation = typical_size(Error(variance=error.variance), sums.weight) * scale
    bias = typical_size(Error(bias=error.bias, bias_radius=error.bias_radius), sums.weight) * scale
    biased = f" and a bias of {bias:.2g}" if bias > deviation / 10 else ""
    divided = " after the division" if scale != sums.unit else ""
    return f"a deviation of {deviation:.2g}{biased}{divided}"


def stall_warning(comparison: Comparison) -> str | None:
    """A warning if, in a tenth of the sums, an ordinary part falls under half an ULP."""
    if stall := _stall(comparison.actual, comparison.sums):
        return f"The {stall}, so the pair must be very wide. {STALL_ADVICE['kernel']}"
    if stall := _stall(comparison.expected, comparison.sums):
        return (
            f"The reference's {stall}, so the pair must be very wide. {STALL_ADVICE['reference']}"
        )
    return None


def _stall(outcome: Outcome, sums: Sums) -> str | None:
    """How an accumulator grows until an ordinary part is under half its ULP, if one does."""
    for stage in outcome.stages:
        level = stage.level
        if level.rounding == "stochastic" or level.span <= 2 * level.part:
            continue
        peak = exceeded(stage.peak, sums.weight, 0.1) * sums.unit
        part = max(math.sqrt(level.part) * sums.typical_term, sums.magnitude * level.part / sums.n)
        # The sum that has stalled may rest just below the binade that stops it.
        if float(level.format.spacing(1.05 * peak)) > 2 * part * sums.unit > 0:
            may = "can stall, if it adds in sequence" if level.unordered else "stalls"
            # The modelled peak may lie beyond the sum at which terms are first lost.
            peak = min(peak, 2 * part * sums.unit / level.format.eps * 2)
            return (
                f"{level.format} accumulator {may}: near {peak:.3g} a term of "
                f"{part * sums.unit:.3g} is under half an ULP and is lost"
            )
    return None
