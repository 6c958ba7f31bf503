"""From a program to a Tolerance for each of its outputs and gradients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tolmodel.describe.inputs import Given
from tolmodel.describe.kernel import build_kernel, build_reference
from tolmodel.describe.problem import Problem
from tolmodel.formats import Format, fp32
from tolmodel.model.fit import fit
from tolmodel.ops.base import NOTHING_TO_COMPARE
from tolmodel.platforms.hardware import has_tf32, tensor_cores
from tolmodel.report.functions import Gradients, WithGradients
from tolmodel.report.tolerance import Tolerance
from tolmodel.tracing.analysis import jump_warning, solve
from tolmodel.tracing.graph import View, widened
from tolmodel.tracing.products import cut_to
from tolmodel.tracing.program import Key, Program
from tolmodel.tracing.simulation import simulate
from tolmodel.tracing.trace import Trace


def recommend(
    program: Program, options: Mapping[str, Any], stated: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """The tolerances in the outputs' structure, and their warnings. `stated` omits the defaults."""
    trace = Trace(program, options, fused=options["fused"])
    results = trace.results
    if not trace.views and not results.has_tensor:
        raise TypeError("fn must return tensors: one, or tuples, lists and dicts of them")
    if program.gradients:
        program = replace(program, grad_outputs=results.grad_outputs)
        trace.program = program
    products = _products(trace)
    problems = {
        key: _problem(trace, key, view, options, stated, products)
        for key, view in trace.views.items()
    }
    simulation = simulate(trace)
    found: dict[Key | None, Tolerance] = {}
    for key, problem in problems.items():
        one = simulation.outputs.pop(key, None)
        solved = (
            solve(problem, one, simulation)
            if one
            else (NOTHING_TO_COMPARE, fit(problem, NOTHING_TO_COMPARE))
        )
        found[key] = Tolerance(problem, *solved)

    warnings = [
        warning for tol in found.values() if tol.problem.numel for warning in tol.analysis.warnings
    ]
    warnings += [
        f"For the {tol.problem.stated['op']}, {warning}"
        for tol in found.values()
        for warning in tol.warnings[len(tol.analysis.warnings) :]
        if tol.analysis.distribution.mean_magnitude
    ]
    deciding = [
        node for node in trace.recorded if node.rule.jump == "hard" and node.before.roundings
    ]
    if (
        deciding
        and len(results.names) > sum(kind == "output" for kind, _ in trace.views)
        and not any("jumps" in warning for warning in warnings)
    ):
        ops = ", ".join(sorted({node.label for node in deciding}))
        warnings.append(jump_warning(ops) + "Correct kernels may return different integers.")

    outputs = [found.get(("output", place)) for place in range(len(results.names))]
    answer = results.structure.unflatten(outputs)
    if program.gradients:
        each = {
            name: structure.unflatten(map(found.get, keys))
            for name, (structure, keys) in results.inputs.items()
        }
        named = {name: entry for name, entry in each.items() if isinstance(name, str)}
        gradients = Gradients((each[i] for i in range(len(program.args))), named)
        answer = WithGradients(answer, gradients, results.structure.unflatten(results.grad_outputs))
    return answer, list(dict.fromkeys(warnings))


def _products(trace: Trace) -> tuple[str, ...]:
    """What each kind of float32 or fp8 product was taken to be, and what to state otherwise."""
    found = []
    for node in trace.nodes:
        if not (node.rule.factors or node.rule.layer == "attention"):
            continue
        kernel, fmt = node.kernel, node.operands or node.reads[0].format
        if cut := cut_to(node):
            found.append(f"The float32 operands of {node.label} may be cut to {cut}")
        elif fmt == fp32 and has_tf32(kernel.hardware) and "input_precision" not in trace.platform:
            found.append(
                "A float32 product keeps its operands whole. If the kernel runs it as "
                "TF32, as JAX and Triton do on a GPU, state input_precision='tf32'"
            )
        elif (
            fmt
            and not kernel.fast_accum
            and any(x.stored != fp32 for x in tensor_cores(kernel.hardware, fmt))
        ):
            found.append(
                "fp8 fast accumulation is off. If the kernel uses it, state fast_accum=True"
            )
    return tuple(dict.fromkeys(found))


def _problem(
    trace: Trace,
    key: Key,
    view: View,
    options: Mapping[str, Any],
    stated: Mapping[str, Any],
    products: tuple[str, ...],
) -> Problem:
    program, out, reference = trace.program, view.format, options["reference"]
    assert out is not None
    if isinstance(reference, Format) and not reference.holds(out):
        raise ValueError(f"reference={reference} is narrower than fn's {out} result")
    part = (
        f"output{trace.results.names[key[1]]} of"
        if key[0] == "output"
        else f"gradient for {key[1]} of"
    )
    inputs = [x.detach() for x in program.tensors if x.is_floating_point()] or [
        trace.eager[key].real
    ]
    # Whether eager torch itself keeps float32 inside, and so is one of the fused kernels.
    wide = all(
        widened(fmt) == fmt
        for node in trace.recorded
        for view in node.reads
        if (fmt := view.format)
    )
    return Problem(
        op="function",
        dtypes=(out,),
        inputs=tuple(map(Given, inputs)),
        kernel=build_kernel(out, options, {}),
        reference=build_reference(out, options, {}),
        parameters=(
            ("program", program),
            ("key", key),
            ("fused", options["fused"]),
            ("covers_eager", wide or not options["fused"]),
            ("products", products),
        ),
        numel=view.numel,
        flake_rate=options["flake_rate"],
        stated={"op": f"{part} {program.name}", **stated},
    )
