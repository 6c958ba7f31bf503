"""One case: whether the reference survives it, and then what `check` says."""

import traceback
import warnings
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from tolmodel.checks.kernels import exemptions, kernel_call
from tolmodel.checks.kernels.checking import check
from tolmodel.checks.kernels.report import Checked
from tolmodel.checks.kernels.running import Returned
from tolmodel.checks.sweeps import kinks
from tolmodel.checks.sweeps.hostile import wide_values
from tolmodel.checks.sweeps.inputs import Inputs, Subject
from tolmodel.checks.sweeps.roughness import HOSTILE_BUDGET, in_small_results
from tolmodel.checks.sweeps.variations import HISTORY, LAYOUT, PROPAGATION, VALUES, Case
from tolmodel.errors import CheckFailed, NoUsefulTolerance
from tolmodel.tracing.program import Key
from tolmodel.tracing.record.trees import replaced

# The options of `check` that say how the kernel rounds, which fn need not follow.
_OF_THE_KERNEL = "fused", "like", "rounding", "random_bits"


class Status(Enum):
    PASSED = "passed"
    UNCLEAR = "unclear"
    ROUGH = "rough"
    SKIPPED = "skipped"
    REFUSED = "refused"
    WRONG = "wrong"
    RAISED = "raised"


@dataclass(frozen=True)
class Trial:
    case: Case
    status: Status
    reason: str = ""
    checked: Checked | None = None
    error: Exception | None = None

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.RAISED)

    @property
    def is_suspect(self) -> bool:
        return self.checked is not None and self.checked.verdict == "suspect"


class Unfit(Exception):
    """The case says nothing about the kernel."""


def run(subject: Subject, case: Case, flake_rate: float) -> Trial:
    trial = _run(subject, case, flake_rate)
    subject.forget(but=case if trial.failed else None)
    return trial


def _run(subject: Subject, case: Case, flake_rate: float) -> Trial:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            inputs, options = prepared(subject, case)
        except Unfit as unfit:
            return Trial(case, Status.SKIPPED, str(unfit), error=unfit.__cause__)  # type: ignore
        options["flake_rate"] = flake_rate
        trial = _checked(subject.kernel, subject.fn, case, inputs, options)
        if trial.failed and case.kind == HISTORY:
            # A function that draws random numbers, or keeps statistics, is meant to remember.
            lenient = {k: x for k, x in options.items() if k not in _OF_THE_KERNEL}
            if _checked(subject.fn, subject.fn, case, inputs, lenient).failed:
                return Trial(case, Status.SKIPPED, "fn's own results depend on its other calls")
        if case.is_hostile and (reason := _rough(subject, trial, inputs, options)):
            return replace(trial, status=Status.ROUGH, reason=reason)
        if trial.failed and _is_at_a_kink(subject, trial, inputs, options):
            return Trial(case, Status.SKIPPED, "at ties or zeros, fn has several gradients")
        return trial


def _rough(subject: Subject, trial: Trial, inputs: Inputs, options: dict[str, Any]) -> str:
    """Why a failure on hostile values is no fault, if it is not."""
    if not trial.failed or trial.checked is None:
        return ""
    if needed := trial.checked.error_budget:
        budget = HOSTILE_BUDGET * options.get("error_budget", 1)
        lenient = options | {"error_budget": budget}
        # `needed` is overstated where `check` took the kernel for a 16-bit accumulator. With a
        # budget it makes no such guess, so a second check settles it.
        if (
            needed <= budget
            or not _checked(subject.kernel, subject.fn, trial.case, inputs, lenient).failed
        ):
            return f"error_budget={min(needed, budget):g}"
    return in_small_results(subject, trial.case, trial.checked, inputs)


def _is_at_a_kink(subject: Subject, trial: Trial, inputs: Inputs, options: dict[str, Any]) -> bool:
    """Whether all that is wrong is the kernel's choice among those."""
    checked, plain = trial.checked, replace(trial.case, steps=())
    if checked is None or checked.mismatches or any(x.failure for x in checked.outputs):
        return False
    if not kinks.has_any(subject.program(inputs)):
        return False
    if trial.case.kind in (LAYOUT, HISTORY):
        # The test below passes copies, which would hide a fault of these kinds.
        copies = Inputs(
            replaced(inputs.tree, {x.path: _fresh(x.value) for x in inputs.arrays.values()})
        )
        upstream = copies.grad_outputs or options["grad_outputs"]
        inputs, options = (
            copies,
            options | {"kwargs": copies.given.kwargs, "grad_outputs": upstream},
        )
        if not _checked(subject.kernel, subject.fn, plain, inputs, options).failed:
            return False
    kernel, fn, like = (
        None if x is None else kinks.along_ties(x, inputs, zeros=trial.case.kind == VALUES)
        for x in (subject.kernel, subject.fn, options.get("like"))
    )
    again = _checked(kernel, fn, plain, inputs, options | {"like": like})
    return again.status in (Status.PASSED, Status.UNCLEAR)


def _fresh(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def _checked(kernel: Any, fn: Any, case: Case, inputs: Inputs, options: dict[str, Any]) -> Trial:
    if case.kind == HISTORY:
        kernel = inputs.with_history(case, kernel)
    try:
        checked = check(kernel, fn, *inputs.given.args, **options)
    except Exception as error:
        if _is_kernels(error):
            refused = case.kind == LAYOUT or case.name == "nonfinite"
            status = Status.REFUSED if refused else Status.RAISED
            return Trial(case, status, _worded(error), error=error)
        if isinstance(error, CheckFailed):
            return Trial(case, Status.WRONG, error.report.cause, error.report)
        if not case.steps and not isinstance(error, NoUsefulTolerance):
            raise
        return Trial(case, Status.SKIPPED, f"fn has no bands there ({_worded(error)})", error=error)
    return Trial(case, Status.PASSED if checked else Status.UNCLEAR, checked.cause or "", checked)


def _is_kernels(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is kernel_call.observe.__code__ for frame, _ in frames)


def _worded(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}".removesuffix(": ")


def prepared(subject: Subject, case: Case) -> tuple[Inputs, dict[str, Any]]:
    """The arguments and options of `check`, if the reference survives them."""
    made, spreads = subject.made(case), case.name == "nonfinite"
    special = spreads or case.kind == PROPAGATION
    try:
        inputs = subject.build(case)
        plain = subject.reference(made, backward=not spreads)
        own = subject.reference(inputs, backward=not spreads) if case.steps else plain
    except Exception as error:
        raise Unfit(f"fn raises {_worded(error)}") from error
    options = dict(subject.options) | {"kwargs": inputs.given.kwargs}
    options["ignore"] = subject.option("ignore", inputs)
    options["grad_outputs"] = inputs.grad_outputs or subject.option("grad_outputs", inputs)
    ignored = exemptions.ignored(options["ignore"], own.structure, own.leaves)
    given_nan = any(x.isnan().any() for x in _floats(made))
    for key in own.tensors:
        before, after = (_compared(x, key, ignored) for x in (plain, own))
        if before.isnan().any() and not given_nan:
            raise Unfit("fn gives NaN on the arguments as made")
        if not special and (~after.isfinite()).sum() > (~before.isfinite()).sum():
            raise Unfit("fn gives NaN or overflows")
    if spreads:
        masks = _dependent(subject, case, plain, ignored)
        options |= {"ignore": masks, "gradients": False, "grad_outputs": None}
    return inputs, options


def _floats(inputs: Inputs) -> list[Tensor]:
    return [wide_values(x.value) for x in inputs.arrays.values()]


def _compared(result: Returned, key: Key, ignored: dict[int, Tensor | None]) -> Tensor:
    """Its values, with zeros where they are ignored."""
    x = result.tensors.get(key, torch.zeros((), device="cpu"))
    x = x.float() if x.itemsize == 1 else x
    if key[0] != "output" or key[1] not in ignored:
        return x
    if (mask := ignored[key[1]]) is None:
        return torch.zeros((), device="cpu")
    return x.masked_fill(mask.to(x.device).reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), 0)


def _dependent(
    subject: Subject, case: Case, plain: Returned, ignored: dict[int, Tensor | None]
) -> Any:
    """`ignore` for the outputs that depend on the element: those that NaN or an infinity changes.

    With three axes or more, that is all which shares their first index. A chunked or masked kernel
    multiplies a sequence's later tokens by zero, and NaN does not go away by that.
    """
    [step], moved = case.steps, dict[Key, Tensor]()
    for value in ("nan", "inf", "-inf"):
        probe = replace(case, steps=(replace(step, amount=(value, *step.amount[1:])),))
        try:
            found = subject.reference(subject.build(probe), backward=False).tensors
        except Exception as error:
            raise Unfit(f"fn raises {_worded(error)}") from error
        for key, x in plain.tensors.items():
            if key[0] != "output" and (key[0] != "argument" or not plain.writes(key[1])):
                continue
            if found[key].shape != x.shape:
                raise Unfit("the shape of fn's result depends on the element")
            moved[key] = moved.get(key, False) | (found[key].float() != x.float())
    returned = [x for key, x in moved.items() if key[0] == "output"]
    for key, x in moved.items():
        if key[0] != "output" and x.any() and not any(torch.equal(x, y) for y in returned):
            raise Unfit("fn writes what depends on the element to an argument")
    masks: list[Any] = [None] * len(plain.leaves)
    for (kind, i), x in moved.items():
        if kind == "output":
            x = x.any(-1) if plain.dtypes[kind, i].is_complex else x
            x = x.any(tuple(range(1, x.ndim)), keepdim=True).expand_as(x) if x.ndim > 2 else x
            own = ignored.get(i, torch.tensor(False, device="cpu"))
            masks[i] = torch.ones_like(x) if own is None else x | own.to(x.device)
    if all(x is None or x.all() for x in masks):
        raise Unfit("every result depends on the element")
    return plain.structure.unflatten(masks)
