"""The model, run as the candidate was: in its dtype, and with hooks on every module."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from tolmodel.checks.models import layouts
from tolmodel.checks.models.choices import Choices, Choosing
from tolmodel.checks.models.outputs import (
    device_of,
    dtype_of,
    is_dense,
    is_quantized,
    labelled,
    tensors_of,
)
from tolmodel.checks.models.recording import (
    PassingOn,
    Recording,
    hookable,
    outputs_in,
    plain_name,
    untouched,
)
from tolmodel.tracing.record.isolation import Arguments, alias, eagerly

Result = TypeVar("Result")
Hook = Callable[..., Any]


def in_either_dtype(
    run: Callable[[Arguments], Result],
    arguments: Arguments,
    device: torch.device,
    dtype: torch.dtype | None,
) -> tuple[Result, Arguments]:
    """Run on the arguments as given. If they do not suit the module, on its device and dtype."""
    try:
        return run(arguments.copied()), arguments
    except RuntimeError:
        if all(x.device == device for x in arguments.tensors):
            if all(x.dtype == dtype for x in arguments.tensors if x.is_floating_point()):
                raise
            moved = _moved(arguments, device, dtype)
            return run(moved.copied()), moved
    return in_either_dtype(run, _moved(arguments, device), device, dtype)


def _moved(given: Arguments, device: torch.device, dtype: torch.dtype | None = None) -> Arguments:
    return given.copied(lambda x: x.detach().to(device, dtype if x.is_floating_point() else None))


@dataclass
class Reference:
    """The model, made to round as coarsely as the candidate does."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype | None
    # Tensors that stand in for the model's own, and whether it runs under autocast.
    narrowed: dict[str, Tensor] = field(default_factory=dict)
    autocast: bool = False
    # The buffers outside its state that a recording shows to be cast.
    rounded: tuple[str, ...] = ()

    @classmethod
    def like(
        cls, candidate: Any, recorded: Recording, model: nn.Module, arguments: Arguments
    ) -> "Reference":
        device, own = device_of(model, arguments), dtype_of(model, arguments)
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            return cls(model, device, torch.get_autocast_dtype(device.type), autocast=True)
        # Autocast narrows every product, though most other outputs may stay wide.
        products = {
            name: recorded.get(name, []) for name, x in hookable(model).items() if _multiplies(x)
        }
        kinds = _commonest(outputs_in(recorded)) + _commonest(outputs_in(products))
        usual = max(kinds, key=lambda x: torch.finfo(x).eps, default=None)
        if own is None or usual is None or torch.finfo(usual).eps <= torch.finfo(own).eps:
            return cls(model, device, own)
        mixed = cls(model, device, usual, autocast=True) if own == torch.float32 else None
        if mixed and isinstance(candidate, nn.Module) and dtype_of(candidate, arguments) != usual:
            return mixed
        every = {
            name: (x.detach().dequantize() if is_quantized(x) else x.detach()).to(usual)
            for name, x in (*model.named_parameters(), *model.named_buffers())
            if x.dtype == own
        }
        # A buffer outside the state, such as rotary frequencies, stays wide if the candidate's
        # does.
        state = model.state_dict(keep_vars=True)
        wide = outside = tuple(name for name in every if name not in state)
        if isinstance(candidate, nn.Module):
            cast = [name for name, x in candidate.named_buffers() if x.dtype == usual]
            wide = tuple(name for name in outside if not any(y.endswith(name) for y in cast))
        loaded = cls(model, device, usual, {k: x for k, x in every.items() if k not in wide})
        if isinstance(candidate, nn.Module):
            return loaded
        # A recording does not say how it was narrowed, so each way is tried.
        others = [cls(model, device, usual, every, rounded=outside) if outside else None, mixed]
        best, least = loaded, loaded._misfit(recorded, arguments)
        for way in filter(None, others):
            if (misfit := way._misfit(recorded, arguments)).is_less(least):
                best, least = way, misfit
        return best

    def _misfit(self, recorded: Recording, arguments: Arguments) -> "_Misfit":
        def run(given: Arguments) -> _Misfit:
            found = _Misfit()
            with PassingOn():
                self.run(given, after=partial(found.note, recorded))
            return found

        try:
            return in_either_dtype(run, arguments, self.device, self.dtype)[0]
        except RuntimeError:  # The model does not run with this mix of dtypes.
            return _Misfit(math.inf)

    def survey(self, arguments: Arguments) -> dict[str, list[int]]:
        """How many tensors each call of each module returns."""
        found: dict[str, list[int]] = {}

        def note(name: str, module: Any, args: Any, output: Any) -> None:
            found.setdefault(name, []).append(len(tensors_of(output)))

        # Under a function mode, as in the walk, torch's transformer layers call their modules.
        with PassingOn():
            self.run(arguments, after=note, within=Choosing(Choices({}, 0)))
        return found

    def run(
        self,
        arguments: Arguments,
        before: Hook = lambda *_: None,
        after: Hook = lambda *_: None,
        within: AbstractContextManager[Any] | None = None,
        backward: Callable[[Any, dict[str, Tensor]], None] | None = None,
        trained: Collection[str] = (),
    ) -> Any:
        """`backward` gets the output and the parameters, of which the `trained` need gradients."""
        args, kwargs = arguments.args, dict(arguments.kwargs)
        with torch.inference_mode(False), untouched(self.model, arguments), ExitStack() as stack:
            parameters = self._swap_weights(trained if backward else None)
            for name, part in hookable(self.model).items():
                hook = partial(before, name)
                stack.enter_context(
                    part.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                )
                stack.enter_context(part.register_forward_hook(partial(after, name)))
            stack.enter_context(eagerly())
            if self.autocast:
                # A cached cast would reach the replay already rounded.
                stack.enter_context(
                    torch.autocast(self.device.type, self.dtype, cache_enabled=False)
                )
            if backward:
                stack.enter_context(torch.enable_grad())
                stack.enter_context(_without_checkpoints())
            stack.enter_context(within or nullcontext())
            args, kwargs = before("", self.model, args, kwargs) or (args, kwargs)
            output = self.model(*args, **kwargs)
            if (changed := after("", self.model, args, output)) is not None:
                output = changed
            if backward:
                backward(output, parameters)
            return output

    def _swap_weights(self, trained: Collection[str] | None) -> dict[str, Tensor]:
        """Until `untouched` ends. For a backward pass each parameter is a new leaf, so that the
        model's own `.grad` and optimizer hooks are left alone."""
        new: dict[int, Tensor] = {}
        for name, x in (*self.model.named_parameters(), *self.model.named_buffers()):
            values = x.detach().dequantize() if is_quantized(x) else x
            values = self.narrowed.get(name, values)
            if isinstance(x, nn.Parameter) and (trained is not None or values is not x):
                wanted = plain_name(name) in (trained or ()) and values.is_floating_point()
                values = nn.Parameter(alias(values), requires_grad=wanted)
                for hook in (x._backward_hooks or {}).values() if wanted else ():
                    values.register_hook(hook)
            if values is not x:
                new[id(x)] = values
        for part in self.model.modules() if new else ():
            for held in (part._parameters, part._buffers):
                for name, y in list(held.items()):
                    if id(y) in new:
                        held[name] = new[id(y)]  # type: ignore[assignment]
        return {plain_name(name): x for name, x in self.model.named_parameters()}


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
        """By dtypes, or else at the first output where the two runs part. Two runs that round
        differently are about as far from a third, so there it takes half the distance."""
        if self.dtypes != other.dtypes:
            return self.dtypes < other.dtypes
        pairs = ((x, other.distances.get(key, x)) for key, x in self.distances.items())
        return next((x < y / 2 for x, y in pairs if x != y), False)


def _multiplies(module: nn.Module) -> bool:
    matrices = any(x.ndim > 1 for x in module.parameters(recurse=False))
    return matrices and not isinstance(module, nn.Embedding)


def _commonest(outputs: Iterator[Tensor]) -> list[torch.dtype]:
    """fp8 only stores; it is not computed in."""
    seen = Counter(x.dtype for x in outputs if x.is_floating_point() and x.itemsize > 1)
    return [x for x, _ in seen.most_common(1)]


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    """A second forward pass would not have the planted tensors, and gives nothing new."""
    direct = SimpleNamespace(apply=lambda function, preserve, *args: function(*args))
    with (
        patch.object(checkpoint, "CheckpointFunction", direct),
        patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _one_step),
    ):
        yield


def _one_step(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield
