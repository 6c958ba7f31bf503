"""One call of the model, and the candidate's tensors in that call's own layout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tolmodel.checks.models import layouts, rows
from tolmodel.checks.models.layouts import Padding
from tolmodel.checks.models.located import Compared
from tolmodel.checks.models.outputs import labelled
from tolmodel.checks.models.recording import Call
from tolmodel.checks.models.taps import Entry


@dataclass(eq=False)
class Frame:
    """`calls` are the candidate's for it, and `every` all of the candidate's under its name."""

    name: str
    number: int
    parent: "Frame | None"
    calls: list[Call]
    every: list[Call]
    padding: Padding
    accepted: bool = False
    input: Tensor | None = None
    # Whether its caller's own code made that input, and whether the candidate's agrees with it.
    computed: bool = False
    agrees: bool | None = None
    # Whether the data decide which rows it gets, and in which order; and if they had to be looked
    # up, where each lies among all the rows of `calls`.
    unordered: bool = False
    places: Tensor | None = None
    # How many sequences its steps of decoding interleave on each axis, once that is known.
    batches: Mapping[int, int] | None = None
    # The candidate's label for each output, and for some the order of its choices in each row.
    labels: dict[str, str] = field(default_factory=dict)
    orders: dict[str, Tensor] = field(default_factory=dict)
    # The shapes of the lists of choices that it is given, as experts are.
    slots: Collection[torch.Size] = ()
    # The labels of its inputs' gradients.
    tapped: list[str] = field(default_factory=list)
    # Whether its own code leaves other values at the padding than the candidate's does.
    other_padding: bool = False
    # How its own code did, as seen in what it passed to other modules.
    passed_on: list[Compared] = field(default_factory=list)
    entry: Entry | None = None

    def fitted(self, pieces: list[Tensor], like: Tensor, label: str | None = None) -> Tensor | None:
        """One piece from each of `calls`, arranged as `like` is. `label` names an output."""
        if self.places is None:
            found = layouts.fitted(pieces, like.cpu(), self.padding, self.batches)
        else:
            whole = rows.stacked(pieces, like.shape[-1]) if like.ndim == 2 else None
            fits = (
                whole is not None
                and len(like) == len(self.places)
                and len(pieces) == len(self.calls)
            )
            found = (
                whole[self.places]
                if whole is not None and fits and len(whole) > self.places.max()
                else None
            )
        order = None if label is None else self.orders.get(label)
        return found if found is None or order is None else found.gather(-1, order)

    def settle_batch(self, outputs: Mapping[str, Tensor]) -> None:
        """One arrangement serves all its tensors, since some of them say too little to choose."""
        if len(self.calls) < 2 or self.places is not None:
            return
        tensors = [
            ([call.outputs[label] for call in self.calls], x.cpu())
            for label, x in labelled(outputs).items()
            if all(label in call.outputs for call in self.calls)
        ]
        if self.input is not None and len(inputs := self.inputs) == len(self.calls):
            tensors.append((inputs, self.input.cpu()))
        self.batches = layouts.batches_of(tensors, self.padding)

    @property
    def inputs(self) -> list[Tensor]:
        return [call.input for call in self.calls if call.input is not None]

    def look_up(self, output: Tensor | None = None) -> bool:
        """Find its rows among those of all the candidate's calls: by input, and else by output."""
        calls, pairs = [x for x in self.every if "" in x.outputs], []
        inputs = [x.input for x in calls if x.input is not None]
        for own, pieces in ((self.input, inputs), (output, [x.outputs[""] for x in calls])):
            if own is not None and own.ndim == 2 and len(pieces) == len(calls):
                whole = rows.stacked(pieces, own.shape[1])
                pairs += [] if whole is None else [own, whole]
        if len(pairs) == 4 and any(
            len(x) != len(y) for x, y in zip(pairs, pairs[2:], strict=False)
        ):
            return False
        if not pairs or (places := rows.found_rows(*pairs)) is None:
            return False
        self.calls, self.places = calls, places
        return True

    @property
    def is_sure(self) -> bool:
        """Whether the candidate's rows are surely the model's, so that a difference is a fault."""
        if self.places is None or self.agrees:
            return True
        return len(self.places.unique()) == len(self.places)


def equal(ours: Tensor | None, theirs: Tensor) -> bool:
    if ours is None:
        return False
    alike = ours.dtype == theirs.dtype and ours.itemsize > 1
    return torch.equal(*(x.cpu() if alike else x.cpu().double() for x in (ours, theirs)))
