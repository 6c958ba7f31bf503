"""From one comparison to a verdict: what is blind, and what a failed test does not prove."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tolmodel.checks.models.comparison import GROSS, Comparison, compare
from tolmodel.checks.models.located import Compared, listed
from tolmodel.checks.models.simulation import Simulation
from tolmodel.formats import bf16
from tolmodel.judge.arrays import as_grid, sampled_places
from tolmodel.judge.outcome import SEVERITY

# Decisions near their thresholds flip in few rows: in 16 bits, in a few percent.
_FLIPPED = 0.25
# A flip gives a row another of the values that it could have. Two of those are at most twice the
# largest one's size apart.
_EXCHANGED = 2.0
# Another order of the same steps may err as much as eager torch does, the other way.
_AS_EAGER = 2.0
# An input that is permuted, or scaled to suit its module, is further off than this share of it.
_NEAR = 0.25
# Four constants that are rounded to bfloat16 scale a result by at most this.
_CONSTANTS = 4 * bf16.unit_roundoff
# Where more of the simulated errors' energy than this is a gain, one shared factor may err by much.
_SHARED = 1 / 3
_SAMPLE = 2**12


def verdict(
    actual: Tensor,
    simulation: Simulation,
    real: Tensor | None,
    rate: float,
    given: Tensor | None = None,
    ranks: int = 1,
) -> tuple[Compared | None, Tensor]:
    """None if nothing is left to compare; and the rows that fail. `given` is the module's input."""
    found = compare(actual.to(simulation.eager.device), simulation, real, rate, ranks)
    outcome, failed = found.outcome, found.failed_rows
    if not (found.compared or found.broken):
        return None, failed
    gain = outcome.smallest_gain or math.inf
    row = Compared("", found.ratio, "noise", gain, used=outcome.used)
    if outcome.passed:
        if gain > _CONSTANTS and (hidden := _gain_on_eager(found, simulation, real)):
            cause = f"gain: it is eager torch's result, roundings and all, times {1 + hidden:.4g}"
            used = abs(hidden) / _CONSTANTS
            return replace(row, verdict="suspect", used=used, cause=cause), failed
        if gain > GROSS and outcome.scan.largest:
            cause = "rounding alone may change it so much that a gross fault would pass"
            return replace(row, verdict="unclear", cause=cause), failed
        return row, failed
    if excuse := "" if found.broken else _excuse(found, simulation, real, rate):
        return replace(row, verdict="unclear", cause=excuse), failed
    given = None if given is None else given.to(simulation.eager.device)
    return replace(row, verdict="suspect", cause=found.cause(simulation.latest, given)), failed


def of_integers(wrong: Tensor, rounded: bool) -> Compared:
    """`wrong` marks those that differ, and `rounded` says whether a rounding reaches them."""
    if not (share := float(wrong.double().mean())):
        return Compared("", 0.0, "noise", math.inf)
    cause = f"{int(wrong.sum()):,} of its {wrong.numel():,} integers differ"
    if rounded and share <= 2 * _FLIPPED:
        cause += ", as where a rounding flips a decision"
        return Compared("", 0.0, "unclear", math.inf, cause=cause)
    return Compared("", math.inf, "suspect", math.inf, used=math.inf, cause=cause)


def is_near(actual: Tensor, exact: Tensor, real: Tensor | None) -> bool:
    """Whether the candidate's tensor is meant as the same quantity as the model's."""
    error = (actual.to(exact) - exact).nan_to_num_(0, 0, 0)
    error = error if real is None else error * real.to(error.device)
    return bool(error.norm() < _NEAR * exact.nan_to_num(0, 0, 0).norm())


def worst(found: list[Compared]) -> Compared:
    """With the smallest gain of the first that has one."""
    gain = next((x.smallest_gain for x in found if x.smallest_gain < math.inf), math.inf)
    return replace(max(found, key=lambda x: (SEVERITY[x.verdict], x.used)), smallest_gain=gain)


def _gain_on_eager(found: Comparison, simulation: Simulation, real: Tensor | None) -> float:
    """A gain that the errors of a long 16-bit sum would hide, or 0.

    A candidate that has eager torch's own errors, element by element, took the same steps. Those
    errors then cancel between the two, and what is left is no rounding of these steps.
    """
    one, truth = simulation.latest, found.truth
    places = torch.from_numpy(sampled_places(as_grid(tuple(truth.shape)), _SAMPLE)).to(truth.device)
    compared = truth.take(places).isfinite()
    if real is not None:
        compared &= real.to(truth.device).expand(truth.shape).take(places)

    def split(x: Tensor, along: Tensor) -> tuple[float, float]:
        """The multiple of `along` in it, and the norm of the rest over that of `along`."""
        x, along = (y.reshape(-1)[places].to(truth).where(compared, 0) for y in (x, along))
        gain = (x * along).sum() / along.square().sum()
        return float(gain), float((x - gain * along).norm() / along.norm())

    factor, unshared = split(found.actual, simulation.eager)
    # A candidate that only lacks a gain of eager torch's is the more accurate of the two.
    if not min(abs(factor - 1), 2 * abs(split(found.actual, truth)[0] - 1)) > _CONSTANTS:
        return 0.0
    runs = (split(x, truth) for x in one.errors)
    gains, rests = (math.hypot(*x) for x in zip(*runs, strict=True))
    # A result that is mostly error, as a gradient that vanishes is, has no gain to speak of.
    own = split(simulation.eager, truth)[1]
    same = unshared < min(own, abs(factor - 1)) / 2 and own < GROSS
    return factor - 1 if same and gains**2 < _SHARED * (gains**2 + rests**2) else 0.0


def _excuse(found: Comparison, simulation: Simulation, real: Tensor | None, rate: float) -> str:
    """Why a failed test does not show a fault."""
    if (one := simulation.latest).random:
        return f"it depends on the random draws of {listed(list(one.random))}; call eval()"
    # The largest of a window is the same whichever of two equal ones is taken.
    deciding = [op for op in one.decisions if "pool" not in op]
    failed = found.failed_rows
    if deciding and 0 < (share := float(failed.float().mean())) <= _FLIPPED:
        others = ~failed if real is None else real & ~failed.to(real.device)
        errors, sizes = (
            torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), dim=-1).max()
            for x in (found.actual.to(found.truth) - found.truth, found.truth)
        )
        if (
            errors <= _EXCHANGED * sizes
            and compare(found.actual, simulation, others, rate).outcome.passed
        ):
            return (
                f"{share:.1%} of its rows are off, as where a rounding flips a decision of "
                f"{listed(deciding)}"
            )
    eager = compare(simulation.eager.double(), simulation, real, rate)
    if not (eager.outcome.passed or eager.broken) and found.ratio <= _AS_EAGER * eager.ratio:
        return "the model itself errs as much in eager torch, which is more than was simulated"
    return ""
