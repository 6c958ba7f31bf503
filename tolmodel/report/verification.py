"""What `verify` found, and what that many trials can and cannot show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from scipy.special import bdtrc, bdtri

from tolmodel.describe.problem import Problem
from tolmodel.report.layout import Page, Paged, Section, finite, pair, share

# A kernel that fails exactly as often as promised is rejected at most this often.
SIGNIFICANCE = 1e-3
CONFIDENCE = 0.95


@dataclass(frozen=True, repr=False)
class DeviceResult:
    """One device's trials. Each compares `elements` of the test's `numel` elements.

    `failures` counts trials; `used` is the worst error over its allowance; `bias`, `std` and
    `max_error` describe `actual - expected`. Faults are judged for runs of `numel` elements.
    """

    name: str
    kernels: tuple[str, ...]
    references: tuple[str, ...]
    emulated: bool
    trials: int
    elements: int
    numel: int
    flake_rate: float
    failures: int
    not_finite: int
    used: float
    bias: float
    std: float
    max_error: float
    caught: tuple[str, ...]
    missed: tuple[str, ...]
    fault_notes: Mapping[str, str]
    # A few (expected, error) pairs, the worst among them.
    _sample: tuple[tuple[float, float], ...] = field(default=(), compare=False)

    @property
    def promised_rate(self) -> float:
        """The flake rate's share for a trial of this size."""
        return self.flake_rate * self.elements / self.numel

    @property
    def failure_limit(self) -> float:
        """The Clopper-Pearson upper limit, at 95%, of the chance that a trial fails."""
        if self.failures == self.trials:
            return 1.0
        return float(bdtri(self.failures, self.trials, 1 - CONFIDENCE))

    @property
    def passed(self) -> bool:
        """No result was NaN or infinite, and the promised rate could give this many failures."""
        chance = bdtrc(self.failures - 1, self.trials, self.promised_rate) if self.failures else 1
        return not self.not_finite and bool(chance > SIGNIFICANCE)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: an infinite figure becomes None."""
        names = [entry.name for entry in fields(self) if entry.compare]
        return {name: _plain(getattr(self, name)) for name in ("passed", *names, "failure_limit")}

    def __repr__(self) -> str:
        return (
            f"DeviceResult({self.name!r}, passed={self.passed}, trials={self.trials}, "
            f"failures={self.failures}, used={self.used:.3g})"
        )

    def _section(self) -> Section:
        sampled = self.elements < self.numel
        size = f"{self.elements:,} elements" + (f", sampled from {self.numel:,}" if sampled else "")
        entries = [
            ("kernels", "; ".join(self.kernels)),
            ("compared with", "; ".join(self.references) or "the true result"),
            ("trials", f"{self.trials:,}, each of {size}"),
            ("failures", self._failures()),
            ("this shows", self._reach()),
            ("band used", f"{self.used:.3g} (the worst error over its allowance)"),
            (
                "error",
                f"bias {self.bias:.3g}, deviation {self.std:.3g}, largest {self.max_error:.3g}",
            ),
        ]
        for fault, note in self.fault_notes.items():
            verdict = "caught: " if fault in self.caught else "missed: " * (fault in self.missed)
            entries.append((f"fault {fault}", verdict + note))
        if self.fault_notes:
            entries.append(
                ("faults", f"are emulated, and judged for runs of {self.numel:,} elements")
            )
        label = self.name + " (emulated)" * (self.emulated and "emulated" not in self.name)
        return Section(f"{label}: {'passed' if self.passed else 'FAILED'}", entries)

    def _failures(self) -> str:
        text = f"{self.failures:,}, where the promise allows {self.promised_rate * self.trials:.2g}"
        text += " on average"
        if self.not_finite:
            text += f"; {self.not_finite:,} elements were NaN or infinite"
        return text

    def _reach(self) -> str:
        text = (
            f"a trial fails in at most {share(self.failure_limit)} of runs ({CONFIDENCE:.0%} limit)"
        )
        if self.failure_limit <= self.promised_rate or not self.passed:
            return text
        needed = math.log1p(-CONFIDENCE) / math.log1p(-self.flake_rate)
        return (
            f"{text}; to show {self.flake_rate:g} takes at least {math.ceil(needed):,} whole trials"
        )


@dataclass(frozen=True, repr=False)
class Verification(Paged):
    """The result on each device that ran, and the reason for each that did not."""

    problem: Problem
    atol: float
    rtol: float
    seed: int
    devices: Mapping[str, DeviceResult]
    skipped: Mapping[str, str]

    @property
    def passed(self) -> bool:
        """Some device ran, and every one that ran passed."""
        return bool(self.devices) and all(result.passed for result in self.devices.values())

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "op": self.problem.op,
            "atol": self.atol,
            "rtol": self.rtol,
            "flake_rate": self.problem.flake_rate,
            "seed": self.seed,
            "devices": {name: result.to_dict() for name, result in self.devices.items()},
            "skipped": dict(self.skipped),
        }

    def __repr__(self) -> str:
        return self.explain()

    def _page(self) -> Page:
        verdict = "Passed" if self.passed else "FAILED" if self.devices else "NOT VERIFIED"
        lead = (
            f"{self.problem.op} in {self.problem.dtype}, promised flake rate "
            f"{self.problem.flake_rate:g}, seed {self.seed}."
        )
        sections = [result._section() for result in self.devices.values()]
        return Page(
            f"{verdict}: {pair(self.atol, self.rtol)}",
            [lead] if self.devices else [lead, "Nothing could be run."],
            [*sections, Section("Skipped", list(self.skipped.items()))],
        )


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return finite(value)
    return list(value) if isinstance(value, tuple) else value
