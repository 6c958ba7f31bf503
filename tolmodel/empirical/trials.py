"""Sizing a run, making its comparisons, and counting what they show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.empirical.family import BATCH_VALUES, MAX_VALUES, CannotRun, Family, Runner
from tolmodel.formats import Array

# A run that the caller does not size makes this many trials, as far as its seconds allow.
FEWEST_TRIALS, MOST_TRIALS = 8, 1000
# How far one indivisible trial may overrun those seconds.
_OVERRUN = 4
# When the caller counts the trials, one of up to this many values is never sampled.
_WHOLE_TRIAL_VALUES = 2**23
_SAMPLE_SIZE = 2000
# What comparing one element holds in memory, and takes.
_COMPARISON_VALUES, _COMPARISON_SECONDS = 4, 1e-7


class Plan(NamedTuple):
    trials: int
    # Compared in each trial, and computed in each batch.
    elements: int
    batch: int
    # How many small trials share one batch.
    together: int


def affordable(runners: Sequence[Runner], seconds: float) -> list[Runner]:
    """Without those of which one batch takes longer than `seconds`, unless all do."""
    quick = [runner for runner in runners if runner.batch_seconds <= seconds]
    return quick or sorted(runners, key=lambda runner: runner.batch_seconds)[:1]


def plan(
    family: Family,
    kernels: Sequence[Runner],
    references: Sequence[Runner],
    seconds: float,
    trials: int | None = None,
    elements: int | None = None,
    merge: bool = True,
) -> Plan:
    """The trials and elements that the caller left open, chosen to take about `seconds`."""
    outputs, least = family.outputs, family.granule
    if not outputs or not family.values(least):
        raise CannotRun("the tensors are empty, so there is nothing to compare")
    if family.values(least) > MAX_VALUES:
        raise CannotRun(
            f"one result needs {family.values(least):,} values in memory, and at most "
            f"{MAX_VALUES:,} fit in 1 GiB; verify the same description at a smaller size"
        )
    sizes = [least << shift for shift in range((outputs // least).bit_length())] + [outputs]

    def load(size: int) -> int:
        return max(family.values(size), _COMPARISON_VALUES * size)

    batch = max((size for size in sizes if load(size) <= BATCH_VALUES), default=least)

    def together(count: int, size: int) -> int:
        """As many as fit, while each kernel still gets its turn."""
        if not (merge and family.independent) or family.problem.has_tensors:
            return 1
        return max(min(BATCH_VALUES // load(size), count // FEWEST_TRIALS), 1)

    def cost(count: int, size: int) -> float:
        groups = -(-count // together(count, size))
        each = -(-count // groups) * size
        batches, held = -(-each // batch), min(each, batch)
        running = sum(
            (runner.batch_seconds + runner.element_seconds * max(held, least)) / len(side)
            for side in (kernels, references)
            for runner in side
        )
        return groups * batches * (family.seconds(held) + running + _COMPARISON_SECONDS * held)

    sized = trials is not None or elements is not None
    if elements is not None:
        elements = min(elements, outputs)
    elif trials is not None and family.values(outputs) <= _WHOLE_TRIAL_VALUES:
        elements = outputs
    else:
        # Where fixed costs alone use up the seconds, elements that add little to them come free.
        count = trials or max(FEWEST_TRIALS, len(kernels))
        allowed = max(seconds, 1.5 * cost(count, sizes[0]))
        elements = max(size for size in sizes if cost(count, size) <= allowed or size == sizes[0])
    if trials is None:
        # On the caller's own tensors, further trials would only repeat the kernels.
        most = max(FEWEST_TRIALS, len(kernels)) if family.problem.has_tensors else MOST_TRIALS
        trials = max((n for n in range(1, most + 1) if cost(n, elements) <= seconds), default=1)
    if not sized and cost(trials, elements) > _OVERRUN * seconds:
        raise CannotRun(
            f"one trial would take about {cost(trials, elements):.0f} s, which is over the cap; "
            "pass trials=1 to run it all the same"
        )
    return Plan(trials, elements, batch, together(trials, elements))


class Comparison(NamedTuple):
    kernels: tuple[Runner, ...]
    trial: NDArray[np.int64]
    expected: Array
    error: Array


def comparisons(
    family: Family,
    kernels: Sequence[Runner],
    references: Sequence[Runner],
    plan: Plan,
    rng: Generator,
) -> Iterator[Comparison]:
    """Batch after batch of the plan's elements, each marked with its trial."""
    together = plan.together
    for turn, first in enumerate(range(0, plan.trials, together)):
        used = [kernels[turn % len(kernels)]]
        if references:
            # The shift after each full cycle brings every pair of the two together.
            cycle = math.lcm(len(kernels), len(references))
            used.append(references[(turn + turn // cycle + 1) % len(references)])
        done, wanted = 0, min(together, plan.trials - first) * plan.elements
        batches = family.batches(wanted if together > 1 else min(wanted, plan.batch), rng)
        while done < wanted:
            batch = replace(next(batches), trial=first)
            actual = used[0].run(batch, rng)
            expected, rest = (
                (used[1].run(batch, rng), 0) if references else family.true_result(batch)
            )
            del batch
            error = actual - expected - rest
            if len(error) > wanted - done:
                kept = rng.choice(len(error), wanted - done, replace=False)
                expected, error = expected[kept], error[kept]
            trial = first + (done + np.arange(len(error))) // plan.elements
            done += len(error)
            yield Comparison(tuple(used), trial, expected, error)


@dataclass
class Tally:
    """Running figures of comparisons against one pair. NaN and infinity always fail."""

    atol: float
    rtol: float
    compared: int = 0
    outside: int = 0
    not_finite: int = 0
    used: float = 0.0
    max_error: float = 0.0
    bias: float = 0.0
    std: float = 0.0
    failed_trials: set[int] = field(default_factory=set)
    sample: list[tuple[float, float]] = field(default_factory=list)

    def add(self, comparison: Comparison, planned: int) -> None:
        """`planned` is the size of the whole run, of which the sample keeps an even share."""
        expected, error = comparison.expected, comparison.error
        size, allowed = np.abs(error), self.atol + self.rtol * np.abs(expected)
        finite = np.isfinite(error)
        failing = ~finite | (size > allowed)
        used = np.where(finite, np.where(size > 0, size / allowed, 0.0), np.inf)
        self.failed_trials.update(np.unique(comparison.trial[failing]).tolist())
        self.outside += int(failing.sum())
        self.used = max(self.used, float(used.max()))
        self.max_error = max(self.max_error, float(np.where(finite, size, np.inf).max()))
        self._pool(error[finite])
        self.compared += len(error)
        self.not_finite += int((~finite).sum())
        if len(self.sample) < 2 * _SAMPLE_SIZE or used.max() >= self.used:
            kept = np.union1d(np.arange(0, len(error), -(-planned // _SAMPLE_SIZE)), used.argmax())
            self.sample += zip(expected[kept].tolist(), error[kept].tolist(), strict=True)

    def _pool(self, error: Array) -> None:
        """Merge the mean and the deviation, in units that neither overflow nor underflow."""
        if not error.size:
            return
        unit = float(np.abs(error).max()) or 1.0
        mean, std = unit * float((error / unit).mean()), unit * float((error / unit).std())
        new = error.size / (self.compared - self.not_finite + error.size)
        old, shift = 1 - new, mean - self.bias
        self.std = math.hypot(self.std * old**0.5, std * new**0.5, shift * (old * new) ** 0.5)
        self.bias += new * shift
