"""From a failing case to the smallest and plainest one, and to what its failure depends on.

Hypothesis is not used: it shrinks in hundreds of calls, and does not say what matters.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tolmodel.checks.sweeps.planning import edges, is_size
from tolmodel.checks.sweeps.trials import Status, Trial
from tolmodel.checks.sweeps.variations import VALUES, VARIATIONS, Case, Step, spelled

# An amount is found to within this factor.
_CLOSE = 1.25
# A rule that fits all the sizes tried is tested on so many more.
_CONFIRMATIONS = 3
# Among fewer values than this, it is luck whether one is large enough. Where half of all values
# are, so many draws miss with a chance of 2%.
_FEW, _DRAWS = 8, 6
Rule = tuple[str, Callable[[int], bool]]


@dataclass
class Shrinker:
    """`found` has the failing cases, each smaller than the one before."""

    run: Callable[[Case], Trial]
    sizes: Mapping[str, Sequence[Any]]
    found: list[Trial]
    _seen: dict[str, Trial] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return self.found[-1].case

    def shrink(self) -> list[str]:
        """Returns the conditions under which it fails."""
        self._drop_steps()
        self._simplify()
        for _ in range(2):  # One size may be free to shrink only once another has.
            for name in self.sizes:
                self._shrink_size(name)
        self._drop_steps()
        # At the edge of an amount, whether a size fails would be a matter of chance.
        by_luck = bool(self.sizes) and self._is_by_luck()
        names = [name for name, x in self.sizes.items() if not (by_luck and is_size(x))]
        sizes = [x for name in names if (x := self._condition(name, by_luck))]
        sizes += ["in some draws of the values, so no rule for sizes is given"] * by_luck
        return [self._soften(i) for i in range(len(self.case.steps))] + sizes

    def _draws(self, case: Case) -> Iterator[Case]:
        return (replace(case, seed=case.seed + i) for i in range(_DRAWS))

    def _is_by_luck(self) -> bool:
        """Whether several draws pass, so that a size which passes says nothing."""
        return sum(self._fails(x) is False for x in self._draws(self.case)) > 1

    def _trial(self, case: Case) -> Trial:
        if (key := repr(case)) not in self._seen:
            self._seen[key] = self.found[-1] if case == self.case else self.run(case)
        return self._seen[key]

    def _fails(self, case: Case) -> bool | None:
        """None if it fails in another way, or says nothing."""
        status = self._trial(case).status
        return (
            True if status is self.found[0].status else False if status is Status.PASSED else None
        )

    def _take(self, case: Case) -> bool:
        # A fault of logic, at its edge, would be taken for rounding.
        milder = self.found[0].is_suspect and not self._trial(case).is_suspect
        if fails := bool(self._fails(case)) and not milder:
            self.found.append(self._trial(case))
        return fails

    def _at(self, name: str, value: Any, by_luck: bool = False) -> Case:
        """With hostile values at a small size, the first of a few draws that fails."""
        case = replace(self.case, sizes={**self.case.sizes, name: value})
        few = case.kind == VALUES and is_size(self.sizes[name]) and value < _FEW
        return next(filter(self._fails, self._draws(case)), case) if few or by_luck else case

    def _drop_steps(self) -> None:
        if self.case.steps and not self._take(replace(self.case, steps=())):
            for step in reversed(self.case.steps):
                self._take(replace(self.case, steps=tuple(x for x in self.case.steps if x != step)))

    def _simplify(self) -> None:
        """A sign or a scale is easier to think about than a mean, or than a few large values."""
        if self.case.name in ("mean", "outliers", "uneven_rows"):
            plainer = [("negative", ()), ("positive", ())]
            plainer += [("scale", x) for x in VARIATIONS["scale"].amounts]
            for name, amount in plainer:
                steps = tuple(Step(name, x.target, amount) for x in self.case.steps)
                if self._take(replace(self.case, steps=steps)):
                    return

    def _shrink_size(self, name: str) -> None:
        values, now = self.sizes[name], self.case.sizes[name]
        if not is_size(values):
            any(self._take(self._at(name, x)) for x in values[: values.index(now)])
            return
        below = -1
        for x in edges(values):
            if x >= now or self._take(self._at(name, x)):
                break
            below = bisect_left(values, x)
        # The size just below tells whether anything lies between the two edges.
        step = 1
        while (at := bisect_left(values, self.case.sizes[name])) - below > 1:
            middle = at - 1 if step else (at + below) // 2
            below, step = below if self._take(self._at(name, values[middle])) else middle, 0

    def _condition(self, name: str, by_luck: bool) -> str | None:
        values, least = self.sizes[name], self.case.sizes[name]
        if not is_size(values):
            each = [self._fails(self._at(name, x, by_luck)) for x in values]
            failing = (spelled(x) for x, one in zip(values, each, strict=True) if one)
            return f"only when {name} is {' or '.join(failing)}" if False in each else None
        options = [x for x in _probes(values) if x > least]
        rules, seen, spare = list(_rules(least, options)), {least: True}, _CONFIRMATIONS
        while rules and options and spare:
            # The size that divides the rules most evenly; the smallest such, as it costs least.
            counts = {x: sum(holds(x) for _, holds in rules) for x in options}
            x = min(options, key=lambda x: abs(2 * counts[x] - len(rules)))
            if counts[x] in (0, len(rules)):
                x, spare = options[(len(options) - 1) * spare // _CONFIRMATIONS], spare - 1
            options.remove(x)
            if (fails := self._fails(self._at(name, x))) is not None:
                seen[x] = fails
                rules = [rule for rule in rules if rule[1](x) == fails]
        if not rules:
            sides = (", ".join(str(x) for x in sorted(seen) if seen[x] == y) for y in (True, False))
            return (
                "when {} is {}, but not {}".format(name, *sides) if False in seen.values() else None
            )
        words, holds = rules[0]
        smaller = (x for x in edges(values) if x < least and holds(x))
        bounded = any(self._fails(self._at(name, x)) is False for x in smaller)
        parts = [f"at least {least}"] * bounded + [words] * bool(words)
        return f"only when {name} is {' and '.join(parts)}" if parts else None

    def _soften(self, i: int) -> str:
        """The mildest amount that still fails, by bisection of its logarithm."""
        step = self.case.steps[i]
        if (mild := step.variation.mildest) is None:
            return f"only {step}"
        sign, harsh = math.copysign(1, step.amount[0]), abs(step.amount[0])
        mild = min(mild, harsh / 2**12) if step.variation.relative else mild
        while max(harsh / mild, mild / harsh) > _CLOSE:
            middle = float(f"{math.sqrt(harsh * mild):.2g}")
            steps = list(self.case.steps)
            steps[i] = replace(step, amount=(sign * middle,))
            if self._take(replace(self.case, steps=tuple(steps))):
                harsh = middle
            else:
                mild = middle
        return _threshold(step, sign * mild, sign * harsh)


def _threshold(step: Step, mild: float, harsh: float) -> str:
    side = "above" if harsh > mild else "below"
    if step.name == "scale":
        return f"only at a scale {side} {mild:g}, in {step.target}"
    if step.name == "mean":
        return f"only at a mean {side} {mild:g}, in {step.target}"
    return f"only {replace(step, amount=(harsh,))} or more"


def _probes(values: Sequence[int]) -> list[int]:
    """The edges, and three times each power of two: a multiple of it, and of no larger one."""
    triples = (3 * 2**power for power in range(values[-1].bit_length()))
    return sorted({*edges(values), *(x for x in triples if x in values)})


def _rules(least: int, larger: list[int]) -> Iterator[Rule]:
    """What may decide which larger sizes fail, the simplest first."""
    blocks = [2**power for power in range(1, max([least, *larger]).bit_length())]
    rules: list[Rule] = [("", lambda x: True), (str(least), least.__eq__)]
    rules += [(f"not a multiple of {n}", lambda x, n=n: x % n != 0) for n in blocks]
    rules += [(f"a multiple of {n}", lambda x, n=n: x % n == 0) for n in blocks]
    rules += [("not a power of two", lambda x: x.bit_count() != 1)]
    rules += [("a power of two", lambda x: x.bit_count() == 1)]
    rules += [(f"under {n}", n.__gt__) for n in larger]
    rules += [
        (f"{least % n} more than a multiple of {n}", lambda x, n=n: x % n == least % n)
        for n in blocks
    ]
    return (rule for rule in rules if rule[1](least))
