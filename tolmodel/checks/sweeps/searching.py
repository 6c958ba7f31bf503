"""One sweep from end to end: the planned cases in turn, then the shrinking of a failure."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from tolmodel.checks.kernels.effort import Effort, limited_to
from tolmodel.checks.sweeps import planning, reproducing, trials
from tolmodel.checks.sweeps.inputs import Subject
from tolmodel.checks.sweeps.report import Failure, Swept
from tolmodel.checks.sweeps.roughness import HOSTILE_BUDGET
from tolmodel.checks.sweeps.shrinking import Shrinker
from tolmodel.checks.sweeps.trials import Status, Trial
from tolmodel.checks.sweeps.variations import LAYOUT, SIZES, VALUES, VARIATIONS, Case, spelled
from tolmodel.describe.values import MIN_FLAKE_RATE
from tolmodel.tracing.program import parameters_of

_PROGRESS_DELAY = 5
# Fewer elements show no pattern that would name a cause.
_PATTERN = 16
# A planned case is tried in at most so many forms.
_ATTEMPTS = 3
# A rough case's scale or mean is moved this many times further. An error that grows with it is
# then far past the budget for hostile values.
_HARSHER = HOSTILE_BUDGET**3
Sizes = Mapping[str, Sequence[Any]]


def search(
    subject: Subject, sizes: Sizes, vary: Collection[str], count: int, seed: int, flake_rate: float
) -> tuple[Swept, Exception | None]:
    """The report, and the error if the kernel raised one."""
    planned, done = planning.plan(sizes, vary, count, seed), list[Trial]()
    # An error in `make` or in `keep` is the caller's, and no case to skip.
    subject.named(subject.keep, subject.made(Case(planned[0].sizes, seed)), "keep")
    failure, rate = None, flake_rate / count
    with tqdm(desc="sweep", total=count, unit=" cases", delay=_PROGRESS_DELAY, leave=False) as bar:
        for one in planned:
            with limited_to(Effort.QUICK):
                done += _followed_up(subject, one, sizes if SIZES in vary else {}, rate)
            bar.update()
            if done[-1].failed:
                bar.set_description("shrinking", refresh=False)
                failure = _shrunk(
                    subject, sizes if SIZES in vary else {}, done[-1], flake_rate, bar
                )
                break
    errors = [x.error for x in done if x.status is Status.SKIPPED and x.error]
    if len(errors) == len(done):
        raise errors[0]
    report = _summed_up(subject, sizes, vary, done, flake_rate, seed)
    return replace(report, failure=failure), done[-1].error if failure else None


def _followed_up(
    subject: Subject, planned: planning.Planned, sizes: Sizes, rate: float
) -> Iterator[Trial]:
    """Hostile values that leave a doubt are made harsher, or tried in another dtype."""
    flags = {name: x for name, x in sizes.items() if not planning.is_size(x)}
    turns, harsher = max(map(len, flags.values()), default=1), False
    for _ in range(_ATTEMPTS):
        case = _case_for(subject, planned)
        yield from (found := list(_tried(subject, case, rate / _ATTEMPTS)))
        if case.kind != VALUES or found[-1].failed:
            return
        mildest, status = case.steps[0].variation.mildest, found[0].status
        if status is Status.ROUGH and mildest and not harsher:
            factor = _HARSHER if abs(planned.amount[0]) > mildest else 1 / _HARSHER
            planned, harsher = replace(planned, amount=(planned.amount[0] * factor,)), True
        elif turns > 1 and (status is not Status.PASSED or subject.is_cut(case, planned)):
            others = {k: x[(x.index(case.sizes[k]) + 1) % len(x)] for k, x in flags.items()}
            planned, turns = replace(planned, sizes={**planned.sizes, **others}), turns - 1
        else:
            return


def _case_for(subject: Subject, planned: planning.Planned) -> Case:
    try:
        return subject.case_for(planned)
    except Exception:  # fn may refuse these sizes. The plain case finds that, and is skipped.
        return Case(planned.sizes, planned.seed)


def _tried(subject: Subject, case: Case, rate: float) -> Iterator[Trial]:
    """The case, and if it says nothing, plainer ones that may. They share its flake rate."""
    yield (trial := trials.run(subject, case, max(rate, MIN_FLAKE_RATE)))
    others = []
    if trial.status is Status.REFUSED:
        # It may be the size that the kernel refuses, or the layout of one argument alone.
        alone = [replace(case, steps=(x,)) for x in case.steps] * (len(case.steps) > 1)
        others = [replace(case, steps=()), *alone]
    elif trial.status is Status.SKIPPED and len(case.steps) > 1:
        others = [replace(case, steps=case.steps[:1])]
    for other in others:
        for trial in _tried(subject, other, rate / len(others)):
            yield trial
            if trial.failed:
                return


def _shrunk(subject: Subject, sizes: Sizes, first: Trial, flake_rate: float, bar: Any) -> Failure:
    def guess(case: Case) -> Trial:
        bar.update(0)
        with limited_to(Effort.GUESS):
            # The lowest rate has the widest bands, so what fails here fails by a margin.
            return trials.run(subject, case, max(flake_rate / bar.total, MIN_FLAKE_RATE))

    shrinker = Shrinker(guess, sizes, [first])
    conditions = shrinker.shrink()
    # Only a whole check confirms a guess, and looks for the cause.
    for case in {repr(x.case): x.case for x in reversed(shrinker.found)}.values():
        if (last := trials.run(subject, case, flake_rate)).failed:
            break
    else:
        last, conditions = first, ["not in every call: it passed when the case was run again"]
    if last.case.name == "nonfinite":
        conditions.append("where NaN or an infinity spreads to results that do not depend on it")
    inputs, options = trials.prepared(subject, last.case)
    cause = last.reason
    if last.checked is None:
        cause = f"the kernel raises {cause}"
    elif cause.partition(":")[0] != first.reason.partition(":")[0] and all(
        math.prod(x.shape) < _PATTERN for x in last.checked.results if x.failure
    ):
        cause = first.reason
    return Failure(
        str(last.case),
        dict(last.case.sizes),
        inputs.given.args,
        dict(inputs.given.kwargs),
        options["grad_outputs"],
        tuple(conditions),
        cause,
        last.checked,
        reproducing.code(subject, last.case),
    )


def _summed_up(
    subject: Subject,
    sizes: Sizes,
    vary: Collection[str],
    done: list[Trial],
    flake_rate: float,
    seed: int,
) -> Swept:
    def having(*statuses: Status) -> list[Trial]:
        return [x for x in done if x.status in statuses]

    def listed(status: Status) -> tuple[tuple[str, str], ...]:
        return tuple((str(x.case), x.reason) for x in having(status))

    passed = having(Status.PASSED)
    plain = [x for x in passed if x.case.kind in (SIZES, LAYOUT) and x.checked]
    gains = sorted(gain for x in plain if x.checked and (gain := x.checked.smallest_gain))
    covered = {
        name: [x for x in planning.edges(values) if any(y.case.sizes[name] == x for y in passed)]
        for name, values in sizes.items()
    }
    notes = (x for one in plain if one.checked for x in one.checked.warnings)
    return Swept(
        dict(Counter(x.case.name for x in passed)),
        {name: tuple(map(spelled, x)) for name, x in covered.items()},
        listed(Status.SKIPPED),
        listed(Status.REFUSED),
        listed(Status.UNCLEAR),
        listed(Status.ROUGH),
        tuple(_unseen(subject, sizes, vary, covered, passed)),
        tuple(dict.fromkeys(notes)),
        gains[len(gains) // 2] if gains else None,
        _blindness(done),
        flake_rate,
        seed,
    )


def _blindness(done: list[Trial]) -> str | None:
    """Why little was seen, if so. Hostile values often leave a result all zeros, or all rounding,
    so the others decide."""
    ran = [x for x in done if x.status in (Status.PASSED, Status.UNCLEAR)]
    deciding = [x for x in ran if not x.case.is_hostile] or ran or done
    reasons = Counter(x.reason for x in deciding if x.status is not Status.PASSED)
    return reasons.most_common()[0][0] if 2 * reasons.total() > len(deciding) else None


def _unseen(
    subject: Subject, sizes: Sizes, vary: Collection[str], covered: Sizes, passed: list[Trial]
) -> Iterator[str]:
    for name, values in sizes.items():
        if left := len(values) - len(covered[name]):
            yield f"{left:,} of the {len(values):,} values of {name}, and most combinations."
    if not sizes:
        yield "Other sizes and dtypes: pass sizes=, with a function that makes the arguments."
    judged = {x.case.name for x in passed}
    if left_out := [x for x in VARIATIONS if x not in vary]:
        yield f"What vary= leaves out: {', '.join(left_out)}."
    if unjudged := [x for x in VARIATIONS if x in vary and x not in judged]:
        yield f"What no case could judge: {', '.join(unjudged)}."
    held = ["integers", "masks", *(f"{x} (taken for a mask)" for x in sorted(subject.masks))]
    held += ["what keep= names"] * (subject.keep != ())
    held += ["a module's parameters"] * bool(parameters_of(subject.fn))
    yield f"Other values than make gives of: {', '.join(held)}."
    if not subject.gradients:
        yield "The backward pass: pass gradients=True."
