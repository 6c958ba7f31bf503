"""What a description takes for granted, in words, with its defaults marked."""

from collections.abc import Iterator
from typing import Any

from tolmodel import ops
from tolmodel.describe.inputs import Constant, Given
from tolmodel.describe.orders import Blocked
from tolmodel.describe.problem import Problem
from tolmodel.formats.format import ROUNDING_WORDS
from tolmodel.formats.scaled import as_scaled
from tolmodel.model.analysis import Analysis
from tolmodel.report.code import keywords

_NAMED_TENSORS = 6
_ORDERS = {
    "any": "terms are added in any order that does not look at the values",
    "sequential": "terms are added one after another",
    "tree": "terms are added pairwise",
}


def assumptions(problem: Problem, analysis: Analysis) -> list[tuple[str, str]]:
    """`argument=value` and its meaning, for each argument that the op takes; then the op's own."""
    op = ops.of(problem)
    taken = op.arguments or ("inputs", "numel", "reference", "flake_rate")
    from_tensors = (
        {"dtype", "numel", "inputs", "library", *op.size_names} if problem.has_tensors else ()
    )
    entries = []
    for name, value, meaning in _arguments(problem):
        if name in taken:
            origin = "(from the tensors)" if name in from_tensors else "(default)"
            if name == "numel" and "m" in problem.stated:
                origin = "(from the sizes)"
            mark = "" if name in problem.stated else origin
            entries.append((f"{name}={value}", f"{meaning} {mark}".strip()))
    return entries + [("", sentence) for sentence in analysis.assumptions]


def _subject(problem: Problem) -> str:
    """The op, its format and its sizes, as a noun phrase."""
    sizes = {k: v for k, v in problem.parameters if k in ops.of(problem).size_names}
    shown = ", ".join(f"{name}={_plain(value)}" for name, value in sizes.items() if value)
    formats = " and ".join(dict.fromkeys(map(str, problem.dtypes)))
    return f"{formats} {problem.stated.get('op', problem.op)}{shown and f' ({shown})'}"


def setting(problem: Problem) -> str:
    """The subject, its inputs and its reference."""
    usual = f"{_subject(problem)} on {inputs(problem)}, against {reference(problem)}"
    return ops.of(problem).setting(problem) or usual


def inputs(problem: Problem) -> str:
    if problem.has_tensors:
        given = [repr(x).strip("<>") for x in problem.inputs if isinstance(x, Given)]
        more = f" and {len(given) - _NAMED_TENSORS} more" * (len(given) > _NAMED_TENSORS)
        return f"the test's own tensors ({', '.join(given[:_NAMED_TENSORS])}{more})"
    return (
        " and ".join(dict.fromkeys(map(repr, problem.inputs))) + " inputs"
        if problem.inputs
        else "any input"
    )


def reference(problem: Problem) -> str:
    """What `expected` is."""
    kind, fmt = problem.reference.kind, problem.reference.format
    if kind == "other":
        changes = keywords(problem.stated.get("reference", {}))
        return f"another kernel with {changes}" if changes else "another such kernel"
    return {
        "kernel": "another correct kernel of this description",
        "exact": "the true result, left unrounded",
        "rounded": f"the true result, cast to {fmt}",
        "dtype": f"the op run in {fmt}, not cast back",
        "unquantized": "the true result on the inputs before their cast",
    }[kind]


def _arguments(problem: Problem) -> Iterator[tuple[str, Any, str]]:
    kernel, meanings = problem.kernel, ops.of(problem).meanings
    formats = " and ".join(dict.fromkeys(map(str, problem.dtypes)))
    yield "dtype", formats, meanings.get("dtype", "the format of the inputs")
    for name, value in problem.parameters:
        if value is not None and (name != "dim" or problem.has_tensors):
            yield name, _plain(value), meanings.get(name, "")
    yield "inputs", ", ".join(map(repr, problem.inputs)) or "any", _inputs_meaning(problem)

    yield "accum_dtype", kernel.accum_dtype, "the format of the running sum"
    yield (
        "accum_rounding",
        kernel.accum_rounding,
        (f"each addition rounds {ROUNDING_WORDS[kernel.accum_rounding]}"),
    )
    if isinstance(kernel.order, Blocked):
        then = "their sums likewise" if kernel.order.nested else "their sums"
        yield "order", kernel.order, f"runs of {kernel.order.size:,} in sequence, then {then}"
    else:
        yield "order", kernel.order, _ORDERS[kernel.order]
    split = kernel.split_k > 1
    yield "split_k", kernel.split_k, "partial sums" if split else "no partial sums are stored"
    if split or "reduce_dtype" in problem.stated:
        stored = "stored and " * (kernel.partial_dtype is None)
        yield "reduce_dtype", kernel.reduce_dtype, f"the format they are {stored}added in"
    if kernel.partial_dtype:
        yield "partial_dtype", kernel.partial_dtype, "the format they are stored in"
    if kernel.input_precision:
        yield "input_precision", kernel.input_precision, "inputs are cut to this before multiplying"
        yield "input_rounding", kernel.input_rounding or "either", "how they are cut"
    yield "hardware", kernel.hardware, "where the kernel runs"
    yield "library", kernel.library, "whose op passes, where the kernel is not described"
    if kernel.fast_accum or (
        problem.dtype.precision < 8 and not as_scaled(problem.dtype).is_integer
    ):
        yield "fast_accum", kernel.fast_accum, "whether the fp8 unit keeps the whole running sum"
    yield "out_dtype", kernel.out_dtype, "the format of the result"
    yield "rounding", kernel.rounding, f"the cast rounds {ROUNDING_WORDS[kernel.rounding]}"

    kind = problem.reference.kind
    shown = {"dtype": problem.reference.format, "other": "dict(...)"}.get(kind, kind)
    yield "reference", shown, f"expected is {reference(problem)}"
    yield "numel", f"{problem.numel:,}", "elements compared in one run"
    yield "flake_rate", f"{problem.flake_rate:g}", "the accepted chance that a correct run fails"


def _inputs_meaning(problem: Problem) -> str:
    if problem.has_tensors:
        return "these very values"
    if not problem.inputs:
        return "every value that does not overflow"
    if all(isinstance(operand, Constant) for operand in problem.inputs):
        return "the same value throughout"
    return "independent draws; at another scale, ask again"


def _plain(value: Any) -> str:
    return f"{value:,}" if type(value) is int else str(value).removesuffix(".0")
