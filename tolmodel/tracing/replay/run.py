"""One replay of the recorded ops in a wide format, with noise in place of each rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tolmodel.formats import bf16
from tolmodel.platforms.intermediates import LOG2_E_ERROR
from tolmodel.tracing.arrays import host
from tolmodel.tracing.graph import Node, Store, View, defaults, leaves, mapped
from tolmodel.tracing.noise import Noise
from tolmodel.tracing.rules import products, table
from tolmodel.tracing.rules.context import Context

# Same-format sums tie often, which raises the variance from ULP^2 / 12 to at most ULP^2 / 8.
_TIES = math.sqrt(12 / 8)
# x * log2(e) errs by half an ULP, and by the constant's error, on either side.
_EXP2_ULPS = 1 + 2 * LOG2_E_ERROR
_LINEAR = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

Decisions = dict[tuple[Any, ...], Tensor]


@dataclass
class Run:
    """Without `noise` it gives the true result.

    `only` limits the noise to the ops of those labels. Discontinuous ops repeat the `imposed`
    decisions, or else make their own and leave them in `decisions`.
    """

    noise: Noise | None = None
    only: frozenset[str] | None = None
    imposed: Decisions | None = None
    work: torch.dtype = torch.float64
    decisions: Decisions = field(default_factory=dict)
    stalls: dict[str, None] = field(default_factory=dict)
    # The labels of the ops that drew an error.
    noisy: set[str] = field(default_factory=set)
    # Whether it keeps the widened inputs for later runs, and what sees each op's tensors.
    keeps: bool = True
    watch: Callable[[Node, list[Any], list[Any]], None] | None = None
    # What changes each op's arguments before it runs.
    alter: Callable[[Node, dict[str, Any]], None] | None = None
    _values: dict[Store, Tensor] = field(default_factory=dict)
    _unrounded: dict[Store, Tensor] = field(default_factory=dict)
    _place: int = 0

    def read(self, view: View, flat: Tensor | None = None) -> Tensor:
        store = view.store
        if flat is None:
            flat = self._values.get(store)
        if flat is None:
            flat = self._initial(store)
        if view.dtype != store.dtype:
            if view.dtype.to_real() == store.dtype:
                flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
            else:
                flat = self._widen(flat.to(store.dtype).view(view.dtype))
        tensor = flat.as_strided(view.shape, view.stride, view.offset)
        tensor = tensor.conj() if view.conj else tensor
        return tensor._neg_view() if view.neg else tensor

    def outputs(self, views: dict[Any, View]) -> dict[Any, Tensor]:
        """The outputs before their last rounding. This ends the run, and frees its values."""
        found = {
            key: self.read(x, None if x.dtype.is_complex else self._unrounded.get(x.store))
            for key, x in views.items()
        }
        self._values, self._unrounded = {}, {}
        return found

    def unrounded(self, view: View) -> Tensor | None:
        """Its values before their last rounding, if those were kept."""
        return (
            self.read(view, self._unrounded[view.store]) if view.store in self._unrounded else None
        )

    def is_constant(self, view: View) -> bool:
        return view.store.initial is not None and view.store not in self._values

    def zeros(self, view: View | None) -> Tensor:
        assert view is not None
        return self.read(view, self._blank(view.store))

    def step(self, node: Node, product: Tensor | None = None) -> Any:
        """Replay one op. `product` is its result on these inputs, if that is known already."""
        self._place += 1
        for view in node.writes:
            self._own(view)
        noise = self.noise if self.only is None or node.label in self.only else None
        draws = noise.draws if noise else 0
        arguments = {name: self._argument(value) for name, value in node.arguments.items()}
        if "dtype" in defaults(node.op) and node.results[0] and node.results[0].format:
            arguments["dtype"] = self._argument(node.results[0].dtype)
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        if self.alter:
            self.alter(node, arguments)
        if noise:
            self._round_scalars(node, arguments, noise)
        if name := node.rule.decides:
            arguments[name] = self._decided(node, -1, arguments[name], torch.float32)

        rule, named = node.rule, defaults(node.op) | arguments
        if noise and (rule.inner or node.allowances) and node.writes:
            named = {key: mapped(value, Tensor, Tensor.clone) for key, value in named.items()}
        if noise and node.stays_wide:
            arguments |= _rewritten(node, arguments, noise, self.work)
        stressed = bool(noise) and self.imposed is None
        context = Context(
            node, noise, self.zeros, self.stalls, lambda x: self._decided(node, -1, x), stressed
        )
        for name in node.cuts if noise else ():
            context.noise.round(cut := arguments[name].clone(), node.narrow)
            arguments[name] = cut
        for name in rule.factors if noise else ():
            arguments[name] = products.as_read(context, arguments[name], name)
        if rule.compute:
            result = rule.compute(context, named)
        elif noise and noise.draws > draws:
            result = node.op(**arguments)
        else:
            result = self._call(node, arguments) if product is None else product
        found = list(result) if isinstance(result, list | tuple) else [result]
        found = [
            self._write(view, value) if view and value is not None else None
            for view, value in zip(node.results, found, strict=False)
        ]
        if noise and rule.inner:
            rule.inner(context, named, *found)
        for allowance in node.allowances if noise else ():
            allowance(context, named, *found)
        for place, value in enumerate(found):
            if value is not None:
                self._finish(node, place, value, noise)
        if noise and noise.draws > draws:
            self.noisy.add(node.label)
        if self.watch:
            self.watch(node, list(arguments.values()), found)
        for store in node.frees:
            self._values.pop(store, None)
            self._unrounded.pop(store, None)
        return result if not any(node.results) else found

    def _call(self, node: Node, arguments: dict[str, Any]) -> Any:
        """A costly op on inputs that no error reaches gives the same result in every run."""
        size, notes = sum(view.numel for view in node.results if view), node.notes
        fixed = node.rule.kind == "mixing" and not (node.before.roundings or node.writes)
        if not (self.noise and fixed and size <= notes.room):
            return node.op(**arguments)
        if notes.result is None or notes.result[0] != self.work:
            notes.result = self.work, node.op(**arguments)
        return mapped(notes.result[1], Tensor, Tensor.clone)

    def _finish(self, node: Node, place: int, value: Tensor, noise: Noise | None) -> None:
        view, fmt, rule = node.results[place], node.formats[place], node.rule
        assert view is not None
        last = place in node.notes.last
        if noise and fmt and rule.ulps and node.wide == fmt:
            noise.round(value, fmt, node.kernel.device.function_ulps * 2 * rule.ulps)
        if noise and fmt and rule.steps:
            # Relative to its value, an intermediate's ULP is from half to twice the result's.
            noise.round(value, fmt, math.sqrt(2 * rule.steps))
        if fmt and place in node.notes.reused and (noise or fmt.precision < bf16.precision):
            self._unrounded[view.store] = self._values[view.store].clone()
        if fmt and fmt.precision < bf16.precision:
            # A quantiser is part of what the function means, so it is applied as it is.
            if not last:
                value.copy_(self._decided(node, place, value.to(view.dtype), view.dtype))
            return
        if rule.jump and not rule.decides and (len(node.results) == 1 or not view.format):
            continuous = node.name in ("threshold", "hardshrink", "remainder", "fmod", "frac")
            if not continuous:
                value.copy_(self._decided(node, place, value))
        if place in node.notes.reused:
            fmt = fmt and view.format
        if noise and fmt and not last:
            noise.round(value, fmt, _TIES if node.name in ("add", "sub", "rsub") else 1.0)

    def _decided(
        self, node: Node, place: int, value: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        key = (self._place, node.name, place, value.shape)
        if self.imposed is None:
            self.decisions[key] = value.to(dtype or value.dtype, copy=True)
            return value
        return self.imposed.get(key, value).to(value.dtype)

    def _round_scalars(self, node: Node, arguments: dict[str, Any], noise: Noise) -> None:
        for name, shift in table.inexact_scalars(node).items():
            arguments[name] = arguments.get(name, defaults(node.op)[name]) + shift * noise.bias()
        if node.rule.kind != "pointwise" or len(node.reads) < 2:
            return
        for name, view in node.arguments.items():
            # A tensor with no axes is cast to the dtype of those that have some.
            scalar = isinstance(view, View) and not view.shape and view not in node.writes
            if scalar and view.format and not node.narrow.holds(view.format):
                arguments[name] = arguments[name].clone()
                noise.round(arguments[name], node.narrow)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, View):
            return self.read(value)
        if isinstance(value, list):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.dtype):
            if value.is_complex:
                return self.work.to_complex()
            return self.work if value.is_floating_point else value
        return host(value) if isinstance(value, torch.device) else value

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.to(host(tensor.device)).to(self._argument(tensor.dtype))

    def _blank(self, store: Store, make: Callable[..., Tensor] = torch.zeros) -> Tensor:
        return make(store.size, dtype=self._argument(store.dtype), device=host(store.device))

    def _initial(self, store: Store) -> Tensor:
        if store.initial is None:
            return self._values.setdefault(store, self._blank(store))
        if store.widened is not None and store.widened.dtype == self._argument(store.dtype):
            return store.widened
        widened = self._widen(store.initial)
        if self.keeps:
            store.widened = widened
        elif widened is not store.initial:
            self._values[store] = widened
        return widened

    def _own(self, view: View) -> None:
        """Before a write: the initial values serve every run, and `out=` may have grown a store."""
        store = view.store
        if view.dtype.to_real() != store.dtype:
            raise ValueError("fn writes to a tensor through a view of another dtype; copy it first")
        flat = self._values[store] if store in self._values else self._initial(store).clone()
        self._values[store] = flat if len(flat) >= store.size else flat.clone().resize_(store.size)
        self._unrounded.pop(store, None)

    def _write(self, view: View, value: Tensor) -> Tensor:
        """Put a result where the real one lies, without a copy if it is laid out alike."""
        store = view.store
        if store not in self._values:
            alike = value.stride() == view.stride and value.shape == view.shape and not view.offset
            whole = value.numel() == store.size and not value.storage_offset()
            if (
                alike
                and whole
                and value.dtype == self._argument(store.dtype)
                and not value._is_view()
            ):
                self._values[store] = value.as_strided((store.size,), (1,))
                return value
            # Zeros are needed only where the result leaves gaps.
            fills = view.numel == store.size and 0 not in view.stride
            self._values[store] = self._blank(store, torch.empty if fills else torch.zeros)
        target = self.read(view)
        if target.data_ptr() != value.data_ptr() and target.numel():
            target.copy_(value)
        return target


def step_together(runs: list[Run], node: Node) -> None:
    """One op in several runs. A product with a constant reads that once for all of them."""
    each: Sequence[Tensor | None] = [None] * len(runs)
    if (
        len(runs) > 1
        and node.op in _LINEAR
        and node.before.roundings
        and not (products.cut_to(node) or node.cuts)
    ):
        rows = node.rule.factors[0]
        others = {name: x for name, x in node.arguments.items() if name != rows}
        bias_fits = "self" not in others or len(others["self"].shape) < 2
        if bias_fits and all(map(runs[0].is_constant, leaves(list(others.values()), View))):
            stacked = torch.cat([run.read(node.arguments[rows]) for run in runs])
            constants = {name: runs[0]._argument(x) for name, x in others.items()}
            each = node.op(**constants, **{rows: stacked}).tensor_split(len(runs))
    for run, product in zip(runs, each, strict=True):
        run.step(node, product)


def _rewritten(
    node: Node, arguments: dict[str, Any], noise: Noise, work: torch.dtype
) -> dict[str, Tensor]:
    """The operand as it acts in x * (1 / y), or in exp2(x * log2(e)) off the CPU."""
    name = node.rule.divisor or (node.kernel.device.gpu and node.rule.exponent)
    if not name:
        return {}
    x = arguments[name].to(work)
    if node.rule.divisor:
        noise.round(moved := x.reciprocal(), node.wide)
        moved.reciprocal_()
    else:
        noise.round(moved := x * math.log2(math.e), node.wide, _EXP2_ULPS)
        moved *= math.log(2)
    # An op that works in place must find its operand where it was.
    return {name: x.copy_(moved) if node.arguments[name] in node.writes else moved}
