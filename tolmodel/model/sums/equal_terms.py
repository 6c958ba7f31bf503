"""Sums of equal terms. Nothing in them is random, so they are worked out exactly."""

from fractions import Fraction
from functools import cache

from tolmodel.model.sums.summation_trees import Level, Plan


def is_deterministic(plan: Plan) -> bool:
    """Whether the plan fixes every rounding: a known order and length, and no random bits."""
    return all(x.biases_cancel and not (x.core or x.rounding == "stochastic") for x in plan)


def constant_errors(term: float, n: int, plan: Plan, *, last_is_cast: bool) -> list[float]:
    """The error of the sum of n copies of `term`, for each usual way to build the plan's order."""
    exact = Fraction(term)

    @cache
    def by_plan(length: int, depth: int) -> Fraction:
        """The sum of `length` terms by the level at `depth`, before its last rounding."""
        level = plan[depth]

        def part(size: int) -> Fraction:
            return _rounded(by_plan(size, depth - 1), plan[depth - 1]) if depth else exact

        count, rest = divmod(length, level.part)
        if not rest:
            return _chain(part(level.part), count, level)
        whole = _rounded(_chain(part(level.part), count, level), level) if count else 0
        return whole + part(rest)

    totals = [by_plan(n, len(plan) - 1)]
    last = plan[-1]
    if len(plan) > 1 and all(level.format == last.format for level in plan):
        # The outer additions may also be a tree of another shape, over terms or over blocks.
        size = plan[0].span if plan[0].span > 2 and n % plan[0].span == 0 else 1
        leaf = _rounded(by_plan(size, 0), last)
        if size > 1 or plan[0].span == 2:
            totals += [shape(leaf, n // size, last) for shape in (_halved, _folded, _paired)]
    return [
        float((total if last_is_cast else _rounded(total, last)) - n * exact) for total in totals
    ]


def _rounded(x: Fraction, level: Level) -> Fraction:
    step = _spacing(x, level)
    return step * (round(x / step) if level.rounding == "nearest" else int(x / step))


def _spacing(x: Fraction, level: Level) -> Fraction:
    # Exact for the binary fractions that occur here, where float(x) could round up a binade.
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    return Fraction(2) ** (max(exponent, level.format.min_exponent) + 1 - level.format.precision)


def _chain(part: Fraction, count: int, level: Level) -> Fraction:
    """Equal parts added in sequence. The increment settles in each binade, which is skipped."""
    if count == 1:
        return part
    total, left, previous = _rounded(part, level), count - 2, None
    while left > 0:
        step, increment = _spacing(total, level), _rounded(total + part, level) - total
        if not increment:
            break
        room = (step * 2**level.format.precision - abs(total) - 2 * abs(part)) // abs(increment)
        times = min(max(room, 1), left) if previous == (step, increment) else 1
        total, left, previous = total + times * increment, left - times, (step, increment)
    return total + part


def _halved(leaf: Fraction, count: int, level: Level) -> Fraction:
    """Each half is summed, and then the two are added."""

    @cache
    def held(size: int) -> Fraction:
        return leaf if size == 1 else _rounded(held(size // 2) + held(size - size // 2), level)

    return held(count // 2) + held(count - count // 2)


def _folded(leaf: Fraction, count: int, level: Level) -> Fraction:
    """Entry i takes entry i + half, over a length padded to a power of two, as a GPU block does."""
    # The entries hold `full` or, towards the end, one term fewer.
    width = 1 << (count - 1).bit_length()
    full, short, fulls = leaf, Fraction(0), count
    while width > 2:
        width //= 2
        pairs = (full + full, full + short) if fulls > width else (full + short, short + short)
        full, short = (_rounded(pair, level) for pair in pairs)
        fulls -= width * (fulls > width)
    return full + (full if fulls == 2 else short)


def _paired(leaf: Fraction, count: int, level: Level) -> Fraction:
    """Neighbours are added, and an odd one joins the last pair's sum straight away."""
    usual, last = leaf, leaf
    while count > 3:
        joined = _rounded(usual + usual, level) if count % 2 else usual
        usual, last, count = (
            _rounded(usual + usual, level),
            _rounded(joined + last, level),
            count // 2,
        )
    return last + (usual if count == 2 else _rounded(usual + usual, level))
