"""One run of a module, with a copy of what each of its modules returns.

As a flat mapping, a module's first output has the module's name. Later calls add "#1", "#2", and
further outputs add ":" and their path. ":input" is a first argument that no module returned.
"__hardware__" spells, in bytes, where a run was made that was not on a CPU. `taps` has the labels
of gradients; a parameter's stands under that parameter's name.
"""

import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tolmodel.checks.models import taps
from tolmodel.checks.models.outputs import first_input, is_dense, labelled
from tolmodel.checks.models.spill import Spill
from tolmodel.platforms.names import as_hardware, hardware_of
from tolmodel.tracing.record.isolation import Arguments, isolated, restored

# What torch.compile, FSDP and activation checkpointing put into a module's name.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_KEY = re.compile(r"(.*?)(?:#(\d+))?(?::([^:]+))?", re.DOTALL)
INPUT = "input"
HARDWARE = "__hardware__"
_NO_GRADIENT = torch.zeros((), device="cpu")


@dataclass
class Call:
    """`ranks` partial sums, each rounded, were added up to give the output."""

    outputs: dict[str, Tensor]
    input: Tensor | None = None
    # Whether the input is a tensor that stands elsewhere in the recording, or an argument.
    repeats: bool = False
    ranks: int = 1
    # A user's list: the outputs of one call, or one output for each of several calls.
    listed: bool = False
    # The root of the ranks' summed squares: far above the output where their partial sums cancel.
    partials: Tensor | None = None
    # Where it ran, if that is known. Its tensors may since have moved to the CPU.
    hardware: str | None = None
    # By label. One that never arrived is a zero with no axes.
    gradients: dict[str, Tensor] = field(default_factory=dict)


Recording = dict[str, list[Call]]


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def modules_of(module: Any) -> dict[str, nn.Module]:
    """By plain name. Of a wrapper and what it wraps, the outer one."""
    found: dict[str, nn.Module] = {}
    for name, part in module.named_modules() if isinstance(module, nn.Module) else ():
        found.setdefault(plain_name(name), part)
    return found


def hookable(module: Any) -> dict[str, nn.Module]:
    parts = modules_of(module).items()
    return {name: x for name, x in parts if name and not isinstance(x, torch.jit.ScriptModule)}


@contextmanager
def untouched(module: Any, arguments: Arguments) -> Iterator[None]:
    modules = [x for x in (module, *arguments.modules) if isinstance(x, nn.Module)]
    buffers = (x for one in modules for x in one.buffers())
    with isolated(modules), restored(buffers, "cpu"), torch.no_grad():
        yield


