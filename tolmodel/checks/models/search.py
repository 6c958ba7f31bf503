"""`locate`, once torch is there: record the candidate, match its calls, and walk the model."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tolmodel.checks.models import matching, recording, taps
from tolmodel.checks.models.backward import Backward
from tolmodel.checks.models.choices import Choices
from tolmodel.checks.models.differences import Difference, differences, rounded_buffers
from tolmodel.checks.models.end_to_end import EndToEnd
from tolmodel.checks.models.layouts import Padding
from tolmodel.checks.models.located import HIDDEN, Compared, Located, listed, title
from tolmodel.checks.models.logits import Logits
from tolmodel.checks.models.narrowing import reference_like
from tolmodel.checks.models.outputs import device_of, dtype_of, tensors_of
from tolmodel.checks.models.recording import Call, Recording, modules_of, outputs_in, plain_name
from tolmodel.checks.models.reference import Reference, in_either_dtype
from tolmodel.checks.models.replay import Replay
from tolmodel.checks.models.routes import CallKey, nearer_choices
from tolmodel.checks.models.spill import Spill
from tolmodel.checks.models.walk import ACCEPTED, Walk
from tolmodel.formats import as_format
from tolmodel.formats.arrays import library_of
from tolmodel.platforms.names import hardware_of
from tolmodel.tracing.record.isolation import Arguments

_PROGRESS_DELAY = 5
# Each further walk settles one more near-tie in a row. A fourth in one row is rare enough to be
# left "unclear".
_MOST_WALKS = 4


@dataclass(frozen=True)
class Options:
    """As `locate` takes them."""

    names: Mapping[str, str]
    mask: Any
    flake_rate: float
    platform: Mapping[str, Any]
    gradients: bool
    loss: Callable[[Any], Any] | None
    accept: tuple[Any, ...]


def record(
    module: Any,
    arguments: Arguments,
    gradients: bool,
    loss: Callable[[Any], Any] | None,
    mask: Tensor | None = None,
    spill: Spill | None = None,
) -> Recording:
    device, dtype = device_of(module, arguments), dtype_of(module, arguments)

    def plainly(given: Arguments) -> Any:
        with recording.untouched(module, given):
            return module(*given.args, **given.kwargs)

    def run(given: Arguments) -> Recording:
        seed = (
            partial(taps.seeds, loss, Padding.of(module, given, mask, plainly))
            if gradients
            else None
        )
        return recording.run(module, seed, given, spill)

    return in_either_dtype(run, arguments, device, dtype)[0]


def search(
    candidate: Any, model: nn.Module, arguments: Arguments, options: Options
) -> tuple[Located, list[str]]:
    """What was found, and the warnings."""
    own, mask = modules_of(model), options.mask
    if any(x.is_meta or hasattr(x, "device_mesh") for x in model.parameters()):
        raise TypeError("model must hold its weights, and whole; only candidate may be sharded")
    if mask is not None and (mask := torch.as_tensor(mask, device="cpu")).ndim != 2:
        raise ValueError(f"mask must be batch by length; got the shape {tuple(mask.shape)}")
    matching.renamed([], own, options.names)
    accepted = matching.accepted(options.accept, own)
    platform, weights, spill = options.platform, matching.first_names(model), Spill()
    if isinstance(candidate, Mapping):
        given = recording.parsed(
            matching.with_outputs(candidate, own, options.names), {*own, *options.names}
        )
        if any(library_of(x) == "jax" for x in tensors_of(candidate).values()):
            platform = {"library": "jax", **platform}
    else:
        with spill:
            given = record(candidate, arguments, options.gradients, options.loss, mask, spill)
    new_names = matching.renamed(given, {*own, *weights}, options.names)
    unmatched = [
        name
        for name, calls in given.items()
        if name and name not in new_names and (isinstance(candidate, Mapping) or calls[0].outputs)
    ]
    recorded = {
        new: given[old]
        for old, new in new_names.items()
        if new in own and any(x.outputs for x in given[old])
    }
    gradients = matching.of_parameters(given, new_names, weights)
    if not recorded and not (options.gradients and gradients):
        raise ValueError(_nothing(unmatched, {}))
    if options.gradients and not any(x.gradients for calls in given.values() for x in calls):
        raise ValueError("gradients=True, but the recording has none; pass that to record as well")
    if lacking := [
        name
        for name in accepted
        if name not in recorded and not any(x.startswith(f"{name}.") for x in recorded)
    ]:
        raise ValueError(f"accept has {lacking[0]!r}, of which the candidate has no output to take")

    if "hardware" not in platform:
        platform = {"hardware": _hardware(recorded, device_of(model, arguments)), **platform}
    reference = reference_like(candidate, recorded, model, arguments)
    shapes, arguments = in_either_dtype(
        reference.survey, arguments, reference.device, reference.dtype
    )
    accepted = matching.called(accepted, shapes)
    calls, reasons = _paired(recorded, shapes)
    padding = Padding.of(model, arguments, mask, reference.run)
    options = replace(options, platform=platform, accept=tuple(accepted))
    walk, ends, undecided = _walks(
        reference, arguments, recorded, gradients, calls, shapes, padding, options, spill
    )

    found = [_excused(x) if (x.name, x.call) in undecided else x for x in walk.compared]
    compared = {x.name for x in found}
    reasons = {
        name: walk.reasons.get(name) or reasons.get(name, "it returns no tensor to compare")
        for name in shapes
        if name not in compared or name in walk.reasons
    }
    # Another shape may be another layout, but then a parent must have been compared.
    found += [
        Compared(name, math.nan, "unclear", math.inf, cause=reason)
        for name, reason in reasons.items()
        if name in walk.misshapen
        and not any(name.startswith(f"{x}." if x else "") or name == x for x in compared)
    ]
    frozen = []
    if walk.backward:
        doubts = {
            x.name: f"the forward pass of {title(x.name)} is unclear"
            for x in found
            if x.verdict == "unclear" and x.used > 1
        } | {
            name: f"the loss reads padded positions, at which {title(name)} differs (with left "
            "padding, ignore the label of each row's first token too)"
            for name in sorted(walk.backward.through_padding)
        }
        found += [_in_doubt(x, doubts) for x in walk.backward.compared]
        trained = {plain_name(x) for x, weight in model.named_parameters() if weight.requires_grad}
        frozen = sorted(trained - {*gradients})
        reasons |= dict.fromkeys(frozen, "the candidate has no gradient for it")
        reasons |= walk.backward.reasons
    if not compared and not (walk.backward and walk.backward.compared):
        raise ValueError(_nothing(unmatched, {k: x for k, x in reasons.items() if k in recorded}))
    if ends and ends.verdict == "suspect":
        if undecided:
            ends = replace(
                ends,
                verdict="unclear",
                cause=f"{ends.cause}, but near-ties may have gone the other way",
            )
        elif len(found) == 1 and found[0].verdict != "suspect":
            cause = f"{ends.cause}; the fault lies at or before {title(found[0].name)}"
            found = [replace(found[0], verdict="suspect", cause=cause, or_earlier=True)]
        elif all(x.verdict == "noise" for x in found):
            cause = f"no module fails by itself, but end to end {ends.cause}"
            found.append(Compared("", math.nan, "unclear", math.inf, cause=cause))

    theirs = modules_of(candidate)
    twins = {
        new: (theirs[old], own[new])
        for old, new in new_names.items()
        if old in theirs and new in own
    }
    twins = {name: twins[name] for name in own if name in twins and reasons.get(name) != ACCEPTED}
    differing = differences(twins) | rounded_buffers(reference.rounded, reference.dtype)
    found = [_with_differences(x, differing) for x in found]
    unmatched += [old for old, new in new_names.items() if new in recorded and new not in shapes]
    if isinstance(candidate, Mapping):
        unmatched += _unused(given, new_names, recorded, gradients, weights, walk.labels)
    texts = {name: tuple(x.text for x in some) for name, some in differing.items()}
    assumptions = _assumptions(reference, platform, padding)
    if walk.replay.choices.imposed:
        assumptions += ("The model takes the candidate's routes at near-ties, end to end too",)
    result = Located(
        (*found,), reasons, (*unmatched,), options.flake_rate, assumptions, texts, ends
    )
    messages = []
    if unmatched and isinstance(candidate, Mapping):
        messages.append(matching.unknown_keys(unmatched, [x for x in shapes if x not in recorded]))
    mattering = [
        f"in {title(name)}, {x.text}" for name, some in differing.items() for x in some if x.matters
    ]
    if mattering and result.first is None:
        messages.append(f"No fault shows, but the two differ: {mattering[0]}. {HIDDEN}")
    # A recording may hold only some gradients, but a live candidate gives all that it trains.
    if frozen and result.first is None and not isinstance(candidate, Mapping):
        messages.append(f"The model trains {listed(frozen)}, but the candidate does not.")
    return result, messages


def _walks(
    reference: Reference,
    arguments: Arguments,
    recorded: Recording,
    gradients: Mapping[str, Tensor],
    calls: Mapping[str, list[list[Call]]],
    shapes: Mapping[str, list[int]],
    padding: Padding,
    options: Options,
    spill: Spill,
) -> tuple[Walk, EndToEnd | None, set[CallKey]]:
    """The walk that follows the candidate's near-ties; and the calls that those leave open."""
    tensors = len(gradients) * options.gradients
    for name, sizes in shapes.items():
        each = (
            len(x.outputs) + 2 + len(x.gradients) * options.gradients
            for x in recorded.get(name, [])
        )
        tensors += len(sizes) * max(each, default=0)
    # Half of the rate is for the end-to-end figures.
    rate, imposed = options.flake_rate / 2 / max(tensors, 1), dict[int, Tensor]()
    for number in range(1, _MOST_WALKS + 1):
        choices = Choices(imposed, rate)
        replay = Replay(options.platform, choices, options.gradients, spill.release)
        logits = Logits(replay, reference.model, arguments, padding, options.loss)
        backward, given = None, arguments.copied()
        if options.gradients:
            backward = Backward(replay, taps.Taps(reference.model), gradients, options.loss, rate)
            taps.require_gradients(reference.model, given)
        total = sum(map(len, shapes.values()))
        with tqdm(
            desc="locate", total=total, unit=" modules", delay=_PROGRESS_DELAY, leave=False
        ) as bar:
            about = padding, rate, reference.dtype, options.accept
            walk = Walk(replay, recorded, calls, *about, backward, logits.see, bar.update)
            changed, undecided = dict[int, Tensor](), set[CallKey]()
            run = backward.run if backward else None
            reference.run(given, walk.before, walk.after, replay.following(), run, gradients)
        if walk.doubts:
            changed, undecided = nearer_choices(
                reference, arguments, walk.doubts, walk.planted, replay.choices.all
            )
        if (
            all(i in imposed and torch.equal(x, imposed[i]) for i, x in changed.items())
            or number == _MOST_WALKS
        ):
            break
        imposed = {i: x.indices for i, x in enumerate(replay.choices.all) if i in imposed} | changed
    # The caller's autocast would round the replays' own products.
    with torch.no_grad(), torch._C._DisableAutocast():
        return walk, logits.figures(options.flake_rate / 2), undecided


def _excused(found: Compared) -> Compared:
    cause = (
        "the rows that are off have near-ties in a router's choices, which can move them as far; "
        "compare the routers' outputs too, or run both in float32"
    )
    return replace(found, verdict="unclear", cause=cause)


def _in_doubt(found: Compared, doubts: Mapping[str, str]) -> Compared:
    """Where a forward pass may rightly differ, the gradients are another function's."""
    inside = (why for x, why in doubts.items() if not x or f"{found.name}.".startswith(f"{x}."))
    if found.verdict != "suspect" or (why := next(inside, None)) is None:
        return found
    return replace(
        found, verdict="unclear", cause=f"{why}, and that may explain this: {found.cause}"
    )


def _with_differences(found: Compared, differing: Mapping[str, list[Difference]]) -> Compared:
    if found.verdict != "suspect":
        return found
    texts = [x.text for x in differing.get(found.name, [])]
    return replace(found, cause="; ".join([found.cause, *texts]))


def _unused(
    given: Recording,
    new_names: Mapping[str, str],
    recorded: Recording,
    gradients: Mapping[str, Tensor],
    weights: Mapping[str, str],
    labels: Mapping[str, set[str]],
) -> Iterator[str]:
    """The keys under known names that nothing reads."""
    for old, new in new_names.items():
        if new in labels and new in recorded:
            known = {label for call in given[old] for label in call.outputs}
            # A module's first output has no label, and further ones may be the candidate's own.
            yield from (f"{old}:{x}" for x in sorted(known - labels[new]) if not x[0].isdigit())
        elif new not in recorded and weights.get(new) not in gradients:
            yield from [old] * (not any(x.gradients for x in given[old]))


