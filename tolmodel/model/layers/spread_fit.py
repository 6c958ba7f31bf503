"""The pair for results that span many binades, as a peaked softmax's do.

The ordinary fit searches rtol evenly up to where it alone would cost as much as the pair at the
floor. Where a few results are thousands of times the mean, the best rtol is lost near the start of
that range, so it is first found to within a factor.
"""

from dataclasses import replace

from tolmodel.describe.problem import Problem
from tolmodel.model.analysis import Analysis, Step
from tolmodel.model.fit import (
    comparison_margin,
    narrowest_pair,
    round_up,
    rtol_floor,
    smallest_atol,
)

_FACTOR = 2.0
# Up to this many times the best band, the ordinary search resolves it to within about 10%.
_RESOLVED = 3.0


def with_pair(problem: Problem, analysis: Analysis) -> Analysis:
    """The analysis with its pair, if the ordinary fit would miss it."""
    law, rate, (floor, _) = analysis.law, problem.element_rate, rtol_floor(problem)
    magnitude, rtol = law.mean_magnitude, floor
    if not magnitude:
        return analysis
    atol = smallest_atol(law, rate, floor, guess=floor * magnitude)
    at_floor = best = atol + floor * magnitude
    start = floor
    while (rtol := rtol * _FACTOR) * magnitude < best:
        # One look tells whether this rtol gains enough to be worth solving for.
        room = best / _FACTOR**0.5 - rtol * magnitude
        if room > 0 and law.failure_rate(room, rtol) <= rate:
            atol = smallest_atol(law, rate, rtol, guess=room)
            best, start = atol + rtol * magnitude, rtol
    if at_floor <= _RESOLVED * best:
        return analysis

    # Below `start`, the least rtol that needs no more atol than it does.
    low, high = max(start / _FACTOR, floor), start
    for _ in range(7):
        middle = (low + high) / 2
        enough = law.failure_rate(atol + 0.02 * best, middle) <= rate
        low, high = (low, middle) if enough else (middle, high)
    atol, rtol = narrowest_pair(law, rate, high)
    margin = comparison_margin(problem)
    pair = round_up(atol * margin), round_up(rtol * margin)
    steps = (
        Step(
            "Share the flake rate among the elements",
            f"{problem.flake_rate:g} / {max(problem.numel, 1):,} = {rate:.3g} each",
        ),
        Step(
            "Solve for the narrowest mean band that fails no more often",
            f"atol + rtol * E|expected| = {atol:.3g} + {rtol:.3g} * {magnitude:.3g} "
            f"= {atol + rtol * magnitude:.3g}",
        ),
        Step(
            "Round up to three digits",
            f"after a factor {margin:.4f} for the assertion's own arithmetic, " * (margin > 1)
            + f"atol = {pair[0]:g}, rtol = {pair[1]:g}",
        ),
    )
    return replace(analysis, pair=pair, steps=analysis.steps + steps)
