"""Running the caller's modules without changing them, their arguments or any generator."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tolmodel.checks.models.outputs import tensors_of


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in tensors_of([self.args, self.kwargs]).values() if isinstance(x, Tensor)]

    def copied(self, convert: Callable[[Tensor], Tensor] = lambda x: x) -> "Arguments":
        """For one run, which may write to its tensors and add to its cache."""
        with torch.inference_mode(False), _Copying(convert):
            memo: dict[int, Any] = {}
            args = tuple(_copied(x, memo) for x in self.args)
            return Arguments(args, {name: _copied(x, memo) for name, x in self.kwargs.items()})

    def moved(self, device: torch.device, dtype: torch.dtype | None = None) -> "Arguments":
        return self.copied(lambda x: x.to(device, dtype if x.is_floating_point() else None))


class _Copying(TorchFunctionMode):
    """deepcopy itself refuses a tensor that autograd made."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self._convert(args[0].detach().clone())
        return func(*args, **kwargs or {})


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, nn.Module):
        return value
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # A lock, a stream or a process group: it can only be shared.
        return value


def device_of(module: Any, arguments: Arguments) -> torch.device:
    held = module.parameters() if isinstance(module, nn.Module) else iter(())
    first = next(held, next(iter(arguments.tensors), None))
    return torch.device("cpu") if first is None else first.device


def dtype_of(module: Any, arguments: Arguments) -> torch.dtype | None:
    """That of most weights, or else of the arguments. fp8 only stores; it is not computed in."""
    sizes: Counter[torch.dtype] = Counter()
    for group in (module.parameters() if isinstance(module, nn.Module) else (), arguments.tensors):
        for x in group:
            if nn.parameter.is_lazy(x):
                raise ValueError("a lazy module has no parameters yet; call it once first")
            if x.is_floating_point() and x.element_size() > 1:
                sizes[x.dtype] += x.numel()
        if sizes:
            return sizes.most_common(1)[0][0]
    return None


@contextmanager
def untouched(module: Any, device: torch.device) -> Iterator[None]:
    """On leaving, the generators and the module's attributes, buffers and hooks are as before."""
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    with ExitStack() as undo:
        others = {} if device.type in ("cpu", "meta") else {"device_type": device.type}
        undo.enter_context(torch.random.fork_rng([device] if others else [], **others))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undo.enter_context(torch.no_grad())
        containers: list[tuple[Any, Any]] = []
        undo.callback(_refill, containers)
        for part in parts:
            if isinstance(part, torch.jit.ScriptModule):
                continue
            # Sharding wrappers swap parameters in and out, and keep track of that themselves.
            held = [x for name, x in vars(part).items() if name != "_parameters"]
            for container in (vars(part), *held):
                if isinstance(container, dict):
                    containers.append((container, dict(container)))
                elif isinstance(container, list | set):
                    containers.append((container, list(container)))
        for buffer in module.buffers() if parts else ():
            if type(buffer) is Tensor and not buffer.is_meta:
                undo.callback(_restore, buffer, buffer.to("cpu", copy=True))
        yield


def _refill(containers: list[tuple[Any, Any]]) -> None:
    for container, before in containers:
        if isinstance(container, list):
            container[:] = before
        elif isinstance(container, set):
            container.clear()
            container.update(before)
        else:
            for key in container.keys() - before.keys():
                del container[key]
            for key, value in before.items():
                if key not in container or container[key] is not value:
                    container[key] = value


def _restore(buffer: Tensor, before: Tensor) -> None:
    if buffer.layout == torch.strided and not torch.equal(buffer.cpu(), before):
        buffer.data.copy_(before)
