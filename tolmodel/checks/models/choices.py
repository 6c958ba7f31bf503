"""Ops that choose by rank, as a router does, and the other choices that a near-tie allows.

The model can be made to choose as the candidate did, but only in a row where rounding could have
had that effect. All that follows from the choice is then judged as usual.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tolmodel.checks.models.steps import RUNS
from tolmodel.judge import quantiles
from tolmodel.tracing.graph import defaults, leaves
from tolmodel.tracing.record.guard import Guard, as_given, quickly

aten = torch.ops.aten
# The kind of mark on what depends on a choice. Its label is the choice's number.
CHOICE = "choice"
# In a row of imposed indices: the model's own choice stands.
FREE = -1
_LARGEST_FIRST = {
    aten.topk.default: lambda a: a["largest"],
    aten.sort.default: lambda a: a["descending"],
    aten.sort.stable: lambda a: a["descending"],
    aten.argmax.default: lambda a: True,
    aten.max.dim: lambda a: True,
    aten.argmin.default: lambda a: False,
    aten.min.dim: lambda a: False,
}
# So many exchanges are tried in a row, the likeliest first: those of four scores on either side.
_EXCHANGES = 16


@dataclass(frozen=True)
class Choice:
    """`indices` has a row for each choice along the axis `dim` of the scores."""

    indices: Tensor
    dim: int
    sign: int
    scores: Callable[[int], Any] | None
    rate: float

    def allows(self, indices: Tensor) -> Tensor:
        """For each row, whether rounding could lead to these indices."""
        low, high = self._ranges()
        if indices.shape == low.shape:
            best = low.gather(1, indices).flip(1).cummax(1).values.flip(1)
            return (high.gather(1, indices) >= best).all(1)
        return high.gather(1, indices).amin(1) >= low.scatter(1, indices, -math.inf).amax(1)

    def exchanges(self) -> list[Tensor]:
        """Each has the indices with one near-tie decided the other way, in the rows with one."""
        (low, high), own = self._ranges(), self.indices
        middle, (rows, count) = (low + high) / 2, own.shape
        if is_sort := count == low.shape[1]:
            # Who sorts mostly goes on with the largest, so their ties come first.
            gap = low.gather(1, own[:, :-1]) - high.gather(1, own[:, 1:])
            rank = torch.arange(count - 1, device="cpu").mul(self.sign).expand(rows, -1).double()
        else:
            spare = min(_EXCHANGES, low.shape[1] - count)
            rest = middle.scatter(1, own, -math.inf).topk(spare).indices
            gap = (low.gather(1, own)[..., None] - high.gather(1, rest)[:, None]).flatten(1)
            rank = (middle.gather(1, own)[..., None] - middle.gather(1, rest)[:, None]).flatten(1)
        ranks, pairs = rank.where(gap <= 0, math.inf).sort(1)
        found = []
        for near, pair in zip(
            ranks.T[:_EXCHANGES, :, None].isfinite(), pairs.T[..., None], strict=False
        ):
            if is_sort:
                other = own.scatter(1, pair, own.gather(1, pair + 1))
                other.scatter_(1, pair + 1, own.gather(1, pair))
            else:
                other = own.scatter(1, pair // spare, rest.gather(1, pair % spare))
            found += [other.where(near, own)] * bool(near.any())
        return found

    def _ranges(self) -> tuple[Tensor, Tensor]:
        """Two scores can change places if their ranges meet. The largest is the one chosen."""
        assert self.scores
        one = self.scores(RUNS)
        exact = as_rows(one.exact.cpu().double(), self.dim) * self.sign
        variance = as_rows(one.errors.cpu().double().square().mean(0), self.dim)
        # Few runs tell one score's variance poorly, so that of its rank in all rows is added.
        order = exact.argsort(1)
        usual = variance.gather(1, order).mean(0).expand_as(variance)
        variance = variance.scatter_add(1, order, usual)
        # Each end takes half of the deviation of a difference.
        reach = (variance / 2).sqrt() * quantiles.student(RUNS * len(exact), self.rate)
        reach += exact.abs().nan_to_num(0, 0, 0) * one.format.unit_roundoff
        return exact - reach, exact + reach


@dataclass
class Choices:
    """Those of one run of the model. `imposed` has indices for some of them, by their number."""

    imposed: Mapping[int, Tensor]
    rate: float
    all: list[Choice] = field(default_factory=list)

    def applies(self, op: Any, given: dict[str, Any]) -> bool:
        if op not in _LARGEST_FIRST or (a := defaults(op) | given)["dim"] is None:
            return False
        x = given["self"]
        return x.is_floating_point() and x.ndim > 0 and x.numel() > 0 and a.get("k", 1) > 0

    def made(
        self, op: Any, given: dict[str, Any], result: Any, scores: Callable[[int], Any] | None
    ) -> Tensor | None:
        """Notes the choice, and gives the indices that replace the op's own, if any do.

        Without `scores`, what is imposed is not examined.
        """
        a, own = defaults(op) | given, [*leaves(result, Tensor)][-1]
        dim = a["dim"] % given["self"].ndim
        kept = own if own.ndim == given["self"].ndim else own.unsqueeze(dim)
        rows = as_rows(kept, dim).cpu().clone()
        choice = Choice(rows, dim, 1 if _LARGEST_FIRST[op](a) else -1, scores, self.rate)
        wanted = self.imposed.get(len(self.all))
        self.all.append(choice)
        if wanted is None or wanted.shape != rows.shape:
            return None
        wanted = wanted.where(wanted != FREE, rows)
        if scores and not torch.equal(wanted, rows):
            wanted = wanted.where(choice.allows(wanted)[:, None], rows)
        if torch.equal(wanted, rows):
            return None
        rows.copy_(wanted)
        return wanted.view(kept.movedim(dim, -1).shape).movedim(-1, dim).to(own.device).contiguous()

    def result(self, op: Any, given: dict[str, Any], result: Any, indices: Tensor | None) -> Any:
        """What the op returns if it chooses these."""
        if indices is None:
            return result
        if isinstance(result, Tensor):
            return indices.view(result.shape).clone()
        values = aten.gather(given["self"], (defaults(op) | given)["dim"], indices)
        return tuple(x.view(result[0].shape).clone() for x in (values, indices))


class Choosing(Guard):
    """Imposes choices on a plain run."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self._choices = choices

    def execute(self, op: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
        result = as_given(quickly(op, own), given, own)
        if not self._choices.applies(op, given):
            return result
        return self._choices.result(op, own, result, self._choices.made(op, own, result, None))


def as_rows(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, -1).reshape(-1, x.shape[dim])
