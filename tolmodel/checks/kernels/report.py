"""What `check` found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tolmodel.judge.outcome import SEVERITY, Judgement, Verdict
from tolmodel.report.layout import Page, Section, finite, percent


@dataclass(frozen=True)
class Draws:
    """What many calls showed of a result that is rounded stochastically.

    `random_bits` is an estimate, or with `at_least` all that could be told. `smallest_bias` is the
    least, in ULPs or steps between codes, that would have failed 99% of checks. The rest is for
    `plot.chances`: by `position` between the neighbours, the `chance` of going up and its `limit`.
    """

    calls: int
    random_bits: int
    at_least: bool
    smallest_bias: float
    position: tuple[float, ...] = field(repr=False)
    chance: tuple[float, ...] = field(repr=False)
    limit: tuple[float, ...] = field(repr=False)

    def __str__(self) -> str:
        bits = f"{'at least' if self.at_least else 'about'} {self.random_bits} random bits"
        bits = bits if self.random_bits else "no count of random bits"
        bias = f"smallest bias that would have failed: {min(self.smallest_bias, 1):.2g} ULP"
        return f"{self.calls} calls show {bits}; {bias}"


@dataclass(frozen=True)
class Compared:
    """One output, gradient or written argument.

    `used` is the largest share of any limit, and `tests` that of each: "element", "bias", "gain"
    and "RMS". `smallest_gain` is the least relative error, up or down on every element of what the
    kernel returned, that would have failed; None for integers. `unbounded` counts the elements that
    could have held anything. `failure` says where and how far, and `cause` why, or for an "unclear"
    `verdict` what could hide.

    `error_budget` is the one that accepts it, and `advice` says so; a "suspect" has neither.
    `largest_error` is the largest absolute error of a result that fails.
    `shares` is a coarse matrix of the errors over their bands, for `plot.errors`.

    For an update of an argument, `delivered` is the change made, projected on the true one: 1 if
    all of it arrived. `draws` is there if the result is rounded stochastically.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    used: float
    tests: Mapping[str, float]
    smallest_gain: float | None
    unbounded: int = 0
    note: str = ""
    failure: str = ""
    cause: str = ""
    verdict: Verdict = "noise"
    error_budget: float | None = None
    advice: str = ""
    shares: Any = field(default=None, repr=False, compare=False)
    delivered: float | None = None
    draws: Draws | None = None
    largest_error: float | None = None

    def to_dict(self) -> dict[str, Any]:
        gain = self.smallest_gain
        return {name: x for name, x in vars(self).items() if name != "shares"} | {
            "shape": list(self.shape),
            "used": finite(self.used),
            "draws": self.draws
            and vars(self.draws) | {"smallest_bias": finite(self.draws.smallest_bias)},
            "tests": {name: finite(x) for name, x in self.tests.items()},
            "error_budget": self.error_budget and finite(self.error_budget),
            "largest_error": self.largest_error and finite(self.largest_error),
            "smallest_gain": None if gain is None else finite(gain),
        }

    def __str__(self) -> str:
        shares = ", ".join(f"{test} {used:.2g}" for test, used in self.tests.items())
        if self.smallest_gain is None:
            seen = f"{self.unbounded:,} elements are too near a tie to compare"
        else:
            seen = f"smallest gain that would have failed: {percent(self.smallest_gain)}"
        return f"used {self.used:.2g} of its limits ({shares}); {self.draws or seen}{self._update}"

    @property
    def _update(self) -> str:
        return "" if self.delivered is None else f"; it delivers {self.delivered:.0%} of the update"


