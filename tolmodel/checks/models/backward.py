"""The model's backward pass. Each gradient at a module's boundary is compared, and then replaced.

What a module gives its inputs and parameters is its own work. What arrives at its output is the
work of its caller.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tolmodel.checks.models import layouts, rows, taps, verdicts
from tolmodel.checks.models.choices import CHOICE
from tolmodel.checks.models.frames import Frame, equal
from tolmodel.checks.models.located import Compared, title
from tolmodel.checks.models.outputs import is_dense, tensors_of
from tolmodel.checks.models.replay import ORDER, Replay
from tolmodel.checks.models.routes import CallKey
from tolmodel.checks.models.simulation import Simulated
from tolmodel.model.allowances import AVERAGES_MARGIN
from tolmodel.tracing.record.isolation import aside

# The kind of mark on what comes from a wrong gradient at some module's output.
_WRONG = "wrong gradient"
# What is left of a sum that cancels is the error of its planted terms. The runs round each of those
# once, and the candidate's own module for each term of its sums: 64 roundings make 8 times as much.
_ROUNDED_INPUTS = 8


@dataclass(frozen=True)
class _Arrived:
    """A wrong gradient that `owner` gave to `receiver`: a module's output, or its own input."""

    owner: CallKey
    receiver: str
    found: Compared
    near: bool


