"""What `sweep` found."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tolmodel.checks.kernels.report import Checked
from tolmodel.judge.outcome import Judgement, Verdict
from tolmodel.report.layout import Page, Section, finite, percent

# Each is a case in words, and the reason.
Cases = tuple[tuple[str, str], ...]
# So many reasons are printed. `to_dict` has them all.
_SHOWN = 4


@dataclass(frozen=True)
class Failure:
    """The smallest failing case found. `checked` is None if the kernel raised an error."""

    case: str
    sizes: Mapping[str, Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    grad_outputs: Any
    conditions: tuple[str, ...]
    cause: str
    checked: Checked | None
    code: str


@dataclass(frozen=True, repr=False)
class Swept(Judgement):
    """`tried` counts the cases that passed by their variation, and `covered` has their sizes.

    `skipped` are the cases that fn did not survive, `refused` those where the kernel raised an
    error for a layout or a NaN, and `unclear` those where a gross fault could hide. `rough` are
    hostile values on which the same mathematics errs a few times more than fn, or only where small.
    `unseen` says what was not tried. `smallest_gain` is the median of `check`'s over the cases with
    plain values.
    """

    tried: Mapping[str, int]
    covered: Mapping[str, tuple[str, ...]]
    skipped: Cases
    refused: Cases
    unclear: Cases
    rough: Cases
    unseen: tuple[str, ...]
    warnings: tuple[str, ...]
    smallest_gain: float | None
    blindness: str | None
    flake_rate: float
    seed: int
    failure: Failure | None = field(default=None, compare=False)

    @property
    def cases(self) -> int:
        """How many passed."""
        return sum(self.tried.values())

    @property
    def verdict(self) -> Verdict:
        """That of the failure. With none, "unclear" if most cases on plain values were."""
        if self.failure:
            return "suspect" if self.failure.checked is None else self.failure.checked.verdict
        return "unclear" if self.blindness else "noise"

    @property
    def cause(self) -> str | None:
        """The likeliest cause of the failure, or why little was seen. None for "noise"."""
        return self.failure.cause if self.failure else self.blindness

    @property
    def sizes(self) -> Mapping[str, Any] | None:
        """The keywords of `make` in the smallest failing case."""
        return self.failure.sizes if self.failure else None

    @property
    def args(self) -> tuple[Any, ...] | None:
        """The arguments of the smallest failing case."""
        return self.failure.args if self.failure else None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for strict JSON."""
        gain, failure = self.smallest_gain, self.failure
        listed = {x: getattr(self, x) for x in ("skipped", "refused", "unclear", "rough")}
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            "cause": self.cause,
            "cases": self.cases,
            "tried": dict(self.tried),
            "covered": {name: list(x) for name, x in self.covered.items()},
            **{name: [{"case": x, "reason": y} for x, y in some] for name, some in listed.items()},
            "unseen": list(self.unseen),
            "warnings": list(self.warnings),
            "smallest_gain": None if gain is None else finite(gain),
            "flake_rate": self.flake_rate,
            "seed": self.seed,
            "sizes": failure and {k: _plain(x) for k, x in failure.sizes.items()},
            "failure": failure
            and {
                "case": failure.case,
                "conditions": list(failure.conditions),
                "code": failure.code,
                "check": None if failure.checked is None else failure.checked.to_dict(),
            },
        }

    def __repr__(self) -> str:
        return f"Swept({self.verdict!r}, cases={self.cases}, skipped={len(self.skipped)})"

    @property
    def _counted(self) -> str:
        return f"{self.cases} case{'s' * (self.cases != 1)}"

    def _page(self) -> Page:
        if self.failure:
            return self._failed(self.failure)
        gain = self.smallest_gain
        tried = [(name, ", ".join(x)) for name, x in self.covered.items()]
        tried += [("cases", ", ".join(f"{name} {n}" for name, n in self.tried.items()))]
        unseen = [*self.unseen, *([f"A gain under about {percent(gain)}."] if gain else [])]
        return Page(
            f"The kernel is within rounding of fn in {self._counted}."
            if self.passed
            else f"Unclear: no fault shows, but in most cases {self.blindness}.",
            [f"A correct kernel fails at most {self.flake_rate:g} of sweeps; seed={self.seed}."],
            [
                Section("Tried", tried * bool(self.tried)),
                _grouped("skipped, as fn says nothing there", self.skipped),
                _grouped("refused by the kernel with an error", self.refused),
                _grouped("unclear, as a gross fault could hide", self.unclear),
                _grouped("with a little more rounding than fn, on hostile values", self.rough),
                Section("Not seen", [("", x) for x in unseen]),
                Section("Warnings", [("", x) for x in self.warnings[:_SHOWN]]),
            ],
        )

    def _failed(self, failure: Failure) -> Page:
        matters = failure.conditions or ("in every size and dtype that was tried, on plain values",)
        lead = [f"It fails {'; '.join(matters)}.", f"Before it, {self._counted} passed."]
        if failure.conditions:
            lead[0] += " Other values may fail elsewhere too."
        page = None if failure.checked is None else failure.checked._page()
        found = [page.headline, *page.lead] if page else [f"T{failure.cause[1:]}"]
        if failure.checked is not None and failure.cause != failure.checked.cause:
            found.append(f"Before it was shrunk, the likeliest cause was {failure.cause}.")
        names = {x.name for x in failure.checked.results if x.failure} if page else ()  # type: ignore
        does = "is inaccurate" if self.verdict == "inaccurate" else "fails"
        return Page(
            f"The kernel {does} in this case: {failure.case}.",
            lead + found,
            [
                *(x for x in (page.sections if page else ()) if x.title in names),
                Section("To reproduce it, with the sweep's kernel, fn and make", code=failure.code),
            ],
        )


def _grouped(title: str, cases: Cases) -> Section:
    reasons = Counter(reason for _, reason in cases).most_common(_SHOWN)
    first = {reason: case for case, reason in reversed(cases)}
    entries = [("", f"{n} such as {first[reason]}: {reason}") for reason, n in reasons]
    return Section(f"{len(cases)} {title}", entries)


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | str | None) else str(value)
