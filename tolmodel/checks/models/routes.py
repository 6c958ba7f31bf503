"""Which way the candidate decided its near-ties, as far as its outputs tell.

Each allowed exchange is tried in a plain run of the model, in all rows and all doubted modules at
once. A row keeps the exchange that brings it nearest to the candidate's.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tolmodel.checks.models.choices import FREE, Choice, Choices, Choosing
from tolmodel.checks.models.outputs import replaced, tensors_of
from tolmodel.checks.models.reference import Reference
from tolmodel.tracing.record.isolation import Arguments, aside

# A module's name, and the number of its call.
CallKey = tuple[str, int]
# A plain run costs about a thirtieth of a walk, so the trials cost at most a few walks.
_MOST_TRIALS = 96
# Exchanges in several layers may add up to more than any one of them does. Allowed is twice that
# one's distance, which is 4 in squares.
_SEVERAL = 4


@dataclass(frozen=True)
class Doubt:
    """A call that failed after these choices. `failed` marks the rows of `outputs` that did."""

    choices: tuple[int, ...]
    outputs: Mapping[str, Tensor]
    real: Mapping[str, Tensor | None]
    failed: Mapping[str, Tensor]
    # The outputs that list the choices, as a router's do.
    routes: tuple[str, ...]

    def same_routes(self, own: Mapping[str, Tensor], rows: int) -> Tensor:
        """The rows in which the candidate is seen to choose as the model does."""
        each = [
            (own[path].sort().values == x.sort().values).reshape(rows, -1).all(1)
            for path in self.routes
            if _has_rows(x := self.outputs[path], rows)
            and path in own
            and own[path].shape == x.shape
        ]
        return (
            torch.stack(each).all(0) if each else torch.zeros(rows, dtype=torch.bool, device="cpu")
        )

    def distances(
        self, one: Mapping[str, Tensor], other: Mapping[str, Tensor], rows: int
    ) -> Tensor:
        """For each row, in squares and relative to a usual row."""
        total = torch.zeros(rows, dtype=torch.float64, device="cpu")
        listed = [x.shape for x in self.outputs.values() if not x.is_floating_point()]
        for path, actual in self.outputs.items():
            x, y = one.get(path), other.get(path)
            if x is None or y is None or not x.shape == y.shape == actual.shape:
                continue
            if not actual.is_floating_point():
                apart = (x.sort().values != y.sort().values).double()
            elif actual.shape in listed:  # Weights, in whatever order their indices are.
                continue
            else:
                apart = (x.double() - y.double()).square_().nan_to_num_(0, 0)
                apart /= float(actual.double().square().nan_to_num_(0, 0).mean()) or 1
            apart = apart if (real := self.real[path]) is None else apart * real
            total += apart.reshape(rows, -1).mean(1) if _has_rows(actual, rows) else 0
        return total


class _Search:
    """For one doubt. Where its rows are not those of its choices, they all count as one."""

    def __init__(self, doubt: Doubt, choices: list[Choice]) -> None:
        self.doubt, self.kept = doubt, {i: choices[i].indices for i in doubt.choices}
        each = [(i, choices[i].exchanges()) for i in doubt.choices]
        ranked = [(rank, i, x) for i, some in each for rank, x in enumerate(some)]
        self.trials = [(i, x) for _, i, x in sorted(ranked, key=lambda x: x[:2])]
        self.own = dict(self.kept)
        rows = Counter(map(len, self.kept.values())).most_common(1)[0][0]
        self.rows = rows if any(_has_rows(x, rows) for x in doubt.outputs.values()) else 1
        self.first: Mapping[str, Tensor] = {}
        self.best = self.reach = torch.zeros(self.rows, device="cpu")

    def imposed(self, trial: int) -> dict[int, Tensor]:
        if not 0 <= trial < len(self.trials):
            return self.kept
        number, other = self.trials[trial]
        changed = (other != self.own[number]).any(1, keepdim=True)
        # A later choice is made afresh in the rows that this one changes.
        later = {
            i: x.masked_fill(changed if len(x) == len(other) else changed.any(), FREE)
            for i, x in self.kept.items()
            if i > number
        }
        return self.kept | later | {number: other.where(changed, self.kept[number])}

    def saw(self, trial: int, outputs: Mapping[str, Tensor], made: list[Choice]) -> None:
        distance = self.doubt.distances(outputs, self.doubt.outputs, self.rows)
        if trial < 0:
            self.first, self.best = outputs, distance
        elif trial < len(self.trials):
            self.reach = self.reach.maximum(self.doubt.distances(outputs, self.first, self.rows))
            number, other = self.trials[trial]
            better = distance < self.best
            if len(other) == self.rows:
                better &= (other != self.own[number]).any(1)
            for i, x in self.kept.items():
                if i < len(made) and made[i].indices.shape == x.shape and self.rows in (1, len(x)):
                    self.kept[i] = made[i].indices.where(better[:, None], x)
            self.best = distance.where(better, self.best)

    @property
    def is_open(self) -> bool:
        """Whether exchanges that were not tried together may still explain every failed row."""
        failed = torch.zeros(self.rows, dtype=torch.bool, device="cpu")
        for path, x in self.doubt.failed.items():
            if not _has_rows(self.doubt.outputs[path], self.rows):
                continue
            failed |= x.reshape(self.rows, -1).any(1)
        several = self.rows == 1 or len({i for i, _ in self.trials}) > 1
        near = (self.best <= _SEVERAL * self.reach) & ~self.doubt.same_routes(self.first, self.rows)
        return bool(several and failed.any() and near[failed].all())


def nearer_choices(
    reference: Reference,
    arguments: Arguments,
    doubts: Mapping[CallKey, Doubt],
    planted: Mapping[CallKey, Mapping[str, Tensor]],
    choices: list[Choice],
) -> tuple[dict[int, Tensor], set[CallKey]]:
    """The choices that should change, and the doubts that near-ties leave open."""
    searches = {key: x for key, doubt in doubts.items() if (x := _Search(doubt, choices)).trials}
    trials = min(max((len(x.trials) for x in searches.values()), default=-1), _MOST_TRIALS)
    for trial in range(-1, trials):
        imposed = {i: x.indices for i, x in enumerate(choices)}
        for one in searches.values():
            imposed |= one.imposed(trial)
        seen, made = _rehearsed(reference, arguments, imposed, planted, searches.__contains__)
        for key, one in searches.items():
            one.saw(trial, seen.get(key, {}), made)
    kept = {i: x for one in searches.values() for i, x in one.kept.items()}
    changed = {i: x for i, x in kept.items() if not torch.equal(x, choices[i].indices)}
    return changed, {key for key, one in searches.items() if one.is_open}


def _rehearsed(
    reference: Reference,
    arguments: Arguments,
    imposed: Mapping[int, Tensor],
    planted: Mapping[CallKey, Mapping[str, Tensor]],
    wanted: Callable[[CallKey], bool],
) -> tuple[dict[CallKey, dict[str, Tensor]], list[Choice]]:
    """One plain run, with the candidate's outputs planted as in the walk."""
    guard, counts, seen = Choosing(choices := Choices(imposed, 0)), Counter[str](), {}

    def after(name: str, module: Any, args: Any, output: Any) -> Any:
        key, own = (name, counts[name]), tensors_of(output)
        counts[name] += 1
        with aside():
            if wanted(key):
                dense = {path: x for path, x in own.items() if isinstance(x, Tensor)}
                seen[key] = {path: guard.current(x).cpu().clone() for path, x in dense.items()}
            new = {
                path: torch.empty_like(own[path]).copy_(x)
                for path, x in planted.get(key, {}).items()
                if path in own and own[path].shape == x.shape
            }
        return replaced(output, new)

    reference.run(arguments.copied(), after=after, within=guard)
    return seen, choices.all


def _has_rows(x: Tensor, rows: int) -> bool:
    return any(x.shape[:axes].numel() == rows for axes in range(max(x.ndim, 1)))