@dataclass(frozen=True, repr=False)
class Checked(Judgement):
    """`outputs` has the outputs and the arguments written to, and `gradients` the rest."""

    outputs: tuple[Compared, ...]
    gradients: tuple[Compared, ...]
    flake_rate: float
    fused: bool
    platform: Mapping[str, str]
    runs: int
    warnings: tuple[str, ...] = ()
    mismatches: tuple[str, ...] = ()
    # A module's gradients, in the order in which the backward pass makes them.
    backward: tuple[str, ...] = ()

    @property
    def results(self) -> tuple[Compared, ...]:
        return self.outputs + self.gradients

    @property
    def verdict(self) -> Verdict:
        """ "suspect" or "inaccurate" for a failure, "unclear" where a gross fault could hide."""
        return "suspect" if self.mismatches else self._worst.verdict if self._worst else "unclear"

    @property
    def cause(self) -> str | None:
        """The likeliest cause of the worst result's errors. None for "noise"."""
        if self.mismatches or not self._worst:
            return (*self.mismatches, *self.warnings)[0]
        return self._worst.cause or None

    @property
    def _worst(self) -> Compared | None:
        return max(self._in_order, key=lambda x: SEVERITY[x.verdict], default=None)

    @property
    def _in_order(self) -> list[Compared]:
        """A wrong gradient spoils all after it, so the one nearest the loss leads."""
        places = {name: place for place, name in enumerate(self.backward)}
        return [*self.outputs, *sorted(self.gradients, key=lambda x: places.get(x.name, 0))]

    @property
    def used(self) -> float:
        """The largest share of any limit."""
        return max((x.used for x in self.results), default=0.0)

    @property
    def error_budget(self) -> float | None:
        """The `error_budget` that the kernel needs. None if it is "suspect"."""
        if self.verdict == "suspect":
            return None
        return max((x.error_budget or 1.0 for x in self.results), default=1.0)

    @property
    def smallest_gain(self) -> float | None:
        """The least gain that would have failed whichever one result had it."""
        gains = [x.smallest_gain for x in self.results if x.smallest_gain is not None]
        return max(gains, default=None)

    @property
    def random_bits(self) -> int | None:
        """The fewest that a stochastic result shows. Its `draws` says if there may be more."""
        return min((x.draws.random_bits for x in self.results if x.draws), default=None)

    @property
    def smallest_bias(self) -> float | None:
        """The least bias, in ULPs, that would have failed whichever stochastic result had it."""
        return max((x.draws.smallest_bias for x in self.results if x.draws), default=None)

    @property
    def delivered(self) -> float | None:
        """The share of its update that is furthest from 1, among the stochastic results if any."""
        among = [x for x in self.results if x.draws] or self.results
        shares = [x.delivered for x in among if x.delivered is not None]
        return max(shares, key=lambda x: abs(x - 1), default=None)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for strict JSON."""
        gain = self.smallest_gain
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            "cause": self.cause,
            "mismatches": list(self.mismatches),
            "error_budget": self.error_budget and finite(self.error_budget),
            "used": finite(self.used),
            "smallest_gain": None if gain is None else finite(gain),
            "random_bits": self.random_bits,
            "smallest_bias": self.smallest_bias and finite(self.smallest_bias),
            "delivered": self.delivered,
            "outputs": [x.to_dict() for x in self.outputs],
            "gradients": [x.to_dict() for x in self.gradients],
            "flake_rate": self.flake_rate,
            "fused": self.fused,
            "platform": dict(self.platform),
            "runs": self.runs,
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        return f"Checked({self.verdict!r}, used={self.used:.2g}, results={len(self.results)})"

    def _section(self, one: Compared) -> Section:
        # No option is offered while another result shows a fault.
        advice = [one.advice] * bool(one.advice and self.verdict == "inaccurate")
        advice += [f"Its {one.draws}{one._update}."] * bool(one.draws)
        return Section(
            one.name, [("", x) for x in (one.failure, f"Likeliest cause: {one.cause}.", *advice)]
        )

    def _page(self) -> Page:
        failed = [x for x in self._in_order if x.failure]
        if self.mismatches:
            return Page("The kernel does not do what fn does.", self.mismatches, [])
        platform = ", ".join(f"{name}={value!r}" for name, value in self.platform.items())
        inside = (
            "keeps float32 inside" if self.fused else "may round after each op, as eager code does"
        )
        method = [
            f"The truth is fn in float64. Each element's deviation comes from {self.runs} replays "
            "with a random error in place of each rounding.",
            f"A correct kernel {inside} (fused={self.fused}), with {platform}.",
            f"It fails at most {self.flake_rate:g} of checks, over all elements and the bias, gain "
            "and RMS of each result and of its slices.",
        ]
        if drawn := ", ".join(x.name for x in self.results if x.draws):
            method[1:] = [
                f"Taken as stochastic, with float32 before the cast: {drawn:.300}. Each draw must "
                "be a neighbour of the truth, go up as often as its position says, and be "
                "independent of other elements, calls and results.",
                *["Any other result gets an ordinary check."]
                * any(not x.draws for x in self.results),
                f"With {platform}, a correct kernel fails at most {self.flake_rate:g} of checks.",
            ]
        names = ", ".join(x.name for x in failed)
        return Page(
            f"Inaccurate: there is more rounding than allowed in the kernel's {names:.300}."
            if self.verdict == "inaccurate"
            else f"Rounding does not explain the kernel's {names:.300}."
            if failed
            else "Unclear: no fault shows, but a gross one could hide."
            if self.verdict == "unclear"
            else f"The kernel is within rounding of fn: it used {self.used:.2g} of its limits.",
            [f"With error_budget={self.error_budget:g}, every result would pass."]
            if len(failed) > 1 and all("error_budget=" in x.advice for x in failed)
            else [],
            [
                *map(self._section, failed),
                Section(
                    "Within rounding", [(x.name, str(x)) for x in self.results if not x.failure]
                ),
                Section("Notes", [(x.name, x.note) for x in self.results if x.note]),
                Section("Warnings", [("", x) for x in self.warnings]),
                Section("Method", [("", x) for x in method]),
            ],
        )
