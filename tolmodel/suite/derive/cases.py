"""One pair for all the calls at a line, beside the pair in use."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

# Cases differ too much where the shared band is this many times one's own: two bits go unchecked.
_TOO_WIDE = 4
# The fault "gain" is this share of each value. The model's own constant would import numpy.
_GAIN = 0.01


@dataclass
class Case:
    """The pair for one call. Plain data, so that xdist's workers can send it."""

    test: str
    dtype: str
    atol: float
    rtol: float
    faults: list[str]
    missed: list[str]
    # Of |expected|.
    mean: float
    largest: float
    # Its atol and rtol, its band at the mean, the faults missed and whether it is flaky.
    in_use: dict[str, Any] | None
    same_dtype: bool
    ops: list[str]
    draws: int
    justification: str
    comment: str


def combined(cases: list[Case]) -> dict[str, Any]:
    """The entry `derived` of the JSON, but for the code to paste."""
    cases = sorted(cases, key=lambda case: case.test)
    atol, rtol = _cover(cases)
    widest = max(cases, key=lambda case: case.atol + case.rtol * case.mean)
    missed = sorted({fault for case in cases for fault in _missed(case, atol, rtol)})
    groups = _groups(cases)
    note, comment = "", widest.comment
    if len(groups) > 1:
        worst = max(cases, key=lambda case: _excess(case, atol, rtol))
        note = (
            f"The cases differ too much to share a pair: this one is "
            f"{_excess(worst, atol, rtol):.3g} times too wide for {worst.test}. Split them:"
        )
    if len(cases) > 1:
        comment = f"# Covers {len(cases)} cases. The widest: {comment.lstrip('# ')}"
    return {
        "atol": atol,
        "rtol": rtol,
        "justification": widest.justification,
        "comment": comment,
        "ops": widest.ops,
        "draws": widest.draws,
        "cases": len(cases),
        "tests": list(dict.fromkeys(case.test for case in cases)),
        "missed": missed,
        **_against_the_pair_in_use(cases, missed),
        "note": note,
        "groups": [
            dict(zip(("atol", "rtol"), _cover(group), strict=True))
            | {"dtype": group[0].dtype, "tests": list(dict.fromkeys(x.test for x in group))}
            for group in (groups if note else ())
        ],
    }


def _against_the_pair_in_use(cases: list[Case], missed: list[str]) -> dict[str, Any]:
    (atol, rtol), used = _cover(cases), [case.in_use for case in cases if case.in_use]
    if len(used) < len(cases):
        return {"in_use": None, "gained": [], "ratio": None}
    ratio = max(_over(x["band"], atol + rtol * c.mean) for x, c in zip(used, cases, strict=True))
    theirs = sorted({fault for one in used for fault in one["missed"]})
    return {
        # Strict JSON has no infinity.
        "in_use": {name: min(max(one[name] for one in used), 1e300) for name in ("atol", "rtol")}
        | {
            "varies": len({(one["atol"], one["rtol"]) for one in used}) > 1,
            "missed": theirs,
            "flaky": any(one["flaky"] for one in used),
        },
        "gained": [fault for fault in theirs if fault not in missed],
        "ratio": min(ratio, 1e300),
    }


def _cover(cases: list[Case]) -> tuple[float, float]:
    """A band that holds each case's band, whatever the values."""
    return max(case.atol for case in cases), max(case.rtol for case in cases)


def _over(wide: float, narrow: float) -> float:
    return wide / narrow if narrow else 1.0


def _excess(case: Case, atol: float, rtol: float) -> float:
    return _over(atol + rtol * case.mean, case.atol + case.rtol * case.mean)


def _missed(case: Case, atol: float, rtol: float) -> list[str]:
    """By a wider pair. Zeros and a gain show at the largest value; the others are given up."""
    if (atol, rtol) == (case.atol, case.rtol):
        return case.missed
    band = atol + rtol * case.largest
    shown = {"zeros": case.largest > band, "gain": _GAIN * case.largest > band}
    return [fault for fault in case.faults if fault in case.missed or not shown.get(fault)]


def _groups(cases: list[Case]) -> list[list[Case]]:
    """Few sets of cases, each of which can share a pair."""
    if _can_share(cases):
        return [cases]
    groups: dict[str, list[list[Case]]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.atol + case.rtol * case.mean):
        alike = groups[case.dtype]
        if alike and _can_share([*alike[-1], case]):
            alike[-1].append(case)
        else:
            alike.append([case])
    return [group for alike in groups.values() for group in alike]


def _can_share(cases: list[Case]) -> bool:
    pair = _cover(cases)
    return all(_excess(case, *pair) <= _TOO_WIDE for case in cases)