def run(
    module: Callable[..., Any], seed: taps.Seed | None, arguments: Arguments, spill: Spill | None
) -> Recording:
    """The arguments are the run's to change. With `seed`, there is a backward pass too."""
    hooks = _Hooks(arguments, taps.Taps(module) if seed else None, spill)
    mode = torch.inference_mode(False) if seed else nullcontext()
    with mode, untouched(module, arguments), ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(bool(seed)))
        for name, part in hookable(module).items():
            before = partial(hooks.before, name)
            stack.enter_context(
                part.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            stack.enter_context(part.register_forward_hook(partial(hooks.after, name)))
            if any(map(_is_sharded, part.parameters(recurse=False))):
                stack.enter_context(part.register_forward_hook(hooks.note_shards, prepend=True))
        args, kwargs = arguments.args, arguments.kwargs
        if seed:
            taps.require_gradients(module, arguments)
            torch.clear_autocast_cache()  # A cast from a run without autograd has no gradient.
        args, kwargs = hooks.before("", module, args, kwargs) or (args, kwargs)
        with _compiling_afresh(module):
            output = module(*args, **kwargs)
        if (tapped := hooks.after("", module, (), output)) is not None:
            output = tapped
        if seed:
            hooks.backward(module, seed(output))
    recording: Recording = {}
    hardware = hardware_of(hooks.devices)
    for name, call in hooks.calls:
        call.hardware = hardware
        call.outputs = {key: x.cpu().contiguous() for key, x in call.outputs.items()}
        if call.outputs or taps.PARAMETER in call.gradients:
            recording.setdefault(name, []).append(call)
    return recording


class _Hooks:
    """torch.compile traces these too. They then only clone, so that the graph stays whole."""

    def __init__(
        self, arguments: Arguments, tapping: taps.Taps | None, spill: Spill | None
    ) -> None:
        self._taps, self._spill = tapping, spill
        self._entered: list[tuple[taps.Entry | None, dict[str, Tensor]]] = []
        # Calls that ran without autograd, which a reentrant checkpoint repeats with it; and
        # whether the backward pass has begun.
        self._untapped: dict[str, list[Call]] = {}
        self._repeating = False
        self.calls: list[tuple[str, Call]] = []
        self.inputs: list[tuple[Tensor | None, bool]] = []
        self._copies: dict[int, tuple[Any, Tensor]] = {}
        self.devices: dict[torch.device, None] = {}
        self._shards: Any = None
        for x in arguments.tensors:
            self._copy(x)

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self.inputs.append((None, False))
            return None
        if self._repeating and not self._untapped.get(name):
            return None
        x = first_input(args, kwargs) if name else None
        self.inputs.append((None, False) if x is None else self._copy(x))
        if not self._taps:
            return None
        entry, gradients = None, dict[str, Tensor]()
        if torch.is_grad_enabled():
            entry = self._taps.enter(module, args, kwargs, partial(self._watch, gradients))
        self._entered.append((entry, gradients))
        return entry and (entry.args, entry.kwargs)

    def backward(self, module: Any, seeds: list[tuple[Tensor, Tensor]]) -> None:
        self._repeating = True
        named = (
            module.named_parameters(remove_duplicate=False) if isinstance(module, nn.Module) else ()
        )
        parameters = {plain_name(name): x for name, x in named if x.requires_grad}
        with taps.fresh_gradients([x for x, _ in seeds], parameters.values()):
            taps.backward(seeds)
            for name, x in parameters.items():
                found = _NO_GRADIENT if x.grad is None else self._copy(x.grad, own=True)[0]
                if found is not None:
                    self.calls.append((name, Call({}, gradients={taps.PARAMETER: found})))

    def _watch(self, gradients: dict[str, Tensor], label: str, tap: Tensor, of: Tensor) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None and (copy := self._copy(gradient)[0]) is not None:
                gradients[label] = copy

        gradients[label] = _NO_GRADIENT
        tap.register_hook(keep)
        if (known := self._copies.get(id(of))) and known[0]() is of:
            self._copies[id(tap)] = weakref.ref(tap), known[1]

    def note_shards(self, module: Any, args: Any, output: Any) -> None:
        """Tensor parallelism's own hook comes next, and returns a bare shard."""
        self._shards = output if _is_sharded(output) else None

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            self.calls.append((name, self._call(output)))
            return None
        if self._repeating and not self._untapped.get(name):
            return None
        call = self._call(output)
        if self._repeating:
            # Checkpoints are repeated last to first, but each one's own calls in their order.
            waiting = self._untapped[name]
            same = [i for i, x in enumerate(waiting) if _same(x.outputs, call.outputs)]
            call = waiting.pop(same[-1] if same else -1)
        else:
            self.calls.append((name, call))
        if not self._taps:
            return None
        entry, call.gradients = self._entered.pop()
        if entry is None:
            self._untapped.setdefault(name, []).extend([call] * (not self._repeating))
            return None
        return self._taps.leave(entry, output, partial(self._watch, call.gradients))

    def _call(self, output: Any) -> Call:
        (first, repeats), ranks, partials = self.inputs.pop(), 1, None
        if self._shards is not None:
            whole, self._shards = self._shards, None
            for axis, placement in enumerate(whole.placements):
                ranks *= whole.device_mesh.size(axis) if placement.is_partial() else 1
            if ranks > 1:
                squares = whole.to_local().float().square()
                summed = type(whole).from_local(squares, whole.device_mesh, whole.placements)
                partials = summed.full_tensor().sqrt().cpu()
            output = _as_shard_of(whole, output)
        outputs = {}
        for label, x in labelled(output).items():
            if isinstance(x, Tensor) and (copy := self._copy(x)[0]) is not None:
                outputs[label] = copy
                self.devices[x.device] = None
        return Call(outputs, first, repeats, ranks, partials=partials)

    def _copy(self, x: Tensor, own: bool = False) -> tuple[Tensor | None, bool]:
        """A copy, since later ops may work in place; and whether it had been made before."""
        whole = x.full_tensor() if _is_sharded(x) else x  # type: ignore[attr-defined]
        if torch.compiler.is_compiling():
            return whole.detach().clone(), False
        whole = whole.detach().to_dense() if whole.is_sparse else whole
        if whole.is_nested:
            whole = torch.nested.to_padded_tensor(whole, 0.0)
        if not is_dense(whole := whole.dequantize() if whole.is_quantized else whole):
            return None, False
        copy = whole.detach().to("cpu", memory_format=torch.contiguous_format, copy=not own)
        seen, earlier = self._copies.get(id(x), (lambda: None, copy))
        if seen() is x and torch.equal(earlier, copy):
            return earlier, True
        copy = self._spill.kept(copy.contiguous()) if self._spill else copy
        self._copies[id(x)] = weakref.ref(x), copy
        return copy, False


def _same(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return one.keys() == other.keys() and all(torch.equal(x, other[key]) for key, x in one.items())


def _is_sharded(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def _as_shard_of(whole: Any, output: Any) -> Any:
    bare = isinstance(output, Tensor) and not _is_sharded(output)
    if not (bare and output.shape == whole.to_local().shape != whole.shape):
        return output
    return type(whole).from_local(
        output, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
    )


class PassingOn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


@contextmanager
def _compiling_afresh(module: Any) -> Iterator[None]:
    """torch.compile does not notice hooks come and go, but it does notice a function mode.

    So the graphs that it has are not used without our hooks, nor ours by the caller later.
    """
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    compiled = any(
        hasattr(x, "_orig_mod")
        or getattr(x, "_compiled_call_impl", None)
        or hasattr(x.forward, "_torchdynamo_orig_callable")
        for x in parts
        if not isinstance(x, torch.jit.ScriptModule)
    )
    if not compiled:
        yield
        return
    config = sys.modules["torch._dynamo"].config
    # Past its limit of graphs for one function, it would run the candidate eagerly.
    limits = {"cache_size_limit": 2**20, "accumulated_cache_size_limit": 2**20}
    with config.patch(skip_nnmodule_hook_guards=False, **limits), PassingOn():
        yield


def outputs_in(recording: Recording) -> Iterator[Tensor]:
    return (x for calls in recording.values() for call in calls for x in call.outputs.values())


def ran_on(recording: Recording) -> str | None:
    return next((x.hardware for calls in recording.values() for x in calls if x.hardware), None)


def flattened(recording: Recording) -> dict[str, Tensor]:
    """No two tensors share memory, which safetensors would refuse."""
    flat, seen = {}, set()
    for name, calls in recording.items():
        for number, call in enumerate(calls):
            own = {} if call.input is None or call.repeats else {INPUT: call.input}
            for label, x in (own | call.outputs | call.gradients).items():
                key = name + f"#{number}" * bool(number) + f":{label}" * bool(label)
                flat[key] = x.clone() if id(x) in seen or x is _NO_GRADIENT else x.contiguous()
                seen.add(id(x))
    if (hardware := ran_on(recording)) not in (None, "cpu"):
        flat[HARDWARE] = torch.tensor([*str(hardware).encode()], dtype=torch.uint8, device="cpu")
    return flat


def parsed(mapping: Mapping[Any, Any], whole_names: Collection[str]) -> Recording:
    """From `flattened`, or from names and outputs as a user's own hooks or runtime gave them."""
    numbered: dict[str, dict[int, Call]] = {}
    mapping = dict(mapping)
    spelled = mapping.pop(HARDWARE, None)
    hardware = None if spelled is None else as_hardware(bytes(spelled.tolist()).decode(), HARDWARE)
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise TypeError(f"candidate's keys must be module names; got {key!r:.60}")
        match = _KEY.fullmatch(key)
        name, number, label = (key, 0, "") if key in whole_names or not match else match.groups("")
        arrays = {path: _as_tensor(x) for path, x in labelled(value).items()}
        if not arrays:
            numbered.setdefault(plain_name(name), {}).setdefault(int(number or 0), Call({}))
            continue
        call = numbered.setdefault(plain_name(name), {}).setdefault(int(number or 0), Call({}))
        call.hardware = hardware
        if label == INPUT:
            call.input = arrays[""]
        elif taps.is_label(label):
            call.gradients[label] = arrays[""]
        else:
            call.outputs |= {label: arrays[""]} if label else arrays
            call.listed = isinstance(value, list)
    return {
        name: [calls.get(number, Call({})) for number in range(max(calls) + 1)]
        for name, calls in numbered.items()
    }


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x.full_tensor() if _is_sharded(x) else x.detach()  # type: ignore[attr-defined]
    x = np.asarray(x)
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.astype(np.float32)).bfloat16()
    # torch takes neither read-only memory nor ml_dtypes' fp8.
    return torch.from_numpy(x.astype(np.float32 if "float8" in x.dtype.name else x.dtype))
