"""The replays behind a recommendation, and what they show of each output."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tolmodel.errors import NoUsefulTolerance
from tolmodel.formats import Array, fp64
from tolmodel.model.allowances import STRESS
from tolmodel.tracing.graph import History, View
from tolmodel.tracing.noise import FLOAT64_GAIN, Noise, pieces
from tolmodel.tracing.program import Key
from tolmodel.tracing.run import Run
from tolmodel.tracing.trace import Trace

# Runs with noise. Their number follows an estimate of their cost, not a clock, so that the same
# call always gives the same pair. The costs are seconds on one core of a Xeon.
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 24, 128, 0.4
# A run that takes longer than this costs up to six plain ones, so only 16 fit in 100 of those.
_COSTLY_SECONDS, _COSTLY_RUNS = 0.04, 16
_NODE_SECONDS, _MIXING_SECONDS, _VALUE_SECONDS, _PRODUCT_SECONDS = 7e-5, 2e-4, 6e-9, 6e-11
# Each kind of op gets a run with its noise alone, up to this many kinds.
_MOST_KINDS = 12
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


def simulate(trace: Trace) -> Simulation:
    truth = Run()
    outputs = {key: _evidence(trace, key, x) for key, x in trace.replay(truth).items()}
    histories = [one.history for one in outputs.values()]
    kinds = _kinds(sorted(frozenset().union(*(history.ops for history in histories))))
    cost = _cost(trace)
    runs = int(min(max(_SECONDS / cost, _FEWEST_RUNS), _MOST_RUNS))
    runs = _COSTLY_RUNS if cost > _COSTLY_SECONDS else runs
    stalls: dict[str, None] = {}

    def replayed(run: Run) -> Iterator[tuple[Evidence, Tensor]]:
        results = trace.replay(run)
        stalls.update(run.stalls)
        for key, one in outputs.items():
            if key not in results or results[key].shape != one.view.shape:
                raise NoUsefulTolerance("rounding can change the shape of what fn returns")
            yield one, results.pop(key)

    def sample(seed: int) -> None:
        for one, result in replayed(Run(Noise(seed), imposed=truth.decisions)):
            for error, squares in one.errors(result, one.deviation):
                squares.addcmul_(error, error)
            drawn = result.take(one.places) - one.exact[one.places]
            one.samples.append(drawn.nan_to_num(0, 0, 0).cpu().numpy())

    def attribute(name: str, seed: int) -> None:
        for one, result in replayed(Run(Noise(seed), kinds[name], truth.decisions)):
            if kinds[name] & one.history.ops:
                energy = sum(float(error.square_().nansum()) for (error,) in one.errors(result))
                one.shares[name] = one.shares.get(name, 0.0) + energy

    def stress(seed: int, sign: int) -> None:
        stressed = Run(Noise(seed, sign * STRESS))
        trace.replay(stressed)
        made, true = stressed.decisions, truth.decisions
        if (
            made.keys() == true.keys()
            and all(made[k].shape == true[k].shape and (made[k] == true[k]).all() for k in made)
            and not trace.branches
        ):
            return
        for one, result in replayed(Run(imposed=made)):
            for (error,) in one.errors(result):
                one.jump = max(one.jump, float(error.abs_().nan_to_num_(0, 0, 0).max()))

    jobs: list[Callable[[], None]] = [partial(sample, seed) for seed in range(runs)]
    if len(kinds) > 1:
        repeats = max(runs // (4 * len(kinds)), 1)
        jobs += [partial(attribute, name, seed) for name in kinds for seed in range(repeats)]
    if truth.decisions:
        jobs += [partial(stress, seed, sign) for seed in range(2) for sign in (1, -1)]
    outputs = {key: one for key, one in outputs.items() if one.exact.numel()}
    for job in tqdm(
        jobs if outputs else [],
        trace.program.name,
        unit=" runs",
        delay=_PROGRESS_DELAY,
        mininterval=1,
        leave=False,
    ):
        job()
    for one in outputs.values():
        one.deviation.div_(runs).sqrt_().div_(one.gain)
    return Simulation(outputs, runs, tuple(stalls))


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


def _kinds(labels: list[str]) -> dict[str, frozenset[str]]:
    """The labels in as many groups as get a run of their own."""
    count = min(len(labels), _MOST_KINDS)
    ends = [len(labels) * i // count for i in range(1, count + 1)]
    groups = [labels[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return {", ".join(group): frozenset(group) for group in groups}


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
