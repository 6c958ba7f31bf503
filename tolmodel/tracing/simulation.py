"""The replays behind a recommendation, and what they show of each output."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tolmodel.errors import NoUsefulTolerance
from tolmodel.formats import Array, fp32, fp64
from tolmodel.model.allowances import STRESS
from tolmodel.model.errors.deviations import independent_elements, measured_freedom
from tolmodel.model.errors.one_rounding import EVEN_KURTOSIS
from tolmodel.tracing import settings
from tolmodel.tracing.graph import History, Node, View, leaves
from tolmodel.tracing.noise import FLOAT64_GAIN, Noise, pieces
from tolmodel.tracing.products import cut_to
from tolmodel.tracing.program import Key
from tolmodel.tracing.run import Run, host
from tolmodel.tracing.trace import Trace

# Runs with noise. Their number follows an estimate of their cost, not a clock, so that the same
# call always gives the same pair. The costs are seconds on one core of a Xeon.
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 24, 128, 0.4
# A function is large if a run takes longer than this. Its errors are then drawn as signs, in
# float32 if that carries them. It stops once its deviations are known as well as from the most
# runs.
_LARGE_SECONDS, _LARGE_RUNS = 0.01, range(4, 17)
# Fewer elements than this do not show how well that is.
_ENOUGH_ELEMENTS = 256
_NODE_SECONDS, _MIXING_SECONDS, _VALUE_SECONDS, _PRODUCT_SECONDS = 7e-5, 2e-4, 6e-9, 6e-11
# Each kind of op gets a run with its noise alone, up to this many kinds; fewer in a large function.
_MOST_KINDS, _LARGE_KINDS = 12, 3
# float32 carries errors of its own size if they are made this much larger: its roundings then add
# 1 / 256 to the variance. So the errors as replayed must be, relative to the result, at least that
# many float32 roundings. Amplified ones must stay small enough to act linearly.
_AMPLIFIED = 16.0
_CARRIED, _LINEAR = _AMPLIFIED * fp32.unit_roundoff / 4, 2.0**-10
# Variances of values between these, times u^2, stay in float32's range.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**48
# m uniform errors stay within sqrt(3 m) deviations. Past this many, that is beyond the 7 that a
# normal error reaches with a chance of 1e-12, an element's rate by default.
_FEW_ROUNDINGS = 16
_SAMPLE = 2048
_PROGRESS_DELAY = 5


@dataclass
class Evidence:
    """What the runs showed of one output. The tensors are flat, and float64 except `eager`."""

    view: View
    exact: Tensor
    eager: Tensor
    # Of each element's error before its last rounding. During the runs, its summed square.
    deviation: Tensor
    # How many roundings reach an element before its last.
    roundings: float
    # The places of a few elements, and their errors in each run.
    places: Tensor
    samples: list[Array] = field(default_factory=list)
    # The summed squared error that each kind of op makes alone.
    shares: dict[str, float] = field(default_factory=dict)
    # The largest change that a turned decision made.
    jump: float = 0.0
    # Whether the errors were drawn as signs.
    signs: bool = False

    @property
    def history(self) -> History:
        return self.view.store.history

    @property
    def gain(self) -> float:
        return FLOAT64_GAIN if self.history.unit <= fp64.unit_roundoff else 1.0

    @property
    def typical(self) -> float:
        """The root mean square of the deviations."""
        return float(torch.linalg.vector_norm(self.deviation)) / math.sqrt(len(self.deviation))

    @property
    def independent(self) -> float:
        """What the elements are worth as independent ones."""
        return independent_elements(np.stack(self.samples), len(self.exact)) if self.samples else 1

    @property
    def bounded(self) -> bool:
        return self.roundings <= _FEW_ROUNDINGS

    def nominal(self, runs: int) -> int:
        """A mean square has 2 / (kurtosis - 1) degrees of freedom for each run.

        Sums of uniform errors have at most those of one, so no more sampling noise is taken for
        granted than there is.
        """
        return int(runs * 2 / (EVEN_KURTOSIS - 1)) if self.bounded else runs

    @property
    def freedom(self) -> int:
        """The degrees of freedom of each deviation. Those of signs are measured."""
        runs = len(self.samples) or _MOST_RUNS
        if not (self.signs and self.samples):
            return self.nominal(runs)
        if self.independent < _ENOUGH_ELEMENTS:
            return runs
        return min(measured_freedom(np.stack(self.samples)), _MOST_RUNS)

    def energy(self, result: Tensor) -> float:
        return sum(float(error.square_().sum()) for (error,) in self.errors(result))

    def errors(self, result: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Pieces of a result's error. Equal infinities are a mask, not an error."""
        shaped = (x.view(result.shape) for x in (self.exact, *others))
        for exact, *rest, value in pieces(*shaped, result):
            error = value.to(exact) - exact
            yield error if error.sum().isfinite() else error.masked_fill_(value == exact, 0), *rest


