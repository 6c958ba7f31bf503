"""A plan's rounding errors along each scenario's running sum."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri

from tolmodel.formats import Array, Format
from tolmodel.model import sampling
from tolmodel.model.allowances import ALIKE_VARIANCE, SURELY_INEXACT
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.one_rounding import EVEN_KURTOSIS, repeats
from tolmodel.model.sums.additions import Added, GridErrors, regridding
from tolmodel.model.sums.base import Stage
from tolmodel.model.sums.partial_sums import PartialSums
from tolmodel.model.sums.running_sums import Paths, plain_paths
from tolmodel.model.sums.summation_trees import Level, Plan, groups_by_level
from tolmodel.model.sums.terms import Terms
from tolmodel.platforms.units import GUARD_BITS

# From this many additions on, their errors' sum is near enough to linear in the terms' sum.
_RUN = 8
_NOISE_ROWS = 33
_LEAST = 2.0**-4
# A run of steps on a matrix unit is averaged over this many places in each binade.
_IN_BINADE = 64
# The largest product of a tensor-core step is followed at the sizes it exceeds with these chances.
_LARGEST_PRODUCT = (0.5, 0.05, 1e-3, 1e-6)


class Accumulation:
    """Follows plans over sums of independent, like terms, in multiples of `unit`."""

    def __init__(self, sums: PartialSums, unit: float, binades: Terms) -> None:
        """`binades` are those of the terms as a matrix unit aligns them."""
        self.sums, self.terms, self.unit, self.binades = sums, sums.terms, unit, binades
        self.grids = GridErrors(self.terms)

    def spacing(self, fmt: Format, value: Any) -> Array:
        # Results far below the terms come from cancellation, which is exact. The floor keeps
        # their tables from being built.
        return fmt.spacing(value, max(fmt.smallest_normal / self.unit, _LEAST))

    def stages(
        self, plan: Plan, paths: Paths, *, last_is_cast: bool, start: Any = 0.0
    ) -> list[Stage]:
        """As `Sums.stages`. `start` is what the innermost accumulators begin with."""
        stages: list[Stage] = []
        n = int(paths.knots[-1])
        for level, groups, roundings in reversed(list(groups_by_level(plan, n))):
            inner = sum((stage.error for stage in stages), Error())
            adder = _Adder(self, level, inner.map(lambda x: np.sum(paths.weight * x)), n)
            if groups is None:
                error, peak = self._averaged(adder, paths, roundings)
            else:
                error, peak = Error(), np.zeros_like(paths.weight)
                for group in groups:
                    places = level.places(*group, len(groups))
                    skip = last_is_cast and level is plan[-1]
                    part, top = _chain(adder, paths, places, skip, 0.0 if stages else start)
                    error, peak = error + part, np.maximum(peak, top)
            stages.append(Stage(level, roundings, error, peak))
        return stages

    def _averaged(self, adder: "_Adder", paths: Paths, roundings: int) -> tuple[Error, Array]:
        """Many like groups: one ordinary group's error, repeated, and one that holds the jump."""
        level = adder.level
        places = level.places(0, level.span, groups=4)
        plain = plain_paths(self.sums, places)
        one, peak = _chain(adder, plain, places, False, 0.0)
        each = math.ceil(level.span / level.part) - (0 if level.stores or level.core else 1)
        # The groups' means and variances differ, which widens and fattens the total.
        # The part of a mean that follows the group's sum, as truncation's does, follows the total.
        spread = self.sums.spread(level.span)
        surplus = np.clip(plain.sums[-1] - level.span * self.terms.mean, -4 * spread, 4 * spread)
        slope = np.mean(one.bias * (surplus - surplus.mean())) / (np.var(surplus) or 1.0)
        unlike = Error(variance=np.var(one.bias - slope * surplus), fourth=3 * np.var(one.variance))
        pooled = replace(one.map(np.mean), cap=np.max(one.cap) + np.ptp(one.bias)) + unlike
        surplus = paths.sums[-1] - paths.knots[-1] * self.terms.mean
        surplus = np.sign(surplus) * np.maximum(np.abs(surplus) - paths.jump, 0)
        error = pooled.repeated(roundings / each) + Error(bias=slope * surplus)
        if not self.sums.normal:
            beside = np.full_like(paths.jump, self.sums.spread(level.part))
            holder = adder.add(paths.jump, paths.jump, beside, level.span, each).error
            error += replace(holder, bias=0.0, bias_radius=holder.bias_radius + np.abs(holder.bias))
        return error, np.maximum(peak.max(), paths.jump)


