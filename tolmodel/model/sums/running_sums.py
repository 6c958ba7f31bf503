"""Scenarios for the running sum, drawn so that the rare ones that err most are well covered.

The error's variance grows with the partial sums, so its far tail comes from paths that wander far
and return. Those shapes are the leading eigenvectors of the sum of squared partial sums. They are
drawn much more often than they occur, and weighted back (importance sampling).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri

from tolmodel.formats import Array
from tolmodel.model import sampling
from tolmodel.model.allowances import FEW_TERMS, MANY_TERMS, MORE_SCENARIOS
from tolmodel.model.sums.partial_sums import PartialSums
from tolmodel.model.sums.summation_trees import Plan, groups_by_level

SCENARIOS = 4096

_PLAIN_SCENARIOS = 512
# The lesser shapes get the variance 1 / (1 - tilt * eigenvalue / largest), one tilt in turn.
_TILTS = np.array([0.0, 0.3, 0.55, 0.8, 0.95])
# Where terms are not normal, one scenario in this many has one stretch that is far out by itself.
_JUMP_PERIOD = 4


@dataclass(frozen=True, eq=False)
class Paths:
    """The exact running sum after `knots[i]` terms is `sums[i]`, with a column for each scenario.

    `jump` is by how much a heavy tail's largest term stands out from a normal sum's.
    """

    knots: Array
    sums: Array
    weight: Array
    jump: Array

    def at(self, position: float) -> Array:
        """The running sum after this many terms, linear between knots."""
        i = min(int(np.searchsorted(self.knots, position)), len(self.knots) - 1)
        if self.knots[i] == position:
            return self.sums[i]
        share = (self.knots[i] - position) / (self.knots[i] - self.knots[i - 1])
        return self.sums[i] + share * (self.sums[i - 1] - self.sums[i])

    def reversed(self) -> "Paths":
        """The same terms, added from the last to the first."""
        knots = self.knots[-1] - self.knots[::-1]
        return replace(self, knots=knots, sums=self.sums[-1] - self.sums[::-1])


def plain_paths(sums: PartialSums, places: list[int]) -> Paths:
    """Ordinary paths of equal weight, for averages over many groups."""
    count, steps = _PLAIN_SCENARIOS, len(places) - 1
    scores = sampling.noise(steps, count, stream=1).copy()
    for row in range(min(steps, 2)):
        half = ndtri(sampling.even(count // 2, row))
        scores[row] = np.concatenate([half, -half])
    return _paths(sums, np.array(places, float), scores, np.full(count, 1 / count))


def weighted_paths(sums: PartialSums, n: int, plans: Sequence[Plan], biased: bool = False) -> Paths:
    """Paths through every place that one of the plans looks at. A bias is one more dimension."""
    looks = [
        (level.places(*group, len(groups)), level.format.eps**2 / level.part)
        for plan in plans
        for level, groups, _ in groups_by_level(plan, n)
        if groups
        for group in groups
    ]
    knots = np.array(sorted({0, n, *(place for places, _ in looks for place in places)}), float)
    root = np.sqrt(np.diff(knots) / n)
    form = np.zeros((len(root), len(root)))
    for places, strength in looks:
        inside = (knots[:-1] >= places[0]) & (knots[1:] <= np.array(places[1:])[:, None])
        rows = inside * root * np.sqrt(strength * np.diff(places))[:, None]
        form += rows.T @ rows
    basis, strengths = _shapes(form, root)

    count = (
        SCENARIOS
        * (MORE_SCENARIOS if n in FEW_TERMS else 1)
        // (1 + (n >= MANY_TERMS and not biased))
    )
    shapes = _tilted(strengths, count)[: len(root)]
    scores = basis @ shapes
    if not sums.normal:
        chosen = np.arange(0, count, _JUMP_PERIOD)
        scores[:, chosen] = sampling.noise(len(root), len(chosen), stream=2)
        stretch = (sampling.even(len(chosen), 1) * len(root)).astype(int)
        scores[stretch, chosen] = sampling.REACH * (2 * sampling.even(len(chosen)) - 1)
        shapes = basis.T @ scores
    drawn = _tilted_ratio(shapes, strengths)
    if not sums.normal:
        inside = np.abs(scores) <= sampling.REACH
        jumps = inside / (2 * sampling.REACH * sampling.normal_density(scores * inside))
        drawn += (jumps.mean(axis=0) - drawn) / _JUMP_PERIOD
    return _paths(sums, knots, scores, 1 / drawn / np.sum(1 / drawn))


def _shapes(form: Array, total: Array) -> tuple[Array, Array]:
    """An orthonormal basis that starts with the total, then the shapes of the paths with none."""
    others = np.linalg.qr(total[:, None], mode="complete")[0][:, 1:]
    # Like groups have equal eigenvalues, whose vectors each BLAS would pick in its own way.
    form = form + np.diag(np.linspace(0, 1e-6 * (form.max() or 1), len(total)))
    strengths, vectors = np.linalg.eigh(others.T @ form @ others)
    strengths, vectors = np.maximum(strengths[::-1], 0), others @ vectors[:, ::-1]
    # An eigenvector's sign is arbitrary. Fixing it keeps pairs the same on every machine.
    vectors *= np.where(np.sqrt(np.arange(len(total), 0, -1)) @ vectors < 0, -1, 1)
    lesser = strengths[1:]
    return np.column_stack([total, vectors]), lesser / (lesser.max(initial=0) or 1)


def _tilted(strengths: Array, count: int) -> Array:
    """The total and the leading shape on an even lattice, and the lesser shapes tilted."""
    lattice, lesser, tilt = _draws(len(strengths), count)
    return np.vstack(
        [lattice, lesser * (1 / np.sqrt(1 - strengths[:, None] * _TILTS)).take(tilt, 1)]
    )


@lru_cache(maxsize=8)
def _draws(shapes: int, count: int) -> tuple[Array, Array, Any]:
    shares = np.stack([(np.arange(count) + 0.5) / count, sampling.even(count)])
    lesser = sampling.noise(shapes, count, stream=3).copy()
    for row in range(min(shapes, 3)):
        lesser[row] = ndtri(sampling.even(count, row + 2))
    tilt = (sampling.even(count, 1) * len(_TILTS)).astype(int)
    return sampling.stretched_scores(shares), lesser, tilt


def _tilted_ratio(shapes: Array, strengths: Array) -> Array:
    """How much more often `_tilted` draws these shapes than they occur."""
    lattice = np.clip(shapes[:2], -2 * sampling.REACH, 2 * sampling.REACH)
    ratio = np.prod(sampling.stretched_density(lattice) / sampling.normal_density(lattice), axis=0)
    scale = np.log1p(-_TILTS[:, None] * strengths).sum(axis=1, keepdims=True)
    exponent = (scale + _TILTS[:, None] * (strengths @ shapes[2:] ** 2)) / 2
    return ratio * np.exp(np.minimum(exponent, 200)).mean(axis=0)


def _paths(sums: PartialSums, knots: Array, scores: Array, weight: Array) -> Paths:
    running, jump = np.zeros((len(knots), len(weight))), np.zeros(len(weight))
    for i, (start, end) in enumerate(pairwise(knots)):
        count = int(end - start)
        stretch = sums.at_score(count, scores[i])
        running[i + 1] = running[i] + stretch
        if not sums.normal:
            normal = np.abs(scores[i]) * sums.spread(count)
            jump = np.maximum(jump, np.abs(stretch - count * sums.terms.mean) - normal)
    return Paths(knots, running, weight, np.minimum(jump, sums.terms.largest))