@dataclass
class Simulation:
    outputs: dict[Key, Evidence]
    runs: int
    # The ops whose narrow accumulators can stall.
    stalls: tuple[str, ...]


def simulate(trace: Trace, runs: int | None = None) -> Simulation:
    """Each output element's true value, and the deviation of its error before its last rounding.

    A deviation is the root mean square over `runs` replays with independent errors; by default, as
    many as a pair needs. It holds no turned decision: see `Evidence.jump`.
    """
    cost = _cost(trace)
    large = cost > _LARGE_SECONDS
    replays = _Replays(trace, large)
    most = runs or (
        _LARGE_RUNS[-1] if large else int(np.clip(_SECONDS / cost, _FEWEST_RUNS, _MOST_RUNS))
    )
    with tqdm(
        desc=trace.program.name, unit=" runs", delay=_PROGRESS_DELAY, mininterval=1, leave=False
    ) as replays.progress:
        if replays.outputs and replays.first_sample():
            for seed in range(1, most):
                if large and not runs and seed in _LARGE_RUNS and replays.known():
                    most = seed
                    break
                replays.sample(replays.noisy(seed))
            for one in replays.outputs.values():
                one.deviation.div_(most).sqrt_().div_(one.gain * replays.amplitude)
            replays.attribute(most)
            if replays.truth.decisions:
                for seed, sign in product(range(2), (1, -1)):
                    replays.stress(Noise(seed, sign * STRESS))
    return Simulation(replays.outputs, most, tuple(replays.stalls))


Results = list[tuple[Evidence, Tensor]]


