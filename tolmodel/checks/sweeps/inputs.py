"""From a case to the arguments of `check`, and to the lines that build the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.checks.kernels import exemptions
from tolmodel.checks.kernels.running import Observed, Returned
from tolmodel.checks.sweeps import hostile
from tolmodel.checks.sweeps.planning import Planned
from tolmodel.checks.sweeps.variations import HISTORY, LAYOUT, VARIATIONS, Case, Step, spelled
from tolmodel.tracing.dispatch import is_jax
from tolmodel.tracing.record.copies import is_plain, same_bits
from tolmodel.tracing.record.guard import Guard
from tolmodel.tracing.record.isolation import Arguments, title
from tolmodel.tracing.record.trees import Leaf, leaves_of, replaced

# An additive mask hides with -1e4 or less. bfloat16 rounds that to this.
_HIDDEN = -9984
# Normal values reach about 4 times their RMS, and this leaves as much again for their sums.
_HEADROOM = 16
# The options of `check` that may hold tensors or functions.
UNPRINTED = "kwargs", "grad_outputs", "ignore", "like"


@dataclass(frozen=True)
class Inputs:
    """The arguments of one check. `tree` has "args", "kwargs", "grad_outputs" and "other"."""

    tree: Mapping[str, Any]
    lines: tuple[str, ...] = ()

    @property
    def given(self) -> Arguments:
        made, kwargs = self.tree["args"], self.tree["kwargs"]
        return Arguments((), kwargs | made) if type(made) is dict else Arguments((*made,), kwargs)

    @property
    def grad_outputs(self) -> Any:
        return self.tree.get("grad_outputs")

    @property
    def arrays(self) -> dict[str, Leaf]:
        """By the names that the reproducing lines have for them."""
        return {
            f"{part}{x.name}": x._replace(path=(part, *x.path))
            for part, tree in self.tree.items()
            for x in leaves_of(tree)
            if is_plain(x.value) or (not isinstance(x.value, Tensor) and _is_array(x.value))
        }

    def having(self, part: str, value: Any, code: str) -> "Inputs":
        return Inputs({**self.tree, part: value}, (*self.lines, f"{part} = {code}"))

    def with_history(self, case: Case, kernel: Any) -> Any:
        other = [self.tree["other"]] if "other" in self.tree else []
        return case.steps[0].variation.change(kernel, *other)

    def changed(self, step: Step) -> "Inputs":
        """A tensor that is passed twice stays one tensor."""
        arrays, change = self.arrays, step.variation.change
        if step.target not in arrays:  # Under other flags there may be no such argument.
            return self
        old = arrays[step.target].value
        places = {name: x.path for name, x in arrays.items() if x.value is old}
        tree = replaced(self.tree, dict.fromkeys(places.values(), change(old, *step.amount)))
        call = f"hostile.{change.__name__}({', '.join([step.target, *map(repr, step.amount)])})"
        if all(len(x) == 2 for x in places.values()):
            return Inputs(tree, (*self.lines, " = ".join([*places, call])))
        # It may lie in a tuple, which cannot be assigned to.
        lines = [
            f"x = {call}",
            *(f"{x[0]} = replaced({x[0]}, {{{x[1:]}: x}})" for x in places.values()),
        ]
        return Inputs(tree, (*self.lines, *lines))


@dataclass
class Subject:
    """What is swept. `options` are those of `check`."""

    kernel: Any
    fn: Any
    make: Any
    keep: Any
    options: Mapping[str, Any]
    # The floating-point arguments that were taken for masks.
    masks: set[str] = field(default_factory=set)
    # What `make` gave for the present case and for those that failed. It may have a generator of
    # its own, and then never give that again.
    _draws: dict[str, Any] = field(default_factory=dict)
    _failed: set[str] = field(default_factory=set)

    @property
    def gradients(self) -> bool:
        return bool(self.options.get("gradients")) or self.options.get("grad_outputs") is not None

    def option(self, name: str, inputs: Inputs) -> Any:
        """One that depends on the sizes is given as a function of the arguments."""
        value, given = self.options.get(name), inputs.given
        return value(*given.args, **given.kwargs) if callable(value) else value

    def made(self, case: Case) -> Inputs:
        start = Inputs({"kwargs": dict(self.options.get("kwargs") or {})})
        return start.having("args", *self._drawn(case, case.seed))

    def _drawn(self, case: Case, seed: int) -> tuple[Any, str]:
        if not callable(self.make):
            return hostile.draw(lambda: self.make, seed), "hostile.draw(lambda: make, 0)"
        if (code := _call(case, seed)) not in self._draws:
            self._draws[code] = hostile.draw(self.make, seed, **case.sizes)
        return self._draws[code], code

    def forget(self, but: Case | None) -> None:
        """Free the drawn arguments, except for this failing case's and the earlier ones'."""
        self._failed |= {_call(but, but.seed)} if but else set()
        self._draws = {code: x for code, x in self._draws.items() if code in self._failed}

    def repeats(self, case: Case) -> bool:
        """Whether `make` gives the same arguments for that seed again."""
        sides = (x.made(case).arrays.values() for x in (self, replace(self, _draws={})))
        tensors = ([hostile.tensor_of(x.value) for x in side] for side in sides)
        return all(map(same_bits, *tensors))

    def build(self, case: Case) -> Inputs:
        inputs = self.made(case)
        if any(x.target.startswith("grad_outputs") for x in case.steps):
            inputs = self._with_gradients(inputs, self.reference(inputs))
        if case.kind != HISTORY:
            for step in case.steps:
                inputs = inputs.changed(step)
        elif case.name != "again":
            inputs = self._with_others(case, inputs)
        return inputs

    def _with_gradients(self, inputs: Inputs, reference: Returned) -> Inputs:
        options = ", **options" * any(self.options.get(x) is not None for x in UNPRINTED)
        code = f"incoming(fn, args{options})"
        return inputs.having("grad_outputs", list(reference.grad_outputs), code)

    def _with_others(self, case: Case, inputs: Inputs) -> Inputs:
        """Another draw. `make` may always return the same, so the free values are halved too."""
        free = [x for x in self._targets(inputs, "scale") if x.startswith("args")]
        other, code = self._drawn(case, case.seed + 1)
        inputs = inputs.having("other", other, code)
        for name in free:
            step = Step("scale", name.replace("args", "other", 1), (0.5,))
            alone = Inputs({"other": inputs.tree["other"]}, inputs.lines).changed(step)
            inputs = Inputs({**inputs.tree, **alone.tree}, alone.lines)
        return inputs

    def program(self, inputs: Inputs, *, backward: bool = True) -> Any:
        kind: Any = Observed
        if is_jax(*(call := (self.fn, inputs.given.args, inputs.given.kwargs))):
            from tolmodel.checks.kernels.running_jax import ObservedInJax as kind
        upstream = inputs.grad_outputs or self.option("grad_outputs", inputs)
        program = kind.of(*call, self.gradients and backward, upstream)
        return replace(program, ignore=self.option("ignore", inputs))

    def reference(self, inputs: Inputs, *, backward: bool = True) -> Returned:
        """What `fn` gives in the dtypes under test."""
        if not isinstance(program := self.program(inputs, backward=backward), Observed):
            return program.run(self.fn)
        found = program.run(None, guard := Guard())
        return replace(found, tensors={key: guard.current(x) for key, x in found.tensors.items()})

    def case_for(self, planned: Planned) -> Case:
        """The first turn changes every tensor that it may, and each later turn one of them."""
        case, name = Case(planned.sizes, planned.seed), planned.name
        if name is None:
            return case
        if VARIATIONS[name].kind == HISTORY:
            return replace(case, steps=(Step(name),))
        targets = list(self._targets(self.made(case), name).items())
        # All zeros, or NaN in every argument, would leave nothing to compare.
        alone = name == "zeros" or VARIATIONS[name].change is hostile.with_element
        if targets and (planned.turn or alone):
            index = VARIATIONS[name].amounts.index(planned.amount) if alone else 0
            targets = [targets[(planned.turn - (not alone) + index) % len(targets)]]
        elif VARIATIONS[name].kind != LAYOUT:
            targets = [x for x in targets if not x[0].startswith("grad_outputs")]
        steps = (Step(name, target, _fitted(name, planned.amount, x)) for target, x in targets)
        return replace(case, steps=tuple(steps))

    def is_cut(self, case: Case, planned: Planned) -> bool:
        """Whether a dtype had no room for the planned amount."""
        arrays = self.made(case).arrays
        return any(
            step.variation.mildest and _room(arrays[step.target].value) < abs(planned.amount[0])
            for step in case.steps
            if step.target in arrays
        )

    def _targets(self, inputs: Inputs, name: str) -> dict[str, Any]:
        """The tensors that this variation can change while they stay valid."""
        variation, reference = VARIATIONS[name], self.reference(inputs)
        if self.gradients and variation.change is not hostile.with_element:
            inputs = self._with_gradients(inputs, reference)
        titles = {key: _title(x) for key, x in inputs.arrays.items()}
        scratch = self.named(self.options.get("scratch"), inputs, "scratch")
        kept = self.named(self.keep, inputs, "keep")
        found: dict[Any, Any] = {}
        for key, leaf in inputs.arrays.items():
            x, own = leaf.value, titles[key]
            known = own in reference.before
            read = not known or reference.reads(own)
            workspace = own in scratch and not read
            if workspace or not math.prod(x.shape) or any(x is y for y in found.values()):
                continue
            free = is_float(x) and own not in kept and read
            if free and not key.startswith("grad_outputs") and _is_mask(x):
                free = False
                self.masks.add(key)
            if variation.kind != LAYOUT:
                found |= {key: x} if free else {}
            elif isinstance(x, Tensor) and x.ndim > (name == "transposed"):
                writable = own in scratch or (known and reference.writes(own))
                found |= {key: x} if name != "broadcast" or (free and not writable) else {}
        return found

    def named(self, entries: Any, inputs: Inputs, option: str) -> set[str]:
        names = [_title(x) for x in inputs.arrays.values()]
        functions = self.kernel, self.fn
        if option == "scratch":  # `check` says if it names nothing, and knows the buffers too.
            try:
                return exemptions.scratch_among(names, entries, inputs.given, functions)
            except (TypeError, ValueError):
                return set()
        return exemptions.scratch_among(names, entries, inputs.given, functions, option)


def incoming(fn: Any, args: Any, **options: Any) -> list[Any]:
    """The gradients that `check` would send to the outputs."""
    inputs = Inputs({"args": args, "kwargs": dict(options.get("kwargs") or {})})
    subject = Subject(fn, fn, args, (), options | {"gradients": True})
    return list(subject.reference(inputs).grad_outputs)


def _call(case: Case, seed: int) -> str:
    sizes = "".join(f", {name}={spelled(x)}" for name, x in case.sizes.items())
    return f"hostile.draw(make, {seed}{sizes})"


def _fitted(name: str, amount: tuple[Any, ...], x: Any) -> tuple[Any, ...]:
    """An amount that suits the tensor's values, and that its dtype has room for."""
    variation = VARIATIONS[name]
    if variation.mildest is None:
        return amount
    size = min(abs(amount[0]), _room(x))
    return (math.copysign(size * hostile.typical(x) ** variation.relative, amount[0]),)


def _room(x: Any) -> float:
    """How many times larger its values may get."""
    most = 2.0 ** math.floor(math.log2(torch.finfo(hostile.tensor_of(x).dtype).max / _HEADROOM))
    return max(most / hostile.typical(x), 2)


def _title(leaf: Leaf) -> str:
    """Its name in `check`."""
    part, argument, *_ = leaf.path
    return title(argument) + leaf.name.partition("]")[2] if part in ("args", "kwargs") else ""


def _is_array(x: Any) -> bool:
    numbers = hasattr(x, "__array__") and not isinstance(x, np.generic | type)
    return numbers and isinstance(getattr(x, "dtype", None), np.dtype)


def is_float(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_complex() or (x.is_floating_point() and torch.finfo(x.dtype).min < 0)
    return "float" in x.dtype.name or "complex" in x.dtype.name


def _is_mask(x: Any) -> bool:
    """Zeros and ones to multiply by, or zeros and huge negative values to add."""
    values = hostile.wide_values(x)
    return any(bool(((values == 0) | other).all()) for other in (values == 1, values <= _HIDDEN))
