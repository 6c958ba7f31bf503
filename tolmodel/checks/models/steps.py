"""The model's ops as a graph, of which a comparison replays only the part that it needs.

A step's noise depends on nothing but its number and the run's. So a value that was dropped comes
out the same when it is needed again, and what a backward pass has saved need not be held for every
run: it is computed afresh from the nearest planted tensors.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tolmodel.formats import Format
from tolmodel.model.allowances import STRESS
from tolmodel.tracing.arrays import host
from tolmodel.tracing.graph import Node, Store, View
from tolmodel.tracing.noise import Noise, pieces
from tolmodel.tracing.replay.run import Run, step_together

# The degrees of freedom of each deviation. Run 0 has no noise.
RUNS = 8
# Runs go together, and so read each weight once, while a tensor has at most this many values in all
# of them: 128 MiB in float32. The latest results are kept up to 64 MiB.
_TOGETHER, _KEPT_BYTES = 2**25, 2**26
# Stands for a step's first result before its last rounding.
UNROUNDED = Store(torch.float64, 0, torch.device("cpu"))

# The flat values of each store, one tensor for each run.
Values = dict[Store, list[Tensor]]


@dataclass(eq=False)
class Step:
    """`sources` has the step that last wrote each store which this one reads."""

    number: int
    sources: dict[Store, "Step"]
    size: int
    work: torch.dtype

    def needs(self, through: bool) -> dict[Store, "Step"]:
        return self.sources

    def results(self, runs: Sequence[int], given: Values) -> Values:
        raise NotImplementedError

    def noise(self, run: int) -> Noise | None:
        return Noise(self.number << 16 | run) if run else None

    def forget(self) -> None:
        """Drop what serves only the runs of one comparison."""


@dataclass(eq=False)
class Op(Step):
    """`integers` are what the op really gave, which holds for every run."""

    node: Node
    integers: list[tuple[View, Tensor]]
    _decided: Tensor | None = None

    def results(self, runs: Sequence[int], given: Values) -> Values:
        node, each = self.node, []
        written = {view.store for view in node.writes}
        for place, run in enumerate(runs):
            values = {
                store: x[place].to(self._dtype(x[place]), copy=store in written)
                for store, x in given.items()
            }
            alter = self._stressed if node.rule.decides else None
            each.append(Run(self.noise(run), work=self.work, alter=alter, _values=values))
        step_together(each, node)
        for view in node.reads:
            view.store.widened = None
        for one in each:
            for view, real in self.integers:
                one.read(view).copy_(real)
        stores = {view.store for view in (*node.results, *node.writes) if view}
        found = {store: [one.read(_flat(store)) for one in each] for store in stores}
        if node.notes.reused and node.results[0]:
            flat = _flat(node.results[0].store)
            early = [one.unrounded(flat) for one in each]
            found[UNROUNDED] = [
                x if y is None else y for x, y in zip(found[flat.store], early, strict=True)
            ]
        return found

    def forget(self) -> None:
        self.node.notes.kept.clear()
        self.node.notes.result = self._decided = None

    def _dtype(self, x: Tensor) -> torch.dtype:
        return self.work if x.is_floating_point() else x.dtype

    def _stressed(self, node: Node, arguments: dict[str, Any]) -> None:
        """A gradient jumps at a kink such as ReLU's. So few runs would miss most elements that a
        rounding can take across it, unless they decide under more noise."""
        assert node.rule.decides
        x = arguments[node.rule.decides]
        if self._decided is None:  # The exact run comes first.
            self._decided = x
        else:
            arguments[node.rule.decides] = self._decided.lerp(x, STRESS)


@dataclass(eq=False)
class Plant(Step):
    """The candidate's `values` at `view`, in the place of the model's at `like`.

    The noisy runs round them to `format` once more, by at most `room` while that is kept.
    """

    view: View
    like: View
    values: Tensor
    format: Format | None
    room: Tensor | None

    def needs(self, through: bool) -> dict[Store, Step]:
        return self.sources if through else {}

    def results(self, runs: Sequence[int], given: Values) -> Values:
        if given:
            found = [_at(x, self.like) for x in given[self.like.store]]
            return {self.view.store: [self._laid_out(x) for x in found]}
        exact = self.values.to(host(self.view.store.device)).to(self.work)
        found = []
        for run in runs:
            x = exact
            if (noise := self.noise(run)) and self.format:
                noise.round(x := exact.clone(), self.format)
                for part, own, room in pieces(x, exact, self.room) if self.room is not None else ():
                    part.clamp_(own - room, own + room)
            found.append(self._laid_out(x))
        return {self.view.store: found}

    def _laid_out(self, x: Tensor) -> Tensor:
        if x.stride() == self.view.stride and x.is_contiguous() and not x.storage_offset():
            return x.view(-1)
        _at(flat := x.new_empty(self.view.store.size), self.view).copy_(x)
        return flat


@dataclass
class Graph:
    """Replays steps, and keeps the latest results."""

    _kept: OrderedDict[Step, Values] = field(default_factory=OrderedDict)
    _bytes: int = 0

    def replayed(
        self, target: Step, view: View, runs: int, *, through: bool = False, early: bool = False
    ) -> Iterator[Tensor]:
        """The values at `view`: exactly, and then in each noisy run. They must not be changed.

        With `through` nothing is planted, so errors pile up. `early` skips the last rounding.
        """
        usual = runs <= RUNS and not through
        order, known = self._needed(target, through, runs if usual else None)
        size = max((step.size for step in order), default=1)
        together = min(max(_TOGETHER // max(size, 1), 1), RUNS + 1)
        last = {source: step for step in order for source in step.needs(through).values()}
        for start in range(0, runs + 1, together):
            group = range(start, min(start + together, runs + 1))
            held = {
                step: {store: x[group.start : group.stop] for store, x in values.items()}
                for step, values in known.items()
            }
            for step in order:
                needs = step.needs(through)
                held[step] = step.results(group, {x: held[y][x] for x, y in needs.items()})
                for source in needs.values():
                    if last[source] is step:
                        held.pop(source, None)
                if group.stop > runs:
                    step.forget()
                if usual and together > runs:
                    self._keep(step, held[step])
            for flat in held.pop(target)[UNROUNDED if early else view.store]:
                yield Run(work=flat.dtype).read(view, flat)

    def _needed(
        self, target: Step, through: bool, runs: int | None
    ) -> tuple[list[Step], dict[Step, Values]]:
        """The steps to replay, and those whose results are kept for at least so many runs."""
        found, known, waiting = set(), {}, [target]
        while waiting:
            kept = self._kept.get(step := waiting.pop())
            if runs and kept and all(len(x) > runs for x in kept.values()):
                known[step] = kept
                self._kept.move_to_end(step)
            elif step not in found:
                found.add(step)
                waiting += step.needs(through).values()
        return sorted(found, key=lambda step: step.number), known

    def _keep(self, step: Step, values: Values) -> None:
        self._bytes += _nbytes(values) - _nbytes(self._kept.pop(step, {}))
        self._kept[step] = values
        while self._bytes > _KEPT_BYTES:
            self._bytes -= _nbytes(self._kept.popitem(last=False)[1])


def _nbytes(values: Values) -> int:
    return sum(x[0].nbytes * len(x) for x in values.values())


def _flat(store: Store) -> View:
    return View(store, store.dtype, (store.size,), (1,), 0)


def _at(flat: Tensor, view: View) -> Tensor:
    return flat.as_strided(view.shape, view.stride, view.offset)