@dataclass
class Backward:
    """`parameters` has the candidate's gradient for each of the model's parameters."""

    replay: Replay
    taps: taps.Taps
    parameters: Mapping[str, Tensor]
    loss: Callable[[Any], Any] | None
    rate: float
    # For each parameter that was not compared, why.
    reasons: dict[str, str] = field(default_factory=dict)
    # The modules that are given a gradient at padding, where the two sides hold other values.
    through_padding: set[str] = field(default_factory=set)
    # In the order of their first suspect gradients, or else of their last ones.
    _found: dict[CallKey, list[Compared]] = field(default_factory=dict)
    _arrived: list[_Arrived] = field(default_factory=list)
    _left_out: dict[str, str] = field(default_factory=dict)
    _root: Frame | None = None

    @property
    def compared(self) -> list[Compared]:
        return [
            replace(verdicts.worst(found), name=name, call=call, phase="backward")
            for (name, call), found in self._found.items()
        ]

    def enter(self, frame: Frame, module: Any, args: Any, kwargs: Any, first: Tensor | None) -> Any:
        with aside():
            given = (x for x in (*args, *kwargs.values()) if is_dense(x) and x.ndim > 1)
            lists = (x for x in given if not x.is_floating_point())
            frame.slots = [x.shape for x in lists if self.replay.marks(x, CHOICE, ORDER)]
        frame.entry = self.taps.enter(module, args, kwargs, partial(self._watch, frame), first)
        return frame.entry.args, frame.entry.kwargs

    def leave(self, frame: Frame, output: Any, planted: Mapping[str, Tensor]) -> Any:
        entry, frame.entry = frame.entry, None
        assert entry
        if frame.accepted:
            self._left_out[frame.name] = "its module is accepted as it is"
        elif frame.agrees is False:
            self._left_out[frame.name] = "the candidate gives its module another input"
        if frame.parent is None:
            self._root = frame
        labels = frame.labels if frame.parent else {}
        return self.taps.leave(entry, output, partial(self._watch, frame), labels, planted)

    def run(self, output: Any, parameters: Mapping[str, Tensor]) -> None:
        waiting = {name for name in self.parameters if name in parameters}
        for name in waiting:
            parameters[name].register_hook(partial(self._at_parameter, name, waiting))
            # The model's own gradients are of no further use.
            parameters[name].register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
        taps.backward(self._seeds(output))
        for name in sorted(waiting):
            self._at_parameter(name, set(), torch.zeros_like(parameters[name]))

    def _seeds(self, output: Any) -> list[tuple[Tensor, Tensor]]:
        """The candidate's own, if it recorded them."""
        root, own, found = self._root, tensors_of(output), []
        with aside():
            for path, label in root.labels.items() if root else ():
                assert root
                given = self._theirs(root, taps.label_of(taps.OUTPUT, label), own[path])
                if given is not None and own[path].requires_grad and given.any():
                    found.append((own[path], self.replay.constant(given.to(own[path], copy=True))))
        if found:
            return found
        if (scalar := taps.loss_of(output, self.loss)) is None or not scalar.requires_grad:
            raise ValueError(
                "the gradient at the model's output is not known: pass loss=, or let the candidate "
                "return what the model does. In a recording its key is ':grad'"
            )
        return [(scalar, torch.ones_like(scalar))]

    def _watch(self, frame: Frame, label: str, tap: Tensor, of: Tensor) -> None:
        kind = label.partition(".")[0]
        frame.tapped += [label] * (kind == taps.INPUT)
        if any(label in call.gradients for call in frame.calls or frame.every):
            hook = self._at_output if kind == taps.OUTPUT else self._at_input
            tap.register_hook(partial(hook, frame, label))
        elif kind == taps.INPUT:
            tap.register_hook(partial(self._at_renamed_input, frame, label))

    def _theirs(self, frame: Frame, label: str, like: Tensor) -> Tensor | None:
        pieces = [call.gradients[label] for call in frame.calls if label in call.gradients]
        if not pieces or len(pieces) < len(frame.calls) or not (is_dense(like) and like.numel()):
            return None
        if all(not (x.ndim or x.any()) for x in pieces):
            return torch.zeros_like(like, device="cpu")
        kind, _, name = label.partition(".")
        if kind == taps.SHARE:
            return pieces[0] if len(pieces) == 1 and pieces[0].shape == like.shape else None
        return frame.fitted(
            pieces, self.replay.current(like), name if kind == taps.OUTPUT else None
        )

    def _at_output(self, frame: Frame, label: str, gradient: Tensor | None) -> Tensor | None:
        """A wrong one alone raises no alarm, since a hook may carry a part of it past the tap."""
        assert frame.parent
        with aside():
            if gradient is None or (actual := self._theirs(frame, label, gradient)) is None:
                return None
            real = frame.padding.real(actual.shape)
            if frame.other_padding and real is not None and actual.where(~real, 0).any():
                self.through_padding.add(frame.name)
            handed_on = not self.replay.is_computed(gradient) and equal(
                self.replay.current(gradient), actual
            )
            if handed_on or self.replay.marks(gradient, _WRONG):
                return None
            if frame.parent.accepted or self.replay.marks(gradient, "unknown"):
                return self._planted(actual, gradient, None)
            one = self.replay.simulation(gradient)
            found, owner = verdicts.verdict(actual, one, real, self.rate)[0], _key(frame.parent)
            if found is None or found.verdict == "unclear":
                return None
            if found.verdict == "noise":
                self._note(owner, found)
                return self._planted(
                    frame.padding.without_garbage(actual, one.eager), gradient, one.latest.exact
                )
            if frame.unordered:  # Equal rows may have changed places.
                frame.calls = []
                return None
            self._arrived.append(
                _Arrived(owner, frame.name, found, verdicts.is_near(actual, one.latest.exact, real))
            )
            if frame.accepted and self._arrived[-1].near:
                self._blame(self._arrived[-1])
        return self._marked(gradient)

    def _at_renamed_input(self, frame: Frame, label: str, gradient: Tensor | None) -> Tensor | None:
        """The candidate's argument in the same place need not mean the same. So this too raises
        no alarm, and only says where a gradient went wrong that fails further on."""
        recorded = frame.calls[0].gradients if frame.calls else {}
        ours = [x for x in frame.tapped if x not in recorded]
        theirs = [x for x in recorded if x.startswith(taps.INPUT) and x not in frame.tapped]
        if gradient is None or len(ours) != len(theirs) or frame.agrees is False or frame.accepted:
            return None
        with aside():
            actual = self._of_input(frame, theirs[ours.index(label)], gradient)
            if (
                actual is None
                or not frame.is_sure
                or self.replay.marks(gradient, _WRONG, "unknown")
            ):
                return None
            one = self.replay.simulation(gradient, rounded=True)
            found = verdicts.verdict(actual, one, frame.padding.real(actual.shape), self.rate)[0]
            if found is None or found.verdict != "suspect":
                return None
            receiver = f"its input {label.partition('.')[2]}".strip()
            self._arrived.append(_Arrived(_key(frame), receiver, found, False))
        return self._marked(gradient)

    def _of_input(self, frame: Frame, label: str, gradient: Tensor) -> Tensor | None:
        actual = self._theirs(frame, label, gradient)
        if actual is None or label == taps.INPUT or actual.shape not in frame.slots:
            return actual
        # The candidate's routing weights may lie in another order, which is not recorded.
        return actual.gather(-1, rows.same_order(self.replay.current(gradient).cpu(), actual))

    def _marked(self, gradient: Tensor) -> Tensor:
        """As coming from the latest wrong gradient."""
        # The same tensor may go down another branch too.
        gradient = gradient.clone()
        with aside():
            self.replay.mark(gradient, _WRONG, str(len(self._arrived) - 1))
        return gradient

    def _at_input(self, frame: Frame, label: str, gradient: Tensor | None) -> Tensor | None:
        kind, _, name = label.partition(".")
        with aside():
            if gradient is None or frame.agrees is False:
                return None
            if (actual := self._of_input(frame, label, gradient)) is None:
                return None
            real = None if kind == taps.SHARE else frame.padding.real(actual.shape)
            exact = None
            if not frame.accepted:
                what = f"its part of the tied {name}" if kind == taps.SHARE else f"its input {name}"
                exact = self._judged(
                    _key(frame), what.strip(), actual, gradient, real, frame.is_sure
                )
                if exact is None:
                    return None
            if real is not None:
                actual = frame.padding.without_garbage(actual, self.replay.current(gradient))
            return self._planted(actual, gradient, exact)

    def _at_parameter(self, name: str, waiting: set[str], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        waiting.discard(name)
        module, _, own = name.rpartition(".")
        with aside():
            actual: Tensor | None = self.parameters[name]
            if actual is not None and not (actual.ndim or actual.any()):
                actual = actual.new_zeros(gradient.shape, dtype=gradient.dtype)
            if actual is not None and is_dense(gradient):
                actual = layouts.fitted([actual], self.replay.current(gradient).cpu(), None)
            left_out = (why for x, why in self._left_out.items() if module == x)
            if why := next(
                left_out,
                "its gradient has another shape" * (actual is None or not is_dense(gradient)),
            ):
                self.reasons[name] = why
            elif self.replay.marks(gradient, "unknown"):
                self.reasons[name] = "its gradient comes through an op with no rule"
            elif actual is not None and actual.numel():
                self._judged((module, 0), f"its {own}", actual, gradient, None, True)

    def _judged(
        self,
        key: CallKey,
        what: str,
        actual: Tensor,
        gradient: Tensor,
        real: Tensor | None,
        sure: bool,
    ) -> Tensor | None:
        """Gives the true gradient, if the candidate's is to be planted."""
        if self.replay.marks(gradient, "unknown"):
            return self.replay.current(gradient)
        earlier = self.replay.note_on(gradient)
        if earlier is not None and equal(self.replay.current(gradient), actual):
            self._note(key, Compared("", 0.0, "noise", math.inf))
            return None
        one = self.replay.simulation(gradient, rounded=True)
        if (found := verdicts.verdict(actual, one, real, self.rate)[0]) is None:
            return None
        if found.verdict != "noise" and not sure:
            return None
        if found.verdict == "unclear" and found.used <= 1:
            if _underflows(one.latest):
                cause = "it underflows, so a gross fault would pass: scale the loss up with loss="
                found = replace(found, cause=cause)
            elif _vanishes(one.latest):
                found = Compared("", found.ratio, "noise", math.inf, used=found.used)
        if marks := self.replay.marks(gradient, _WRONG):
            wrong = self._arrived[min(map(int, marks))]
            if found.verdict == "suspect" or (wrong.near and found.ratio > AVERAGES_MARGIN):
                self._blame(wrong)
                if wrong.owner != key:
                    cause = f"it is given a wrong gradient, through {title(wrong.owner[0])}"
                    self._note(key, replace(found, verdict="unclear", cause=cause))
                return one.latest.exact
        self._note(
            key,
            replace(
                found, cause=found.cause and f"{found.cause}; that is in the gradient of {what}"
            ),
        )
        return one.latest.exact

    def _blame(self, wrong: _Arrived) -> None:
        cause = f"{wrong.found.cause}; that is in the gradient that it gives {wrong.receiver}"
        self._note(wrong.owner, replace(wrong.found, cause=cause))

    def _note(self, key: CallKey, found: Compared) -> None:
        earlier = self._found.get(key, [])
        if not any(x.verdict == "suspect" for x in earlier):
            self._found.pop(key, None)
        self._found[key] = [*earlier, found]

    def _planted(self, actual: Tensor, gradient: Tensor, exact: Tensor | None) -> Tensor:
        return self.replay.planted(actual, gradient, exact, math.inf)


def _vanishes(one: Simulated) -> bool:
    """Whether it is zero but for rounding, as the gradient of attention's key bias is. No gain
    shows in that, and none matters."""
    errors = one.errors[0].to(one.exact)
    return bool(one.exact.norm() <= errors.norm() * _ROUNDED_INPUTS)


def _underflows(one: Simulated) -> bool:
    return bool(one.errors[0].abs().max() <= one.format.smallest_normal * one.format.eps)


def _key(frame: Frame) -> CallKey:
    return frame.name, frame.number
