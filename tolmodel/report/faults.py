"""Which faulty kernels a pair rejects."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tolmodel.errors import usual_errstate
from tolmodel.model.analysis import GAIN, Analysis, ErrorDistribution
from tolmodel.model.errors.distributions import ScenarioMixture
from tolmodel.model.stochastic.faults import FewBits
from tolmodel.report.layout import Section, percent, share

# A fault counts as caught when at least this share of runs fails.
CAUGHT = 0.99

_MEANINGS = {
    "zeros": "an all-zero output",
    "gain": "an output 1% too large",
    "dropped_term": "one term left out",
    "narrow_accumulator": "an accumulator narrower than described",
    "truncation": "truncation in place of rounding",
    "nearest": "round-to-nearest in place of stochastic rounding",
    "few_random_bits": "stochastic rounding with too few random bits",
    "unchanged": "an output left as it was before the op",
    "constant": "the same value everywhere",
    "shuffled_scales": "scales read from the wrong blocks",
    "sign": "the wrong sign",
}


def any_of(chance: float, count: int) -> float:
    """The chance of at least one among `count` independent events."""
    return -math.expm1(count * math.log1p(-chance)) + 0.0 if chance < 1 else float(count > 0)


def chance_to_catch(count: int) -> float:
    """The chance for one of `count` elements at which a run catches a fault just often enough."""
    return -math.expm1(math.log1p(-CAUGHT) / count)


@usual_errstate()
def catch_rates(
    faults: Mapping[str, ErrorDistribution], numel: int, atol: float, rtol: float
) -> dict[str, float]:
    """For each fault, the share of runs in which some element fails."""
    return {name: any_of(dist.failure_rate(atol, rtol), numel) for name, dist in faults.items()}


class Judged:
    """Something with `catch_rates`: for each fault, the share of runs that fail."""

    @property
    def caught(self: Any) -> tuple[str, ...]:
        """The faults that the pair rejects in at least 99% of runs."""
        return tuple(name for name, rate in self.catch_rates.items() if rate >= CAUGHT)

    @property
    def missed(self: Any) -> tuple[str, ...]:
        """The faults that it does not reject so surely."""
        return tuple(name for name in self.catch_rates if name not in self.caught)


def section(rates: Mapping[str, float], bits: int = 0, *, folded: bool = False) -> Section:
    entries = []
    for fault, rate in sorted(rates.items(), key=lambda item: item[1] < CAUGHT):
        sometimes = f" (fails only {share(rate)} of runs)" * (rate > 1 - CAUGHT)
        verdict = "caught" if rate >= CAUGHT else f"missed{sometimes}"
        entries.append((fault, f"{verdict}: {meaning(fault, bits)}"))
    return Section(f"Faults (caught: fails at least {CAUGHT:.0%} of runs)", entries, folded=folded)


def meaning(fault: str, bits: int = 0) -> str:
    """`bits` is the most random bits that are caught as too few."""
    if fault == "few_random_bits" and bits:
        return f"stochastic rounding with up to {bits} random bit{'s' * (bits > 1)}"
    return _MEANINGS.get(fault, fault.replace("_", " "))


def short_name(fault: str, bits: int = 0) -> str:
    """Its name, with its size where that is not plain."""
    size = {
        "gain": f"{GAIN - 1:.0%} too large",
        "nearest": "rounding that is not random",
        "few_random_bits": bits and f"up to {bits} random bit{'s' * (bits > 1)}",
    }.get(fault)
    return f"{fault} ({size})" if size else fault


@usual_errstate()
def bits_caught(
    faults: Mapping[str, ErrorDistribution], numel: int, atol: float, rtol: float
) -> int:
    """The most random bits that the pair rejects as too few."""
    few, bits = faults.get("few_random_bits"), 0
    while (
        isinstance(few, FewBits)
        and bits + 1 < few.described
        and any_of(few.with_bits(bits + 1).failure_rate(atol, rtol), numel) >= CAUGHT
    ):
        bits += 1
    return bits


def gain_sentence(gain: float) -> str:
    if math.isinf(gain):
        return "No gain is sure to fail: too many results are near zero"
    return (
        f"The smallest gain (relative error on every element) "
        f"that fails {CAUGHT:.0%} of runs is {percent(gain)}"
    )


def zeros_pass(analysis: Analysis, numel: int, atol: float, rtol: float) -> bool:
    """Whether an all-zero output passes in most runs. Cheap enough for every call."""
    dist = analysis.distribution
    if isinstance(dist, ScenarioMixture):
        visible = np.abs(dist.value) * (1 - rtol) > atol
        chance = float(dist.weight @ visible / dist.weight.sum())
    elif dist.mean_magnitude * (1 - rtol) > atol or "zeros" not in (faults := analysis.faults()):
        return False
    else:
        chance = faults["zeros"].failure_rate(atol, rtol)
    return any_of(chance, numel) < 0.5
