"""The model, run as the candidate was: in its dtype, and with hooks on every module."""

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

from tolmodel.checks.models.choices import Choices, Choosing
from tolmodel.checks.models.outputs import (
    is_quantized,
    tensors_of,
)
from tolmodel.checks.models.recording import (
    PassingOn,
    hookable,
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