def _hardware(recorded: Recording, of_model: torch.device) -> str:
    """Outputs on the CPU may have been copied there, if the model is on an accelerator."""
    if known := recording.ran_on(recorded):
        return known
    found = hardware_of(x.device for x in outputs_in(recorded))
    return "any" if found == "cpu" and of_model.type != "cpu" else found


def _paired(
    recorded: Recording, shapes: Mapping[str, list[int]]
) -> tuple[dict[str, list[list[Call]]], dict[str, str]]:
    calls, reasons = {}, {}
    for name, sizes in shapes.items():
        if name not in recorded:
            reasons[name] = "the candidate has no output of that name"
        elif found := matching.paired(recorded, name, len(sizes), max(sizes) == 1):
            calls[name] = found
        else:
            reasons[name] = (
                f"the model has {len(sizes)} calls of it, and the candidate {len(recorded[name])}"
            )
    return calls, reasons


def _nothing(unmatched: list[str], reasons: Mapping[str, str]) -> str:
    found = [f"{title(name)}: {why}" for name, why in reasons.items()]
    if unmatched:
        found.insert(0, f"model has no module named {listed(list(unmatched))}; pass names=")
    return f"nothing could be compared. {'. '.join(found[:3]) or 'candidate has no outputs'}"


def _assumptions(
    reference: Reference, platform: Mapping[str, Any], padding: Padding
) -> tuple[str, ...]:
    dtype = as_format(reference.dtype) if reference.dtype else "its dtypes"
    how = " under autocast" * reference.autocast + ", with its weights cast" * bool(
        reference.narrowed
    )
    found = [
        f"The candidate rounds at most as the model does op by op in {dtype}{how}",
        ", ".join(f"{name}={value}" for name, value in platform.items())
        + ": sums and products may add in any order there",
    ]
    for name, real in padding.masks.items():
        found.append(
            f"{int((~real).sum())} of the {real.numel()} positions of {name} are padding, and "
            "may hold anything"
        )
    return tuple(found)