class _Replays:
    """The true run, then noisy ones in the format `work`, at `amplitude` times their size."""

    def __init__(self, trace: Trace, large: bool) -> None:
        self.trace, self.work, self.amplitude = trace, torch.float64, 1.0
        self.large = large
        self.stalls: dict[str, None] = {}
        self.labels: set[str] = set()
        self.progress: Any = None
        self._fits_float32 = large and _may_use_float32(trace)
        self.truth = Run(keeps=False, watch=self._check_range) if self._fits_float32 else Run()
        found = {key: _evidence(trace, key, x) for key, x in trace.replay(self.truth).items()}
        for one in found.values():
            one.signs = large
        self.outputs = {key: one for key, one in found.items() if one.exact.numel()}

    def _check_range(self, node: Node, arguments: list[Any], results: list[Any]) -> None:
        if node.rule.kind != "mixing":
            return
        # A layer's inputs may hold a mask, which is never squared.
        for x in leaves(
            results if not node.rule.factors and node.rule.layer else [arguments, results], Tensor
        ):
            if x.is_floating_point() and x.numel():
                size = max(float(x.amax()), -float(x.amin()))
                self._fits_float32 &= size == 0 or _SMALLEST < size < _LARGEST

    def replayed(self, run: Run) -> Results:
        results = self.trace.replay(run)
        self.progress.update()
        self.stalls.update(run.stalls)
        self.labels |= run.noisy
        for key, one in self.outputs.items():
            if key not in results or results[key].shape != one.view.shape:
                raise NoUsefulTolerance("rounding can change the shape of what fn returns")
        return [(one, results[key]) for key, one in self.outputs.items()]

    def noisy(self, seed: int, only: frozenset[str] | None = None) -> Results:
        return self.replayed(
            Run(
                Noise(seed, self.amplitude, signs=self.large), only, self.truth.decisions, self.work
            )
        )

    def first_sample(self) -> bool:
        """Settle on the cheapest format that carries the errors. False if no op makes any."""
        ways = [(torch.float32, 1.0), (torch.float32, _AMPLIFIED)] * self._fits_float32
        if all(
            x.before.unit <= fp32.unit_roundoff and not (x.stored or cut_to(x))
            for x in self.trace.nodes
        ):
            ways.reverse()
        for self.work, self.amplitude in [*ways, (torch.float64, 1.0)]:
            results = self.noisy(0)
            if not self.labels:
                return False
            if self.work == torch.float64 or all(self._carries(*result) for result in results):
                break
            for node in self.trace.nodes:
                node.notes.kept.clear()
        self.sample(results)
        return True

    def _carries(self, one: Evidence, result: Tensor) -> bool:
        if not one.history.ops & self.labels:
            return not one.history.roundings
        size = float(torch.linalg.vector_norm(one.exact.nan_to_num(0, 0, 0)))
        error = math.sqrt(one.energy(result))
        if self.amplitude > 1:
            return _CARRIED * size < error < _LINEAR * size
        # At their own size, errors are carried only where narrow ones dwarf float32's.
        return _CARRIED * _AMPLIFIED * size < error < math.inf

    def sample(self, results: Results) -> None:
        for one, result in results:
            for error, squares in one.errors(result, one.deviation):
                squares.addcmul_(error, error)
            drawn = result.take(one.places) - one.exact[one.places]
            one.samples.append(drawn.nan_to_num(0, 0, 0).cpu().numpy())

    def known(self) -> bool:
        return all(one.freedom >= one.nominal(_LARGE_RUNS[-1]) for one in self.outputs.values())

    def attribute(self, runs: int) -> None:
        """Each kind's share of the variance. In a large function the last gets what is left."""
        large = self.large
        kinds = self._kinds(_LARGE_KINDS if large else _MOST_KINDS)
        rest = kinds.pop() if large or len(kinds) == 1 else None
        repeats = 1 if large or not kinds else max(runs // (4 * len(kinds)), 1)
        for kind, seed in product(kinds, range(repeats)):
            for one, result in self.noisy(seed, kind):
                if own := ", ".join(sorted(kind & one.history.ops)):
                    energy = one.energy(result) / (one.gain * self.amplitude) ** 2 / repeats
                    one.shares[own] = one.shares.get(own, 0.0) + np.nan_to_num(energy, posinf=0)
        for one in self.outputs.values():
            if rest and (own := ", ".join(sorted(rest & one.history.ops))):
                left = one.typical**2 * len(one.exact) - sum(one.shares.values())
                one.shares[own] = max(left, 0.0)

    def _kinds(self, most: int) -> list[frozenset[str]]:
        """The labels with the most and coarsest roundings, each alone, and then the rest."""
        weight = dict.fromkeys(sorted(self.labels), 0.0)
        for node in self.trace.nodes:
            if node.label in weight:
                weight[node.label] += sum(x.unit_roundoff**2 for x in node.formats if x)
        labels = sorted(weight, key=lambda label: -weight[label])
        alone = labels[: min(most, len(labels)) - 1]
        return [*(frozenset([label]) for label in alone), frozenset(labels[len(alone) :])]

    def stress(self, noise: Noise) -> None:
        stressed = Run(noise)
        self.trace.replay(stressed)
        made, true = stressed.decisions, self.truth.decisions
        if (
            made.keys() == true.keys()
            and all(made[k].shape == true[k].shape and (made[k] == true[k]).all() for k in made)
            and not self.trace.branches
        ):
            return
        for one, result in self.replayed(Run(imposed=made)):
            for (error,) in one.errors(result):
                one.jump = max(one.jump, float(error.abs_().nan_to_num_(0, 0, 0).max()))


def _may_use_float32(trace: Trace) -> bool:
    """Not on a GPU, nor if torch is set to cut float32 operands: the replay would do so too."""
    stores = {view.store for node in trace.nodes for view in (*node.reads, *node.results) if view}
    return (
        not trace.branches
        and not any(settings.operand_format(op, "cpu") for op in ("matmul", "conv"))
        and all(x.dtype != torch.float64 and host(x.device).type == "cpu" for x in stores)
    )


def _evidence(trace: Trace, key: Key, exact: Tensor) -> Evidence:
    if key not in trace.views or exact.shape != trace.views[key].shape:
        raise NoUsefulTolerance("rounding changes the shape of what fn returns")
    flat, numel = exact.reshape(-1), exact.numel()
    places = (
        np.random.default_rng(0).integers(numel, size=_SAMPLE)
        if numel > _SAMPLE
        else np.arange(numel)
    )
    view = trace.views[key]
    writers = [
        node
        for node in trace.nodes
        if node.results and node.results[0] and node.results[0].store is view.store
    ]
    last = (
        len(writers) == 1
        and bool(writers[0].formats[0])
        and 0 in writers[0].notes.last | writers[0].notes.reused
    )
    roundings = view.store.history.roundings - last
    return Evidence(
        view,
        flat,
        trace.eager[key],
        torch.zeros_like(flat),
        roundings,
        torch.from_numpy(places).to(flat.device),
    )


def _cost(trace: Trace) -> float:
    seconds = _NODE_SECONDS * len(trace.views) + 1e-9
    for node in trace.recorded if trace.branches else trace.nodes:
        values = max((view.numel for view in (*node.reads, *node.results) if view), default=0)
        mixing = node.rule.kind == "mixing"
        seconds += _NODE_SECONDS * (1 + 3 * trace.branches) + _MIXING_SECONDS * mixing
        seconds += _VALUE_SECONDS * values * (1 + 2 * mixing)
        if mixing and len(node.reads) > 1 and node.results[0]:
            # For a matrix product, the root of the three sizes' product is m * n * k.
            *_, second, first = sorted(view.numel for view in node.reads)
            work = math.sqrt(first * second * node.results[0].numel)
            if "attention" in node.name:
                work = 50 * first * node.reads[1].shape[-2] / 8
            seconds += (
                _PRODUCT_SECONDS
                * work
                * any(word in node.name for word in ("mm", "conv", "attention"))
            )
    return seconds + _VALUE_SECONDS * sum(view.numel for view in trace.views.values())
