"""How much more a correct kernel may err on hostile values than `check` allows."""

import torch

from tolmodel.checks.kernels.pairing import name_of
from tolmodel.checks.kernels.report import Checked
from tolmodel.checks.sweeps.hostile import tensor_of, wide_values
from tolmodel.checks.sweeps.inputs import Inputs, Subject
from tolmodel.checks.sweeps.variations import Case
from tolmodel.formats import as_format, bf16, fp32
from tolmodel.tracing.record.trees import Leaf

# Hostile values make one step's roundings outweigh all others, and another order of the same
# mathematics may have several times as many there. Errors add in squares, so this allows 16 for
# each of fn's. A formula that is unstable on such values errs by orders of magnitude more.
HOSTILE_BUDGET = 4
# A kernel may scale an argument before a product. Attention's 1 / sqrt(head size) is this at 256,
# the widest head that flash attention takes.
_LEAST_SCALE = 1 / 16


def in_small_results(subject: Subject, case: Case, checked: Checked, inputs: Inputs) -> str:
    """Why the errors are large only beside results that the values made small, if they are."""
    # A running sum, as in a chunked scan, carries a large value's rounding to its neighbours.
    if checked.verdict == "inaccurate" and _errs_little_beside(subject, checked, inputs):
        return "its errors are within the rounding of its largest results"
    spacing = max(_subnormal_spacing(inputs.arrays.get(x.target)) for x in case.steps)
    if spacing and _errs_little_beside(subject, checked, inputs, spacing):
        return "its errors are those of an argument that becomes subnormal if it is scaled first"
    if case.name == "mean" or (case.name == "scale" and case.steps[0].amount[0] > 1):
        # A sigmoid's gradient is y * (1 - y) in every framework, which is accurate only beside 1.
        plain = Inputs({**subject.made(case).tree, "grad_outputs": inputs.grad_outputs})
        near = _errs_little_beside(subject, checked, plain)
        return "the result saturates, and errs no more than it does on plain values" * near
    return ""


def _subnormal_spacing(argument: Leaf | None) -> float:
    """The step between its format's subnormals, as a share of its largest value once scaled.
    0 if that value stays normal."""
    if argument is None or not (x := tensor_of(argument.value)).is_floating_point():
        return 0.0
    largest = float(wide_values(x).nan_to_num_(0, 0, 0).abs_().max()) if x.numel() else 0.0
    fmt, largest = as_format(x.dtype), largest * _LEAST_SCALE
    return fmt.smallest_subnormal / largest if 0 < largest < fmt.smallest_normal else 0.0


def _errs_little_beside(
    subject: Subject, checked: Checked, inputs: Inputs, spacing: float = 0.0
) -> bool:
    """Whether the errors are as small as the rounding of fn's results on those inputs, or as a
    coarser relative `spacing`."""
    found = subject.reference(inputs)
    results = {name_of(key, found): x for key, x in found.tensors.items() if x.is_floating_point()}
    coarsest = max(torch.finfo(x.dtype).eps for x in results.values()) if results else 0
    for one in (x for x in checked.results if x.failure):
        if one.name not in results or one.largest_error is None:
            return False
        sizes = wide_values(results[one.name]).nan_to_num_(0, 0, 0).abs_()
        if one.verdict == "inaccurate":
            allowed = HOSTILE_BUDGET * min(coarsest, bf16.eps) * sizes.max()
        else:  # Other mathematics gets no more than a library's functions differ by.
            allowed = min(coarsest, fp32.eps) * sizes.median()
        if not one.largest_error <= max(allowed, HOSTILE_BUDGET * spacing * sizes.max()):
            return False
    return not checked.mismatches
