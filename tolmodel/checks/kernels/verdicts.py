"""From each result to its verdict.

The bands of the reference's own roundings come first, and most kernels pass there. One that does
not is held to what any well-made kernel may do, and asked whether its mathematics is the same.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from tolmodel.checks.kernels import accumulators, casts, experiments, explaining, updates
from tolmodel.checks.kernels.bands import Band
from tolmodel.checks.kernels.expectation import Judged, first_pass
from tolmodel.checks.kernels.indices import Indices
from tolmodel.checks.kernels.pairing import Pairing, name_of
from tolmodel.checks.kernels.report import Compared
from tolmodel.checks.kernels.running import Returned
from tolmodel.checks.kernels.witness import Answer, Limits, Question, Result, Witness
from tolmodel.formats import Format, bf16, fp32
from tolmodel.judge import causes
from tolmodel.judge.causes import Errors, Finding, Rank
from tolmodel.judge.causes.errors import SIGNIFICANT
from tolmodel.judge.outcome import Verdict
from tolmodel.platforms.functions import GPU_TANH
from tolmodel.tracing.graph import widened
from tolmodel.tracing.program import Key
from tolmodel.tracing.replay.trace import Trace
from tolmodel.tracing.rules.latitude import Latitude

# Constants that a kernel rounds leave a gain: two of them, up to one ULP. In float32, its library
# functions and folded constants lean by a few more; XLA's tanh and erf err by up to this many.
_WIDE_ULPS = 6
# A gain that is applied to a rounded result may come out this much smaller.
_SURELY = 1.25
# Approximations of functions near 1 err by about this many roundings of a typical result.
_APPROXIMATE = 8
# An error is gross beyond this share of its result and of a typical one, and this many times the
# median error: the largest of a billion normal errors is 9 medians.
_GROSS, _MEDIANS = 4 * bf16.eps, 32
# Causes that are a matter of rounding, and those among them whose errors stay on other inputs.
_LEANING = {"truncation", "tf32", "tpu_bf16", "fast_accum"}
_ROUNDING = {*_LEANING, "narrow_accumulator", "stalled_sum", "extra_rounding", "lower_precision"}


@dataclass
class Verdicts:
    """`trace` gives the bands: it is fn's, or the sketch's."""

    trace: Trace
    reference: Returned
    paired: Pairing
    witness: Witness
    flake_rate: float
    budget: float
    warnings: list[str]
    runs: int = 0
    _errors: dict[Key, Errors] = field(default_factory=dict)
    # The results whose likeliest cause leaves some of their errors unexplained.
    _vague: set[Key] = field(default_factory=set)

    def of_all(self) -> dict[Key, Compared]:
        results = {key: x for key, x in self.paired.tensors.items() if x.numel()}
        own = self._judged(self.trace, results)
        found = {
            key: casts.strictly(self._passed(key, x), self.trace, key, x.actual)
            for key, x in own.items()
            if x.outcome.passed
        }
        found |= self._hidden_gains({key: own[key] for key, x in found.items() if not x.failure})
        found |= self._unbounded({key: x for key, x in own.items() if key not in found})
        for key in own.keys() - found.keys():
            one, scan = own[key], own[key].outcome.scan
            if cause := self._plain_cause(key, one):
                found[key] = self._failed(key, one, "suspect", cause)
            elif not isinstance(one.band, Band) or scan.not_finite or scan.wrongly_finite:
                found[key] = self._failed(key, one, "suspect", str(self._finding(key, one)))
        if left := {key: x for key, x in own.items() if key not in found}:
            found |= self._second_look(left)
        wrong = {
            key: Result(x.actual, x.band.expected, self.paired.masks.get(key))
            for key, x in own.items()
            if key in self._vague and found[key].verdict == "suspect" and isinstance(x.band, Band)
        }
        for key, finding in experiments.explain(self.witness.trace, wrong).items():
            found[key] = replace(found[key], cause=str(finding))
        return {key: found[key] for key in results}

    def _hidden_gains(self, passed: Mapping[Key, Judged]) -> dict[Key, Compared]:
        """A loss may hide a gain of many ULPs in the one error that eager code could make there."""
        questions, gains = {}, {}
        for key, one in passed.items():
            if isinstance(one.band, Band) and not one.band.expected.format.holds(fp32):
                expected, least = (
                    one.band.expected,
                    _SURELY * _constant_gain(one.band.expected.format),
                )
                if (one.outcome.smallest_gain or 0) > least * max(self.budget, 1):
                    result = Result(one.actual, expected, self.paired.masks.get(key))
                    gains[key] = expected.gain(result.error(one.actual))
                    # The last rounding of a subnormal result is no share of its size.
                    lost = expected.format.smallest_subnormal / (expected.size or math.inf)
                    # A result that is all rounding may be so in float32 too. It stays "unclear".
                    resolved = expected.normwise < 1
                    if resolved and abs(gains[key]) > least * max(self.budget, 1) + lost:
                        anything = expected.truth.new_tensor(math.inf).expand_as(expected.truth)
                        limits = Limits(anything, least), Limits(anything, math.inf)
                        questions[key] = Question(one.actual, expected, result.mask, *limits, False)
        answers = self.witness.without_rounding(questions) if questions else {}
        return {
            key: replace(
                self._compared(key, passed[key], "suspect", f"gain: {Answer.DIFFERS.value}"),
                failure=f"It has a gain of {100 * gains[key]:+.3g}%. fn's own roundings could "
                "make that much, but the kernel's do not.",
            )
            for key, answer in answers.items()
            if answer is Answer.DIFFERS
        }

    def _unbounded(self, failed: Mapping[Key, Judged]) -> dict[Key, Compared]:
        """Results that are NaN or infinite only where a well-made kernel's errors have no bound."""
        results = {
            key: x.actual
            for key, x in failed.items()
            if isinstance(x.band, Band) and x.outcome.scan.not_finite and not self.trace.fused
        }
        reason = "it is NaN or infinite where a well-made kernel's rounding has no bound either"
        found = {}
        for key, one in self._widely(results).items():
            if one.outcome.passed and one.band.unbounded:
                self.warnings.append(f"For the {name_of(key, self.reference)}, {reason}.")
                found[key] = self._compared(key, one, "unclear", reason)
        return found

    def _plain_cause(self, key: Key, one: Judged) -> str | None:
        """A cause of a failure that is seen directly, and need not be guessed from the errors."""
        cause = self.paired.cause(key, self.witness.trace.eager[key])
        if cause is None and isinstance(one.band, Indices):
            view, mask = self.trace.views[key], self.paired.masks.get(key)
            return one.band.cause(one.actual, self.trace, view, mask)
        return cause

    def _judged(self, trace: Trace, results: Mapping[Key, Tensor]) -> dict[Key, Judged]:
        found = first_pass(trace, self.flake_rate, results, self.paired.masks, min(self.budget, 1))
        self.runs = max([self.runs, *(x.stage.runs for x in found.values())])
        return found

    def _widely(self, results: Mapping[Key, Tensor]) -> dict[Key, Judged]:
        return self._judged(self._rewritten, results) if results else {}

    @cached_property
    def _rewritten(self) -> Trace:
        program, platform = self.trace.program, self.trace.platform
        return Trace(program, platform, fused=False, latitude=Latitude.REWRITTEN)

    def _second_look(self, own: dict[Key, Judged]) -> dict[Key, Compared]:
        trace = self.trace
        chains = {key: accumulators.by_its_ops(self.witness, key, trace) for key in own}
        results = {key: x.actual for key, x in own.items() if not (trace.fused or chains[key])}
        wide = self._widely(results)
        last = own | wide
        if self.budget > 1:
            last = {key: x if x.outcome.passed else x.under(self.budget) for key, x in last.items()}
        failed = {key: self._finding(key, x) for key, x in last.items() if not x.outcome.passed}
        questions = {
            key: self._question(key, x, wide.get(key, x), failed.get(key)) for key, x in own.items()
        }
        answers = self.witness.ask(questions)
        # A fault may lie in the 16-bit code alone.
        doubted = {
            key: questions[key]
            for key, finding in failed.items()
            if answers[key] is Answer.FLOAT32 and finding.cause not in {*_ROUNDING, "excess_error"}
        }
        answers |= {key: x for key, x in self.witness.as_it_is(doubted).items() if not x.same}

        opaque = (Answer.FLOAT32, Answer.CHANGES) if self.budget <= 1 else ()
        passed = {key: x for key, x in wide.items() if key not in failed and answers[key] in opaque}
        for key, text in accumulators.by_equal_terms(self.witness, passed, self.flake_rate).items():
            chains[key], last[key], failed[key] = text, own[key], self._finding(key, own[key])

        found = {}
        for key, answer in answers.items():
            if answer is Answer.UNKNOWN and self._is_lone(key) and self.budget <= 1:
                # With nothing more to go by, the wider bands excuse no lone op, and no clear gain.
                last[key], failed[key] = own[key], self._finding(key, own[key])
            elif answer is Answer.UNKNOWN and key not in failed:
                found_gain = self._finding(key, own[key]) == "gain" and self._errors[key].is_gain
                if found_gain and abs(self._errors[key].gain) > questions[key].loose.gain:
                    answer = Answer.DIFFERS
            if key not in failed and answer is not Answer.DIFFERS:
                # With its roundings gone, the kernel was held to little more than the first bands.
                clean = answer in (Answer.OWN_OPS, Answer.FLOAT32) and self.budget <= 1
                found[key] = self._passed(key, last[key], answer, own[key].ideal if clean else None)
                continue
            one = last[key] if key in failed else own[key]
            finding = failed.get(key) or self._finding(key, one)
            unknown = answer is Answer.UNKNOWN and finding.cause in _ROUNDING
            if key in failed and answer is Answer.CHANGES and _few_and_gross(self._errors[key]):
                text = "a few elements are far off, as from a wrong threshold, comparison or index"
                found[key] = self._failed(key, one, "suspect", str(Finding("decision", text)))
            elif key in failed and (answer.same or unknown or finding.cause in _LEANING):
                found[key] = self._inaccurate(key, one, finding, answer, chains[key])
            else:
                found[key] = self._failed(key, one, "suspect", _as_mathematics(finding))
        return found

    def _is_lone(self, key: Key) -> bool:
        flow = self.trace.flow(key)
        return flow.depth <= 1 and not flow.functions

    def _question(self, key: Key, own: Judged, wide: Judged, failure: Finding | None) -> Question:
        assert isinstance(own.band, Band)
        assert isinstance(wide.band, Band)
        strict, fmt = own.band.expected, own.band.expected.format
        floor = _APPROXIMATE * widened(fmt).unit_roundoff * strict.size
        loose = wide.band.unfloored.maximum(strict.allowed) + floor
        flow, multiple = wide.trace.flow(key), wide.band.expected.multiple
        # An approximation may stay, within one deviation of what a kernel's roundings may do. The
        # bound on a GPU's tanh is two of its own. None is much coarser than that, even in bfloat16.
        coarsest = min(2 * GPU_TANH / (flow.source or fmt).unit_roundoff, 1)
        tight = strict.allowed + loose * (coarsest * (1 + flow.approximate) / multiple) + floor
        tight += wide.band.expected.radius
        if flow.approximate and fmt.holds(fp32):
            tight = loose = strict.allowed + wide.band.floor * multiple + floor
        shown = (own.ideal.outcome.smallest_gain or 0.0) / _SURELY
        constant = _constant_gain(fmt)
        # Without its 16-bit roundings, a kernel has no such gain unless fn gives it cause. What is
        # under a quarter of a rounding may still be an approximation's.
        excused = flow.constants or flow.approximate or fmt.holds(fp32)
        gains = [
            max(x, shown) * self.budget for x in (constant if excused else constant / 8, constant)
        ]
        if failure == "gain":
            gains = [min(x, abs(self._errors[key].gain) / 2) for x in gains]
        tight, loose = tight.minimum(loose) * self.budget, loose * self.budget
        result = own.actual, wide.band.expected, self.paired.masks.get(key)
        return Question(*result, Limits(tight, gains[0]), Limits(loose, gains[1]), bool(failure))

    def _finding(self, key: Key, one: Judged) -> Finding:
        if not isinstance(one.band, Band):
            return explaining.of_codes(one)
        self._errors[key] = explaining.errors_of(key, one, self.flake_rate)
        found, errors = causes.findings(self._errors[key])[0], self._errors[key]
        whole = found == "gain" and errors.noise < abs(errors.gain) / SIGNIFICANT
        if not (whole or found.cause in ("zeros", "skipped", "layout")):
            self._vague.add(key)
        return found

    def _passed(
        self, key: Key, one: Judged, answer: Answer | None = None, sharper: Judged | None = None
    ) -> Compared:
        seen = sharper or one
        gain = seen.outcome.smallest_gain
        fixed = self.trace.fused or (self._is_lone(key) and self.trace.flow(key).parts == 1)
        if gain is not None and isinstance(one.band, Band) and not fixed:
            # A smaller one may fail these bands, and then pass as a rounded constant.
            gain = max(gain, _SURELY * _constant_gain(one.band.expected.format) * self.budget)
        note, blind = explaining.note(key, one, self.flake_rate), explaining.blindness(seen)
        if answer is not None:
            note = f"It rounds in other places than fn, and {answer.value}. {note}".strip()
        share, idle = updates.judged(key, one, self.budget)
        blind = blind or updates.NOTHING * idle
        self.warnings += [] if blind else updates.lost(name_of(key, self.reference), share)
        if blind:
            self.warnings.append(f"For the {name_of(key, self.reference)}, {blind}. {note}".strip())
        found = self._compared(key, one, "unclear" if blind else "noise", blind)
        return replace(found, smallest_gain=gain, note=note, delivered=share)

    def _inaccurate(
        self, key: Key, one: Judged, finding: Finding, answer: Answer, chain: str | None
    ) -> Compared:
        if chain:
            finding = Finding("narrow_accumulator", chain)
        elif finding.cause not in _ROUNDING:
            other = "a formula that cancels more than fn's, or a narrow intermediate or running sum"
            marks = causes.findings(self._errors[key], [Rank.CAST, Rank.SIZE])
            finding = next(iter(marks), Finding("excess_rounding", other))
        found = self._failed(key, one, "inaccurate", str(finding))
        if answer is Answer.UNKNOWN or found.error_budget == math.inf:
            return found
        same = f"The mathematics is the same{f': {answer.value}' * answer.same}."
        if (found.error_budget or 1) * (one.ideal.outcome.smallest_gain or 0) >= 1:
            lost = "But so much is lost, as by an overflow, that a budget for it would pass zeros."
            return replace(found, advice=f"{same} {lost}")
        options = (
            f"error_budget={found.error_budget:g}, or as like= a sketch that rounds as it does"
        )
        if self.trace.fused:
            eager = Trace(self.trace.program, self.trace.platform, fused=False)
            passes = self._judged(eager, {key: one.actual})[key].outcome.passed
            options += "; or leave out fused=True" * passes
        factor = f"Its errors are up to {found.error_budget:g} times those allowed by default."
        return replace(found, advice=f"{same} {factor} If that is meant, pass {options}.")

    def _failed(self, key: Key, one: Judged, verdict: Verdict, cause: str) -> Compared:
        found = self._compared(key, one, verdict, cause)
        failure = explaining.failure(one, self._errors.get(key))
        note, share = getattr(one.band, "advice", ""), updates.judged(key, one, self.budget)[0]
        return replace(found, failure=failure, note=note, delivered=share)

    def _compared(self, key: Key, one: Judged, verdict: Verdict, cause: str) -> Compared:
        outcome, over = one.outcome, self.budget > 1 or not one.outcome.passed
        return Compared(
            name_of(key, self.reference),
            tuple(self.trace.views[key].shape),
            str(self.reference.dtypes[key]).removeprefix("torch."),
            outcome.used,
            outcome.tests,
            outcome.smallest_gain,
            one.band.unbounded,
            cause=cause,
            verdict=verdict,
            error_budget=None if verdict == "suspect" else one.least_budget if over else 1.0,
            shares=explaining.shares(one),
            largest_error=None if verdict in ("noise", "unclear") else self._largest(key, one),
        )

    def _largest(self, key: Key, one: Judged) -> float:
        scan = one.outcome.scan
        if not isinstance(one.band, Band) or scan.not_finite or scan.wrongly_finite:
            return math.inf
        result = Result(one.actual, one.band.expected, self.paired.masks.get(key))
        return float(result.error(one.actual).abs_().max())


def _constant_gain(fmt: Format) -> float:
    return fmt.eps * (_WIDE_ULPS if fmt.holds(fp32) else 1)


def _few_and_gross(errors: Errors) -> bool:
    """Errors that move with the inputs are rounding's only if they are small, or else
    everywhere."""
    if (worst := errors.outcome.scan.worst) is None:
        return False
    off = abs(worst.actual - worst.expected)
    usual = float(np.median(np.abs(errors.error))) * errors.unit
    return off > max(_GROSS * max(abs(worst.expected), errors.unit), _MEDIANS * usual)


def _as_mathematics(finding: Finding) -> str:
    if finding.cause not in _ROUNDING - {"stalled_sum"}:
        return str(finding)
    other = "another formula, or a constant or an approximation that is slightly off"
    return str(Finding("other_formula", f"{other}: {Answer.DIFFERS.value}"))