class _Adder:
    """One level's additions, by the mechanism that suits its parts."""

    def __init__(self, owner: Accumulation, level: Level, inner: Error, n: int) -> None:
        self.owner, self.level = owner, level
        sums, share = owner.sums, level.part / n
        self.mean = level.part * sums.terms.mean
        self.spread = sums.spread(level.part)
        self.deviation = math.sqrt(level.part) * sums.terms.deviation
        self.grids: GridErrors | None = None
        self.climbs = True
        if level.source is None:
            self.grids = owner.grids
        elif level.span >= _RUN * level.part:
            # The parts' own errors move them against the grid, so they must be small beside
            # the parts' spread for their distribution to be trusted.
            blur = (abs(inner.bias) + inner.bias_radius) * share + owner.spacing(
                level.source, self.mean
            )
            if self.spread > blur or not self.mean:
                stored = replace(level.source, min_exponent=-1000, max=np.inf)
                self.grids = GridErrors(sums.as_terms(level.part, stored, inner.bias * share))
        if level.core is not None:
            self._core_means = cache(self._tabulate_core)
            width = min(level.part, level.span)
            self.largest = [owner.binades.size_exceeded(c / width) for c in _LARGEST_PRODUCT]
            # Where nearly every step is inexact anyway, climbing adds under 1% to the variance.
            usual = np.atleast_1d(sums.spread(level.span) + abs(sums.terms.mean) * level.span)
            self.climbs = owner.grids.inexact(owner.spacing(level.format, usual), width)[0] < 0.99

    def add(self, before: Array, after: Array, part: Array, off_grid: Any, count: int) -> Added:
        """`count` additions that end near `after`; `off_grid` terms may have left finer bits."""
        level, owner = self.level, self.owner
        if level.core is not None:
            one = count == 1
            added = (
                self._on_core(before, part, self.largest) if one else self._core_run(after, count)
            )
            climb = self._climb(before, after, off_grid, added.inexact) if self.climbs else Error()
            return added._replace(error=added.error + climb)
        step = owner.spacing(level.format, after)
        if level.stores:
            assert level.source is not None
            lattice = np.maximum(owner.spacing(level.source, after), step / (4 * level.span))
            added = self._merged(after, step, lattice, level.span)
        elif self.grids is None or (count == 1 and level.source is not None):
            own = owner.spacing(level.source or level.format, part)
            held = owner.spacing(level.format, before if count == 1 else after)
            finer = (own < step) * level.part + (held < step) * off_grid
            added = self._merged(after, step, np.minimum(own, held), finer)
        else:
            added = self._from_table(after, step)
            climb = self._climb(before, after, off_grid, added.inexact)
            if owner.sums.terms.mean and level.rounding != "stochastic":
                # Those bits shift the grid, so terms that all err alike then err otherwise.
                alike = np.maximum(1 - added.error.variance / (ALIKE_VARIANCE * step * step), 0)
                shifted = alike * added.inexact * (owner.spacing(level.format, before) < step)
                climb = replace(climb, bias_radius=shifted * step / 2)
            if count == 1:
                error = replace(added.error + climb, cap=np.maximum(added.error.cap, climb.cap))
            else:
                error = added.error.repeated(count) + climb
            return added._replace(error=error)
        return added._replace(error=added.error.repeated(count))

    def _climb(self, before: Array, after: Array, off_grid: Any, inexact: Array) -> Error:
        """A sum that climbs a binade loses its own last bits, unless its term errs anyway."""
        step, held = (self.owner.spacing(self.level.format, x) for x in (after, before))
        chance = self.owner.grids.inexact(step, off_grid) * (1 - inexact)
        return regridding(after, step, held, self.level.rounding, chance)

    def _ties(self, step: Array, inexact: Array) -> Array:
        """The variance of an inexact part over that of an even error.

        Where a single term leaves the grid, the part errs as that term does: often by a tie.
        """
        lone = self.owner.grids.on(step)
        ties = np.maximum(
            12 * lone.error.variance / (step * step) / np.maximum(lone.inexact, 1e-12), 1
        )
        return ties + (1 - ties) * inexact**2

    def _from_table(self, after: Array, step: Array) -> Added:
        assert self.grids is not None
        if self.level.rounding != "truncate":
            added = self.grids.on(step, self.level.rounding)
        else:
            down, up = self.grids.on(step, "down"), self.grids.on(step, "up")
            error = down.error.map(lambda a, b: np.where(after < 0, b, a), up.error)
            added = Added(error, down.inexact, np.where(after < 0, up.slope, down.slope))
        if self.level.source is None:
            return added
        # Sums of narrow terms have fewer bits than their format has room for.
        possible = self.owner.grids.inexact(step, self.level.part)
        share = np.minimum(possible / np.maximum(added.inexact, 1e-12), 1)
        error = added.error.repeated(share)
        variance = error.variance * self._ties(step, possible)
        rarer = (
            np.maximum(EVEN_KURTOSIS - 3 * share, 0)
            * variance
            * variance
            / np.maximum(share, 1e-12)
        )
        error = replace(error, variance=variance, fourth=error.fourth + rarer, cap=added.error.cap)
        return Added(error, added.inexact * share, added.slope * share)

    def _merged(self, after: Array, step: Array, lattice: Array, finer: Any) -> Added:
        """Two partial sums meet, of which `finer` terms lie on a lattice below the result's."""
        level = self.level
        chance = self.owner.grids.inexact(step, finer)
        error = regridding(after, step, lattice, level.rounding, chance)
        if self.mean and level.rounding != "stochastic":
            # Parts that vary by less than a step repeat their error instead of averaging it.
            alike = repeats(self.spread, step)
            repeated = alike * np.minimum(chance / SURELY_INEXACT, 1) * (error.cap > 0)
            radius = repeated * np.minimum(step / 2, abs(self.mean))
            rest = 1 - 2 * radius / step
            error = replace(error.scaled(rest), bias=error.bias, bias_radius=radius)
        return Added(error, chance, np.zeros(1))

    def _core_run(self, after: Array, count: int) -> Added:
        """Many steps, over which the sum's place in its binade and the products average out."""
        binade = np.frexp(np.maximum(np.abs(after), _LEAST / 2) / _LEAST)[1]
        table = self._core_means(int(binade.max()) // 8 * 8 + 8) * count
        *fields, inexact, slope = table.take(2 * binade + (after < 0), axis=1)
        return Added(Error(*fields), inexact / count, slope / count)

    def _tabulate_core(self, binades: int) -> Array:
        """The fields of one step's `Added`, for each binade from `_LEAST` / 2 up and each sign."""
        places = _LEAST * 2.0 ** (np.arange(binades)[:, None, None] - sampling.even(_IN_BINADE))
        after = places * np.array([[1.0], [-1.0]])
        part = self.mean + self.spread * ndtri(sampling.even(_IN_BINADE, 1)) + 0 * after
        added = self._on_core(after - part, part, self.largest[:1])
        fields = np.array(np.broadcast_arrays(*vars(added.error).values(), *added[1:]))
        return fields.mean(axis=-1).reshape(len(fields), -1)

    def _on_core(self, before: Array, part: Array, sizes: list[float]) -> Added:
        """Products are cut to the grid of the largest addend; then their total is rounded.

        Large products that cancel leave no trace in the path, yet they set the grid: `sizes`.
        """
        level, owner, after = self.level, self.owner, before + part
        assert level.core is not None
        step = owner.spacing(level.format, after)
        product = np.minimum(np.abs(part) / 2, owner.terms.largest)
        fused, width = level.core.design == "fused", min(level.part, level.span)
        seen = np.maximum(np.abs(before) * fused, product)
        grids = [owner.spacing(level.core.aligned, np.maximum(seen, size)) for size in sizes]
        aligned, cut = grids[0], owner.grids.on(grids[0], "truncate")
        cuts = cut.error.repeated(width)
        usual = cuts.variance
        for grid, share in zip(grids[1:], _LARGEST_PRODUCT, strict=False):
            rare = owner.grids.on(grid, "truncate").error.repeated(width)
            extra = np.maximum(rare.variance - usual, 0) + (rare.bias - cuts.bias) ** 2
            cuts += Error(variance=share * extra, fourth=3 * share * extra * extra)
            cuts = replace(cuts, cap=np.maximum(cuts.cap, rare.cap + np.abs(rare.bias - cuts.bias)))
        chance = owner.grids.inexact(step, width)
        total = regridding(after, step, aligned, level.rounding, chance)
        if level.rounding == "nearest":
            total = replace(total, variance=total.variance * self._ties(step, chance))
        # The running sum is cut too, when a product is larger still.
        held = owner.spacing(level.format, before)
        cut_sum = regridding(before, aligned, held, "truncate", chance * (before != 0))
        error = cuts + total + cut_sum
        if level.core.design == "products first":
            # Here the running sum is rounded down, and so is the total, in its guard bits.
            guard = step * 2.0**-GUARD_BITS
            lost = (
                owner.grids.inexact(np.maximum(guard, aligned), width)
                * guard
                / 2
                * (guard > aligned)
            )
            error += Error(bias=-lost - cut_sum.bias - np.abs(cut_sum.bias))
        if self.spread < abs(self.mean):
            alike = np.exp(-2 * (np.pi * owner.sums.spread(width) / step) ** 2)
            error = replace(error, bias_radius=alike * total.cap)
        return Added(error, chance, cut.slope)


def _chain(
    adder: _Adder, paths: Paths, places: list[int], skip_last: bool, start: Any
) -> tuple[Error, Array]:
    """One group's error, and the largest magnitude that its accumulator holds."""
    level, size = adder.level, len(paths.weight)
    here = paths.at(places[0])
    origin = here - start
    error, drift, peak = Error(), np.zeros(size), np.zeros(size)
    off_grid: Array = np.zeros(size)
    coarsest: Array = np.zeros(size)
    seen = np.zeros(size) + start
    for row, (first, last) in enumerate(pairwise(places)):
        before, there = here - origin + drift, paths.at(last)
        stretch, here = there - here, there
        parts = math.ceil((last - first) / level.part)
        opens = row == 0 and not (level.stores or level.core or np.any(start))
        count = parts - opens - (skip_last and last == places[-1])
        after, part = before + stretch, stretch
        if parts > 1:
            # One place, taken at random, stands for the whole stretch.
            share, wander = (x[row] for x in sampling.bridge(_NOISE_ROWS, size))
            spread = adder.owner.sums.spread(last - first)
            # The first and the last additions are one part away from its ends.
            share = (1 + opens + share * (parts - 1 - opens)) / parts
            after = before + share * stretch + wander * spread * math.sqrt(1 - 1 / parts)
            part = adder.mean + adder.spread * sampling.noise(_NOISE_ROWS, size, 4)[row]
        if adder.climbs:
            step = adder.owner.spacing(level.format, after)
            # A unit's few, mostly exact steps feel it when a new binade cuts every term so far.
            if level.core:
                off_grid = np.where(step > coarsest, first - places[0], off_grid)
        if count > 0:
            previous = seen if count > 1 or (parts > 1 and level.core is None) else before
            added = adder.add(previous, after, part, off_grid + opens * level.part, count)
            made = added.error
            if count * (level.part if level.core else 1) >= _RUN:
                # Lost terms make the error follow their sum. A heavy tail's jump is not lost.
                limit = 4 * adder.owner.sums.spread(last - first)
                surplus = (stretch - parts * adder.mean).clip(-limit, limit)
                explained = np.minimum((added.slope * limit / 4) ** 2, made.variance)
                bias = made.bias + added.slope * surplus
                made = replace(made, bias=bias, variance=made.variance - explained)
                drift = drift + np.sqrt(made.variance) * sampling.noise(_NOISE_ROWS, size, 6)[row]
            if not level.biases_cancel:
                one_sided = level.rounding == "truncate"
                bias = made.bias / 2 if one_sided else 0.0
                made = replace(
                    made, bias=bias, bias_radius=made.bias_radius + np.abs(made.bias - bias)
                )
            else:
                drift = drift + made.bias
            error += made
        if adder.climbs:
            clean = (step >= coarsest) & (count > 0)
            off_grid = (off_grid + (last - first)) * ~clean
            coarsest = np.maximum(coarsest, step * clean)
        seen, peak = after, np.maximum(peak, np.abs(here - origin + drift))
    return error, peak
