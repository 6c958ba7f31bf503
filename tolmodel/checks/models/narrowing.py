"""How to run a wider model so that it rounds as coarsely as the candidate does."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tolmodel.checks.models import layouts
from tolmodel.checks.models.outputs import device_of, dtype_of, is_dense, is_quantized, labelled
from tolmodel.checks.models.recording import PassingOn, Recording, hookable, outputs_in
from tolmodel.checks.models.reference import Reference, in_either_dtype
from tolmodel.tracing.record.isolation import Arguments


def reference_like(
    candidate: Any, recorded: Recording, model: nn.Module, arguments: Arguments
) -> Reference:
    device, own = device_of(model, arguments), dtype_of(model, arguments)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return Reference(model, device, torch.get_autocast_dtype(device.type), autocast=True)
    usual = _usual_dtype(recorded, model)
    if own is None or usual is None or torch.finfo(usual).eps <= torch.finfo(own).eps:
        return Reference(model, device, own)
    narrow = Reference(model, device, usual)
    held = {k: x for k, x in (*model.named_parameters(), *model.named_buffers()) if x.dtype == own}
    # A buffer outside the state, such as rotary frequencies, stays wide if the candidate's does.
    state = model.state_dict(keep_vars=True)
    outside = {name: x for name, x in held.items() if name not in state}
    inside = {name: x for name, x in held.items() if name in state}

    if isinstance(candidate, nn.Module):
        if own == torch.float32 and dtype_of(candidate, arguments) != usual:
            return replace(narrow, autocast=True)
        cast = [name for name, x in candidate.named_buffers() if x.dtype == usual]
        buffers = {name: x for name, x in outside.items() if any(y.endswith(name) for y in cast)}
        return replace(narrow, narrowed=_cast(inside | buffers, usual))

    # A recording does not say how it was narrowed, so each way is tried.
    weights = _cast(inside, usual)
    ways = [replace(narrow, narrowed=weights)]
    if outside:
        ways.append(replace(narrow, narrowed=weights | _cast(outside, usual), rounded=(*outside,)))
    if own == torch.float32:
        ways.append(replace(narrow, autocast=True))
    return _best_fit(ways, recorded, arguments)


def _usual_dtype(recorded: Recording, model: nn.Module) -> torch.dtype | None:
    """Autocast narrows every product, though most other outputs may stay wide."""
    products = {
        name: recorded.get(name, []) for name, x in hookable(model).items() if _multiplies(x)
    }
    kinds = _commonest(outputs_in(recorded)) + _commonest(outputs_in(products))
    return max(kinds, key=lambda x: torch.finfo(x).eps, default=None)


def _multiplies(module: nn.Module) -> bool:
    matrices = any(x.ndim > 1 for x in module.parameters(recurse=False))
    return matrices and not isinstance(module, nn.Embedding)


def _commonest(outputs: Iterator[Tensor]) -> list[torch.dtype]:
    """fp8 only stores; it is not computed in."""
    seen = Counter(x.dtype for x in outputs if x.is_floating_point() and x.itemsize > 1)
    return [x for x, _ in seen.most_common(1)]


def _cast(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        name: (x.detach().dequantize() if is_quantized(x) else x.detach()).to(dtype)
        for name, x in tensors.items()
    }


def _best_fit(ways: list[Reference], recorded: Recording, arguments: Arguments) -> Reference:
    """The first, unless a later one plainly fits the recording better."""
    best, *others = ways
    if not others:
        return best
    least = _misfit(best, recorded, arguments)
    for way in others:
        if (misfit := _misfit(way, recorded, arguments)).is_less(least):
            best, least = way, misfit
    return best


def _misfit(way: Reference, recorded: Recording, arguments: Arguments) -> "_Misfit":
    def run(given: Arguments) -> _Misfit:
        found = _Misfit()
        with PassingOn():
            way.run(given, after=partial(found.note, recorded))
        return found

    try:
        return in_either_dtype(run, arguments, way.device, way.dtype)[0]
    except RuntimeError:  # The model does not run with this mix of dtypes.
        return _Misfit(math.inf)


@dataclass
class _Misfit:
    """How many of a run's outputs have another dtype than the recorded ones, and how far from
    those each lies, in the order of the run."""

    dtypes: float = 0
    distances: dict[tuple[str, str], float] = field(default_factory=dict)

    def note(self, recorded: Recording, name: str, module: Any, args: Any, output: Any) -> None:
        for label, own in labelled(output).items():
            pieces = [x.outputs[label] for x in recorded.get(name, []) if label in x.outputs]
            if not (pieces and is_dense(own) and own.is_floating_point() and own.numel()):
                continue
            self.dtypes += own.dtype != pieces[0].dtype
            if (theirs := layouts.fitted(pieces, own, None)) is not None:
                apart = (theirs.float() - own.float()).nan_to_num_(0, 0, 0).norm()
                self.distances.setdefault((name, label), float(apart))

    def is_less(self, other: "_Misfit") -> bool:
        """By dtypes, or else at the first output where the two runs differ. Rounding alone leaves
        both about equally far from the recording, so this one must be under half as far."""
        if self.dtypes != other.dtypes:
            return self.dtypes < other.dtypes
        pairs = ((x, other.distances.get(key, x)) for key, x in self.distances.items())
        return next((x < y / 2 for x, y in pairs if x != y), False)
