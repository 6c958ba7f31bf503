"""What `locate` found, and its words."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal

from tolmodel.checks.models.end_to_end import EndToEnd
from tolmodel.judge.outcome import Judgement, Verdict
from tolmodel.report.layout import Page, Section, finite

_LISTED = 5
HIDDEN = "Rounding to 16 bits can hide that: run both in float32 to see whether it matters."


@dataclass(frozen=True)
class Compared:
    """One call of one module. `call` counts from 0.

    ratio: its own error over the error that rounding is expected to make, in the root mean square.
    used: the share of its limit that the nearest test reached; over 1, it failed.
    smallest_gain: the least relative error, on every element alike, that would have failed.
    cause: for "suspect", the likeliest one; for "unclear", why.
    phase: "backward" for the gradients that its own backward pass gives its inputs and parameters.
    or_earlier: whether the fault may lie in an earlier module, which could not be compared.
    """

    name: str
    ratio: float
    verdict: Verdict
    smallest_gain: float
    call: int = 0
    used: float = 0.0
    cause: str = ""
    phase: Literal["forward", "backward"] = "forward"
    or_earlier: bool = False


@dataclass(frozen=True, repr=False)
class Located(Judgement):
    """`modules` is in the order in which they finish, forward and then backward.

    `not_compared` gives the reason for each module of the model that ran and has no entry there,
    and `unmatched` lists the candidate's names that are not the model's. `differences` has, for
    each module, how its class, settings and weights differ between the two, whatever the verdict.
    `end_to_end` is for a model that returns logits.
    """

    modules: tuple[Compared, ...]
    not_compared: Mapping[str, str]
    unmatched: tuple[str, ...]
    flake_rate: float
    assumptions: tuple[str, ...]
    differences: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    end_to_end: EndToEnd | None = None

    @property
    def first(self) -> str | None:
        """The first suspect going forward, or else going backward. The model itself is ""."""
        return next((x.name for x in self._with("suspect")), None)

    @property
    def cause(self) -> str | None:
        """The likeliest cause of that error, or else why the first unclear module is so."""
        return next((x.cause for x in (*self._with("suspect"), *self._with("unclear"))), None)

    @property
    def verdict(self) -> Verdict:
        """ "unclear" if no module is suspect but some could hide a fault."""
        if self._with("suspect"):
            return "suspect"
        return "unclear" if self._with("unclear") else "noise"

    def to_dict(self) -> dict[str, Any]:
        """As strict JSON: a figure that is infinite is None."""
        return {
            "first": self.first,
            "verdict": self.verdict,
            "passed": self.passed,
            "cause": self.cause,
            "flake_rate": self.flake_rate,
            "modules": [
                {key: finite(x) if isinstance(x, float) else x for key, x in asdict(one).items()}
                for one in self.modules
            ],
            "not_compared": dict(self.not_compared),
            "unmatched": list(self.unmatched),
            "assumptions": list(self.assumptions),
            "differences": {name: list(x) for name, x in self.differences.items()},
            "end_to_end": None if self.end_to_end is None else self.end_to_end.to_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"differences": {}} | state)

    def __repr__(self) -> str:
        return f"Located(first={self.first!r}, {self.verdict}, {len(self.modules)} calls compared)"

    def _with(self, verdict: Verdict) -> list[Compared]:
        return [x for x in self.modules if x.verdict == verdict]

    def _page(self) -> Page:
        suspects, unclear, clean = self._with("suspect"), self._with("unclear"), self._with("noise")
        total, lead = len(self.modules), []
        if suspects:
            first = suspects[0]
            headline = f"suspect: {_label(first)} is the first whose own error is not rounding"
            if first.or_earlier:
                headline = (
                    f"suspect: an error that is not rounding arises at or before {_label(first)}"
                )
            lead += [
                f"It errs {first.ratio:.3g} times as much as expected."
                if first.ratio < float("inf")
                else "Its error has no finite measure.",
                f"Likeliest cause: {first.cause}.",
            ]
        elif unclear:
            headline = (
                f"unclear: no fault shows, but {len(unclear)} of {total} calls could hide one"
            )
        else:
            headline = "noise: rounding explains every module that was compared"
            headline += f" ({total} call{'s' * (total > 1)})"
        if clean:
            # Integers, and what is only handed on, have no such gain.
            gauged = [x for x in clean if x.smallest_gain < math.inf] or clean
            weakest = max(gauged, key=lambda x: x.smallest_gain)
            lead.append(
                f"Rounding explains {len(clean)} of {total} calls, which err at most "
                f"{max(x.ratio for x in clean):.2g} times as much as expected. A gain of "
                f"{median(x.smallest_gain for x in gauged):.2g} would have shown in half of them, "
                f"and of {weakest.smallest_gain:.2g} in the least sensitive, {_label(weakest)}."
            )
        if self.not_compared:
            count = len(self.not_compared)
            what = "modules or weights" if count > 1 else "module or weight"
            lead.append(f"{count} {what} could not be compared.")
        if self.differences and not suspects:
            lead.append(f"Yet the two differ, as listed below. {HIDDEN}")
        lead.append(
            f"A correct candidate gets a suspect with a chance of at most {self.flake_rate:g}."
        )
        sections = [
            Section("Also suspect", _entries(suspects[1:])),
            Section("Unclear", _entries(unclear)),
            Section("End to end", [] if self.end_to_end is None else self.end_to_end.lines()),
            Section("Differences", self._differences()),
            Section("Could not be compared", self._left_out()),
            Section("Assumed", [("", text) for text in self.assumptions]),
        ]
        return Page(headline, lead, sections)

    def _differences(self) -> list[tuple[str, str]]:
        by_text = defaultdict(list)
        for name, texts in self.differences.items():
            for text in texts:
                by_text[text].append(title(name))
        lines = [f"{listed(names)}: {text}" for text, names in by_text.items()]
        lines[2 * _LISTED :] = ["... see differences"] * (len(lines) > 2 * _LISTED)
        return [("", line) for line in lines]

    def _left_out(self) -> list[tuple[str, str]]:
        by_reason = defaultdict(list)
        for name, reason in self.not_compared.items():
            by_reason[reason].append(title(name))
        lines = [f"{listed(names)}: {reason}" for reason, names in by_reason.items()]
        lines[_LISTED:] = ["... see not_compared"] * (len(lines) > _LISTED)
        if self.not_compared:
            lines.append(
                "A gross fault in their outputs shows in the next module that is compared"
                if "" not in self.not_compared
                else "Nothing after the last compared module is checked, and a gross fault in the "
                "others shows in the next module that is compared"
            )
        if self.unmatched:
            lines.append(f"{listed(list(self.unmatched))}: only in the candidate; see names=")
        return [("", line) for line in lines]


def title(name: str) -> str:
    return name or "the model itself"


def listed(names: list[str]) -> str:
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + f" and {more} more" * (more > 0)


def _label(one: Compared) -> str:
    notes = [f"call {one.call + 1}"] * bool(one.call) + ["backward"] * (one.phase == "backward")
    return title(one.name) + f" ({', '.join(notes)})" * bool(notes)


def _entries(some: list[Compared]) -> list[tuple[str, str]]:
    entries = [
        (_label(x), f"{x.ratio:.3g} times the expected; " * (not math.isnan(x.ratio)) + x.cause)
        for x in some[:_LISTED]
    ]
    return entries + [("", f"{len(some) - _LISTED} more; see modules")] * (len(some) > _LISTED)
