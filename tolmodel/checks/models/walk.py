"""The model's own run. Each module's output is compared, and then replaced by the candidate's.

So no error piles up: a comparison holds the module's own, on the inputs that the candidate had.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tolmodel.checks.models import layouts, rows, verdicts
from tolmodel.checks.models.backward import Backward
from tolmodel.checks.models.choices import CHOICE
from tolmodel.checks.models.frames import Frame, equal
from tolmodel.checks.models.layouts import Padding
from tolmodel.checks.models.located import Compared, listed, title
from tolmodel.checks.models.outputs import first_input, is_dense, replaced, tensors_of
from tolmodel.checks.models.recording import Call, Recording
from tolmodel.checks.models.replay import ORDER, WRONG, Replay
from tolmodel.checks.models.routes import CallKey, Doubt
from tolmodel.checks.models.simulation import Simulation
from tolmodel.model.allowances import AVERAGES_MARGIN
from tolmodel.tracing.record.isolation import aside

# Looking rows up takes their number squared. With no sign of routing, more are not tried.
_MOST_ROWS = 2**14
ACCEPTED = "it is accepted as it is"
_OTHER_ROWS = "the candidate gives it other rows than the model does"


@dataclass(frozen=True)
class _WrongInput:
    """`owner` made it, or else the module `skipped` should have."""

    owner: Frame
    skipped: Frame | None
    receiver: str
    found: Compared
    # Whether it is near enough to the model's to be meant as the same quantity.
    near: bool


@dataclass
class Walk:
    """`calls` has the candidate's calls for each of the model's. `rate` is for each tensor."""

    replay: Replay
    recorded: Recording
    calls: Mapping[str, list[list[Call]]]
    padding: Padding
    rate: float
    # The dtype that the model runs in.
    dtype: torch.dtype | None
    accepted: Collection[str]
    backward: Backward | None
    # Is shown the model's output, and the candidate's tensors for it, before those are planted.
    finish: Callable[[Any, Mapping[str, Tensor]], None]
    advance: Callable[[], Any]
    compared: list[Compared] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    # Modules whose outputs were recorded but do not fit, so that a parent has to cover them.
    misshapen: set[str] = field(default_factory=set)
    # The labels of the outputs that were compared, by name.
    labels: dict[str, set[str]] = field(default_factory=dict)
    doubts: dict[CallKey, Doubt] = field(default_factory=dict)
    planted: dict[CallKey, dict[str, Tensor]] = field(default_factory=dict)
    _frames: list[Frame] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _wrong_inputs: list[_WrongInput] = field(default_factory=list)
    # Calls that were not compared, since the last that was.
    _lacking: list[Frame] = field(default_factory=list)

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        number, each = self._counts[name], self.calls.get(name, [])
        self._counts[name] += 1
        parent = self._frames[-1] if self._frames else None
        calls, every = each[number] if number < len(each) else [], self.recorded.get(name, [])
        frame = Frame(name, number, parent, calls, every, self.padding, name in self.accepted)
        if parent and parent.accepted:
            frame.accepted, frame.calls, frame.every = True, [], []
        planted = None
        with aside():
            if is_dense(given := first_input(args, kwargs)) and given is not None:
                frame.input = self.replay.current(given).clone()
                frame.computed = self.replay.is_computed(given)
                routed = self.replay.marks(given, ORDER, CHOICE) or (parent and parent.unordered)
                frame.unordered = bool(routed) and given.ndim == 2
                # A module with weights does not work in place, so it may be given another tensor.
                may = next(module.parameters(recurse=False), None) is not None
                may |= bool(self.backward) and given.requires_grad
                if (agreed := self._checked_input(frame, given) if parent else None) and may:
                    planted = self.replay.planted(
                        self._without_garbage(agreed[0], given), given, agreed[1]
                    )
                if frame.unordered:
                    self.replay.mark(given if planted is None else planted, ORDER)
        self._frames.append(frame)
        if self.backward and torch.is_grad_enabled() and given is not None and given.requires_grad:
            return self.backward.enter(frame, module, args, kwargs, planted)
        if planted is not None:
            args = tuple(planted if x is given else x for x in args)
            kwargs = {key: planted if x is given else x for key, x in kwargs.items()}
        if self.backward and torch.is_grad_enabled():
            return self.backward.enter(frame, module, args, kwargs, None)
        return args, kwargs

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        frame = self._frames.pop()
        key = frame.name, frame.number
        with aside():
            own = {path: x for path, x in tensors_of(output).items() if is_dense(x) and x.numel()}
            matched = self._matched(frame, own)
            casts = {path: x.dtype for path, x in matched.items() if self._narrower(x, own[path])}
        tensors = own | {path: own[path].to(dtype) for path, dtype in casts.items()}
        with aside():
            if not frame.parent:
                self.finish(replaced(output, tensors), matched)
            found, planted = self._compared(frame, matched, own, tensors, args)
        if found or any(x.verdict == "suspect" for x in frame.passed_on):
            self._report(frame, verdicts.worst(found + frame.passed_on))
            self._lacking.clear()
        elif frame.accepted:
            self.reasons[frame.name] = ACCEPTED
            self._lacking[:] = [] if matched else self._lacking
        else:
            # A module stands for those inside it.
            inside = f"{frame.name}."
            self._lacking[:] = [*(x for x in self._lacking if not x.name.startswith(inside)), frame]
        if found or (frame.accepted and matched):
            frame.input = None
        if planted and not frame.unordered:
            self.planted[key] = {path: matched[path] for path in planted}
        self.advance()
        if self.backward and frame.entry:
            return self.backward.leave(frame, output, planted)
        return replaced(output, planted)

    def _compared(
        self,
        frame: Frame,
        matched: dict[str, Tensor],
        own: dict[str, Tensor],
        tensors: dict[str, Tensor],
        args: Any,
    ) -> tuple[list[Compared], dict[str, Tensor]]:
        """What each output showed, and the tensors to plant. `tensors` are `own` as compared."""
        found, planted, failed = [], {}, {}
        for path, actual in matched.items():
            tensor, real = tensors[path], self.padding.real(actual.shape)
            same = equal(self.replay.current(tensor), actual)
            if frame.accepted:
                row, exact = self._accepted(frame), None
            elif not tensor.is_floating_point():
                wrong = actual != self.replay.current(tensor).cpu()
                wrong = failed[path] = wrong if real is None else wrong & real
                row, exact = verdicts.of_integers(wrong, self.replay.is_rounded(tensor)), None
            elif same and (earlier := self.replay.note_on(tensor)) is not None:
                # It only hands on what another module returned.
                found.append(Compared("", 0.0, "noise", earlier))
                continue
            elif unknown := self.replay.marks(tensor, "unknown"):
                row, exact = None, None
                self.reasons[frame.name] = (
                    f"the rounding of {listed(list(unknown))} is not known; see register_rule"
                )
            else:
                ranks = max(call.ranks for call in frame.calls)
                one = self._simulation(frame, actual, tensor, ranks)
                row, failed[path] = verdicts.verdict(
                    actual, one, real, self.rate, frame.input, ranks
                )
                exact = one.latest.exact
                del one
                if row and row.verdict != "noise" and not frame.is_sure:
                    self._drop(frame)
                    return [], {}
                row = self._placed(frame, row, tensor)
            found += [row] if row else []
            # What an in-place op or an identity returns has to stay the tensor that it was given.
            if not (same and any(x is tensor for x in args)):
                values = self._without_garbage(actual, own[path])
                frame.other_padding |= self._pads_otherwise(values, own[path])
                gain = row.smallest_gain if row and row.verdict == "noise" else None
                planted[path] = self.replay.planted(values, own[path], exact, gain)
                routes = not tensor.is_floating_point() and self.replay.marks(tensor, CHOICE, ORDER)
                if frame.unordered or routes:
                    self.replay.mark(planted[path], ORDER)
        choices = {int(i) for path in matched for i in self.replay.marks(tensors[path], CHOICE)}
        if choices and any(x.verdict != "noise" for x in found) and not frame.unordered:
            reals = {path: self.padding.real(x.shape) for path, x in matched.items()}
            integers = (path for path in matched if not tensors[path].is_floating_point())
            listing = tuple(path for path in integers if self.replay.marks(tensors[path], CHOICE))
            self.doubts[frame.name, frame.number] = Doubt(
                (*sorted(choices),), matched, reals, failed, listing
            )
        return found, planted

    def _report(self, frame: Frame, found: Compared) -> None:
        self.compared.append(replace(found, name=frame.name, call=frame.number))

    def _drop(self, frame: Frame) -> None:
        frame.calls, frame.every, frame.labels = [], [], {}
        self.reasons[frame.name] = _OTHER_ROWS
        self.misshapen.add(frame.name)

    def _matched(self, frame: Frame, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """The candidate's tensor for each of the model's that has one."""
        first = next((self.replay.current(x) for x in own.values()), None)
        if frame.unordered and frame.every and first is not None and first.ndim == 2:
            in_place = frame.agrees and frame.places is None
            # Equal inputs may have gone to different experts, and only the outputs tell which.
            known = in_place and frame.input is not None and _distinct(frame.input)
            if not (known or frame.look_up(first) or in_place):
                self._drop(frame)
        frame.settle_batch({path: self.replay.current(x) for path, x in own.items()})
        return self._matched_as_laid(frame, own)

    def _matched_as_laid(self, frame: Frame, own: dict[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        frame.labels, frame.orders = {}, {}
        labels = sorted(frame.calls[0].outputs, key=bool) if frame.calls else []
        for label in labels:
            pieces = [call.outputs[label] for call in frame.calls if label in call.outputs]
            # The first output is the first of the model's that it fits: one may add a loss.
            for path in [label] if label else [x for x in own if not x or x not in labels]:
                if path not in own or pieces[0].is_floating_point() < own[path].is_floating_point():
                    continue
                if (actual := frame.fitted(pieces, self.replay.current(own[path]))) is not None:
                    found[path], frame.labels[path] = actual, label
                    break
            else:
                if not label or (len(labels) == 1 and label in own):
                    self.reasons[frame.name] = "the candidate's output has another shape"
                    self.misshapen.add(frame.name)
        self.labels.setdefault(frame.name, set()).update(own, [""])
        return self._in_the_models_order(frame, found, own)

    def _in_the_models_order(
        self, frame: Frame, found: dict[str, Tensor], own: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """A router may list a row's choices in any order, if their weights go with them."""
        chosen = [path for path in found if self.replay.marks(own[path], CHOICE)]
        for path in (x for x in chosen if not own[x].is_floating_point()):
            mine = self.replay.current(own[path]).cpu()
            if equal(mine, found[path]):
                continue
            if mine.ndim > 1:
                order = rows.same_order(mine, found[path])
                for other in (x for x in chosen if found[x].shape == order.shape):
                    found[other] = found[other].gather(-1, order)
                    frame.orders[frame.labels[other]] = order
                break
        # A list of rows that is sorted by expert means nothing outside its own call.
        sorted_ = [path for path in found if self.replay.marks(own[path], ORDER) and path in chosen]
        lists = [x for x in sorted_ if own[x].ndim == 1 and not own[x].is_floating_point()]
        if any(not equal(self.replay.current(own[x]), found[x]) for x in lists):
            self.reasons[frame.name] = "it lists the routed rows otherwise than the model does"
            self.misshapen.add(frame.name)
            for path in chosen:
                del found[path], frame.labels[path]
        return found

    def _narrower(self, actual: Tensor, tensor: Tensor) -> bool:
        """Whether the candidate returns in the model's dtype what the model leaves wider."""
        return (
            actual.dtype == self.dtype
            and tensor.is_floating_point()
            and actual.element_size() < tensor.element_size()
        )

    def _checked_input(self, frame: Frame, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """The candidate's input and the true one, if the caller's own code made it and rounding
        explains it. A wrong one alone raises no alarm, as it need not mean the same to both."""
        if not (tensor.numel() and any(call.input is not None for call in frame.every)):
            return None
        assert frame.parent
        assert frame.input is not None

        def theirs() -> Tensor | None:
            return frame.fitted(frame.inputs, self.replay.current(tensor)) if frame.inputs else None

        actual, real = theirs(), self.padding.real(tensor.shape)
        repeats = bool(frame.calls) and frame.calls[0].repeats
        if actual is not None and (repeats or not frame.computed) and equal(frame.input, actual):
            frame.agrees = True
            return None
        if self.replay.marks(tensor, WRONG, "unknown") or (actual is None and tensor.ndim != 2):
            return None
        one = self.replay.simulation(tensor)
        found = None if actual is None else verdicts.verdict(actual, one, real, self.rate)[0]
        searched = tensor.ndim == 2 and (frame.unordered or len(tensor) <= _MOST_ROWS)
        if (found is None or found.verdict == "suspect") and searched:
            calls = frame.calls
            if frame.look_up() and (moved := theirs()) is not None:
                other = verdicts.verdict(moved, one, real, self.rate)[0]
                if other and other.verdict == "noise":
                    actual, found, frame.unordered = moved, other, True
            if found is None or found.verdict == "suspect":
                frame.calls, frame.places = calls, None
                if frame.unordered:
                    self._drop(frame)
                    return None
        if actual is None or found is None or found.verdict == "unclear":
            return None
        frame.agrees = found.verdict == "noise"
        if frame.agrees:
            frame.parent.passed_on += [found] * (not repeats)
            frame.parent.other_padding |= self._pads_otherwise(actual, tensor)
            return None if repeats and not frame.computed else (actual, one.latest.exact)
        skipped = next((x for x in self._lacking if equal(x.input, actual)), None)
        self.replay.mark(tensor, WRONG, str(len(self._wrong_inputs)))
        near = verdicts.is_near(actual, one.latest.exact, real)
        self._wrong_inputs.append(_WrongInput(frame.parent, skipped, frame.name, found, near))
        return None

    def _simulation(self, frame: Frame, actual: Tensor, tensor: Tensor, ranks: int) -> Simulation:
        one = self.replay.simulation(tensor, rounded=ranks > 1)
        parts = [call.partials for call in frame.calls if call.partials is not None]
        sizes = layouts.fitted(parts, actual, None) if parts else None
        return one if sizes is None else one.with_rounded(sizes)

    def _accepted(self, frame: Frame) -> Compared | None:
        """Its output cannot confirm a wrong input, so that has to count by itself."""
        if frame.agrees is False and (wrong := self._wrong_inputs[-1]).near:
            self._blamed(wrong.found, wrong)
        return None

    def _placed(self, frame: Frame, found: Compared | None, tensor: Tensor) -> Compared | None:
        """With a word on where else its fault may lie."""
        if found is None:
            self.reasons[frame.name] = "all its values are padding, masked, or NaN in the model"
            return None
        if marks := self.replay.marks(tensor, WRONG):
            # A product mixes its input's errors, which then show less surely than they did there.
            wrong = self._wrong_inputs[min(map(int, marks))]
            if found.verdict == "suspect" or (wrong.near and found.ratio > AVERAGES_MARGIN):
                return self._blamed(found, wrong)
        if found.verdict != "suspect":
            return found
        inside = f"{frame.name}." if frame.name else ""
        lacking = dict.fromkeys(x.name for x in self._lacking)
        between = [x for x in lacking if not frame.agrees or x.startswith(inside)]
        if between:
            # The last module of a model has all the others before it, though they are inside it.
            earlier = not inside or any(not x.startswith(inside) for x in between)
            cause = (
                f"{found.cause}; the fault lies at or before {title(frame.name)}, since"
                if earlier
                else f"{found.cause};"
            )
            cause += (
                f" {listed(between)} could not be compared"
                + ", and the fault may lie there" * (not earlier)
            )
            return replace(found, cause=cause, or_earlier=earlier)
        if frame.parent and frame.computed and frame.calls[0].input is None:
            parent = title(frame.parent.name)
            cause = f"; its input was not recorded, so the fault may lie before it in {parent}"
            return replace(found, cause=found.cause + cause)
        return found

    def _blamed(self, found: Compared, wrong: _WrongInput) -> Compared:
        """The output is wrong because an input was. That is the fault of whoever made it."""
        culprit = wrong.skipped or wrong.owner
        if wrong.skipped:
            cause = f"skipped: the candidate passes its input on to {wrong.receiver}"
            if not any((x.name, x.call) == (culprit.name, culprit.number) for x in self.compared):
                self._report(culprit, replace(wrong.found, cause=cause))
        else:
            cause = f"{wrong.found.cause}; that is in what it passes to {wrong.receiver}"
            inside = [x.name for x in self._lacking if x.name.startswith(culprit.name)]
            cause += f"; that includes {listed(inside)}, which could not be compared" * bool(inside)
            if not any(x is culprit for x in self._frames):
                return replace(wrong.found, cause=cause, smallest_gain=found.smallest_gain)
            culprit.passed_on.append(replace(wrong.found, cause=cause))
        cause = f"its input is already wrong, through {title(culprit.name)}"
        return replace(found, verdict="unclear", cause=cause)

    def _pads_otherwise(self, actual: Tensor, tensor: Tensor) -> bool:
        if not self.backward or (real := self.padding.real(actual.shape)) is None:
            return False
        sides = (x.cpu().float().where(~real, 0) for x in (actual, self.replay.current(tensor)))
        theirs, ours = sides
        return not (torch.equal(theirs, ours) or verdicts.is_near(theirs, ours, None))

    def _without_garbage(self, actual: Tensor, tensor: Tensor) -> Tensor:
        return self.padding.without_garbage(actual, self.replay.current(tensor))


def _distinct(rows: Tensor) -> bool:
    return len(rows.cpu().double().unique(dim=0)) == len(rows)
