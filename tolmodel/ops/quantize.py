"""float32 values turned into codes and scales, and read back."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tolmodel.describe import layout, values
from tolmodel.describe.inputs import Constant, Distribution, Given
from tolmodel.describe.kernel import Parser, value_format
from tolmodel.describe.problem import Problem
from tolmodel.errors import suggestion
from tolmodel.formats import Array, Format, as_float64, fp32
from tolmodel.formats.scaled import BLOCK_FORMATS, Scaled, as_scaled
from tolmodel.model.analysis import GAIN, Alternative, Analysis, ErrorDistribution, Step
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.quantized import fidelity, quantizing
from tolmodel.model.quantized.blocks import OUTER_SHARE, largest_of, outer_maxima
from tolmodel.model.quantized.quantizing import ARITHMETIC, SharedScale, WorstOfSeveral
from tolmodel.model.stochastic.casting import FAULT_SAMPLES
from tolmodel.model.sums.random_sums import check_range
from tolmodel.ops.base import COMMON_ARGUMENTS, ROUNDED_TO, Op, register

# Fused and unfused RMS norms differ by under one float32 ULP on average, and by up to about four.
_DEFAULT_ULPS = 4.0
# NVFP4's block scales fall differently under each outer scale, so this many are followed.
_OUTERS = 9
_SCALINGS = {name: name for name in ("tensor", "row", "none")} | {
    "per_tensor": "tensor",
    "tensorwise": "tensor",
    "per_row": "row",
    "rowwise": "row",
    "per_token": "row",
}
_RULES = {
    "amax": "the largest magnitude becomes the largest code",
    "floor": "a power of two from the largest magnitude's exponent, which may saturate it",
    "even": "as floor, after rounding the largest magnitude",
    "rceil": "the least power of two that saturates nothing",
    "ceil": "a power of two from the largest magnitude's exponent, rounded up",
    "clamped": "the nearest normal e4m3 number",
    "subnormal": "the nearest e4m3 number, subnormals included",
}


def scaled_format(value: Any, argument: str) -> Format:
    name = value.strip().lower().replace("-", "_") if isinstance(value, str) else ""
    if name.startswith(("mx", "nv")) and name not in BLOCK_FORMATS:
        raise ValueError(f"{argument}={value!r} is not known. {suggestion(name, BLOCK_FORMATS)}")
    return BLOCK_FORMATS.get(name) or value_format(value, argument)


SCALE_ARGUMENTS: dict[str, Parser] = {
    "scaling": partial(values.choice, choices=_SCALINGS),
    "scale_rule": partial(values.choice, choices={name: name for name in _RULES}),
}
SCALE_MEANINGS = {"scaling": "what shares a float32 scale", "scale_rule": "how a scale is chosen"}


def with_scales(dtype: Format, stated: Mapping[str, Any], default: str) -> Scaled:
    """`dtype` with the stated scaling and rule. `default` is the scaling of a plain format."""
    fmt = as_scaled(dtype)
    if not fmt.block and dtype.precision >= 8:
        raise ValueError(
            f"dtype={dtype} has no scales. Choices: an fp8 format, {', '.join(BLOCK_FORMATS)}."
        )
    if fmt.is_mx and stated.get("scaling", "none") != "none":
        raise ValueError(f"{fmt} has one scale for each 32 values and no other: leave scaling out")
    fmt = replace(fmt, scaling=stated.get("scaling", fmt.scaling if fmt.block else default))
    if "scale_rule" not in stated:
        return fmt
    if stated["scale_rule"] not in fmt.known_rules:
        choices = ", ".join(fmt.known_rules) or "none without scaling='tensor' or 'row'"
        raise ValueError(
            f"scale_rule={stated['scale_rule']!r} does not fit {fmt}. Choices: {choices}."
        )
    return replace(fmt, rules=(stated["scale_rule"],))


def scale_parameters(fmt: Scaled) -> dict[str, Any]:
    return {"scaling": None if fmt.is_mx else fmt.scaling, "scale_rule": " or ".join(fmt.rules)}


def scale_assumption(fmt: Scaled) -> str:
    shared = f"{fmt.block} consecutive values" if fmt.block else fmt.scaling
    rules = "; ".join(f"{rule}: {_RULES[rule]}" for rule in fmt.rules)
    return f"{fmt} has one scale for each {shared}, taken from those values ({rules})."


def rule_alternatives(fmt: Scaled) -> list[Alternative]:
    rules = ("floor", "rceil") if fmt.is_mx and len(fmt.rules) > 1 else ()
    return [Alternative(f"the scale is {_RULES[rule]}", {"scale_rule": rule}) for rule in rules]


def unquantized_values(given: Given) -> Array:
    """A tensor's values, after refusing those that a quantiser is not given."""
    if given.format.precision < 8:
        raise ValueError(
            f"inputs in {given.format} are codes without their scales: pass the values before "
            "quantising, or the codes times their scales"
        )
    layout.largest_magnitude(given, fp32)
    return as_float64(given.array)


@register
class Quantize(Op):
    name = "quantize"
    aliases = ("quantise",)
    summary = "float32 values rounded to scaled fp8, mxfp8, mxfp4 or nvfp4, and read back"
    meanings = (
        ROUNDED_TO
        | SCALE_MEANINGS
        | {"n": "the length of a row", "ulps": "how far two kernels' inputs differ"}
    )
    rounds_input = returns_codes = True
    arguments = {
        **COMMON_ARGUMENTS,
        **SCALE_ARGUMENTS,
        "dtype": scaled_format,
        "n": values.size,
        "ulps": values.non_negative,
    }

    def describe(self, stated: dict[str, Any]) -> Problem:
        fmt = with_scales(self.required(stated, "dtype", "the format rounded to"), stated, "tensor")
        if not fmt.known_rules:
            raise ValueError("with scaling='none' there is no scale: use op 'cast'")
        (source,) = self.operands(stated, 1)[1]
        n, sizes = stated.get("n"), {}
        if isinstance(source, Given):
            _ = source.format  # Refuses integers.
            n, sizes = (source.shape or (1,))[-1], {"numel": math.prod(source.shape)}
            if not sizes["numel"]:
                raise ValueError("inputs is empty, so there is nothing to quantise")
            if stated.get("n", n) != n:
                raise ValueError(f"n={stated['n']} contradicts the inputs, which have n={n}")
        elif fmt.scaling == "row":
            self.required(stated, "n", "the length of a row, which shares one scale")
        reference = stated.get("reference")
        if isinstance(reference, dict) or (
            isinstance(reference, Format) and not reference.holds(fp32)
        ):
            raise ValueError(
                "the reference of op 'quantize' is 'kernel' (a quantiser) or 'exact' (the input)"
            )
        parameters = {"n": n, **scale_parameters(fmt), "ulps": stated.get("ulps", _DEFAULT_ULPS)}
        return self.problem(stated, (fmt,), (source,), parameters, out_dtype=fmt, **sizes)

    def analyse(self, problem: Problem) -> Analysis:
        fmt, source = as_scaled(problem.dtype), problem.inputs[0]
        if isinstance(source, Distribution) and not isinstance(source, Constant):
            dist, steps, flips, noise = _drawn(problem, fmt, source)
        else:
            dist, steps, flips, noise = _given(problem, fmt)
        return Analysis(
            dist,
            "proved" if problem.has_tensors else "modelled",
            (_step_size(fmt), *steps),
            partial(_faults, problem),
            assumptions=(
                scale_assumption(fmt),
                "Codes round to nearest and saturate, and are read back in float32.",
                "Two kernels use the same rule, on float32 values that differ by up to "
                f"{problem['ulps']:g} ULPs. A flipped scale counts as a flip of all its codes.",
                "min_cosine and min_snr_db compare the result with the unquantised input.",
            ),
            alternatives=tuple(rule_alternatives(fmt)),
            figures={"max_flips": min(flips, problem.numel), **fidelity.figures(noise)},
        )


Findings = tuple[ErrorDistribution, list[Step], int, float]


def _against_codes(problem: Problem) -> bool:
    return problem.reference.kind in ("kernel", "rounded")


def _step_size(fmt: Scaled) -> Step:
    element = fmt.element
    return Step(
        f"The step of a {element} code",
        f"at most {element.eps:g} * |x|, and {element.smallest_subnormal:.3g} * scale near zero; "
        f"beyond {element.max:g} * scale it saturates",
    )


def _drawn(problem: Problem, fmt: Scaled, source: Distribution) -> Findings:
    check_range((source, fp32), 1, problem.element_rate)
    rate, row = problem.flake_rate, problem["n"] or max(problem.numel, fmt.block)
    shape = (math.ceil(problem.numel / row), row)
    group = min(fmt.block, row) or (row if fmt.scaling == "row" else math.prod(shape))
    outers = outer_maxima(fmt, source, shape, rate, _OUTERS) if fmt.block else np.zeros(1)
    scales = [
        SharedScale.of(source, one, group, outer) for one in fmt.each_rule() for outer in outers
    ]
    jitter = max(problem["ulps"] * fp32.eps, ARITHMETIC / 2)
    flipping = [dist.flips(jitter) for dist in scales]
    codes = problem.numel * max(chance for _, chance, _ in flipping)
    moved = problem.numel / group * max(chance for *_, chance in flipping)
    largest = float(largest_of(source, group, 0.0))
    steps = [
        Step(
            "The scale follows the largest of its values",
            f"the largest of {group:,} is about {largest:.3g}; add up the chance of leaving the "
            "band over every scale and every code",
        ),
        Step(
            "A code or a scale flips where two kernels' values lie on either side of a threshold",
            f"at a relative distance of {jitter:.2g}, that is {codes:.3g} codes and {moved:.3g} "
            "scales in a run; max_flips is the Poisson quantile",
        ),
    ]
    dists = [dist for dist, *_ in flipping] if _against_codes(problem) else scales
    lost = problem.element_rate * OUTER_SHARE * (len(outers) > 1)
    rate *= 1 - OUTER_SHARE
    return (
        WorstOfSeveral(dists, scales[0].mean_magnitude, lost),
        steps,
        quantizing.most_flips(codes, moved, group, rate),
        fidelity.Operand(source, fmt, shape, shape[0]).noise(rate / 2)[1],
    )


def _rows(problem: Problem) -> Array:
    """The given values, or a sample of the described ones."""
    source, fmt = problem.inputs[0], as_scaled(problem.dtype)
    if isinstance(source, Given):
        return unquantized_values(source).reshape(-1, problem["n"])
    row = min(problem["n"] or 32 * (fmt.block or 32), FAULT_SAMPLES)
    return source.sample((FAULT_SAMPLES // row, row), np.random.default_rng(0))


def _given(problem: Problem, fmt: Scaled) -> Findings:
    x, dists, flips, noise = _rows(problem), [], 0, 0.0
    # A value and the largest one may move in opposite directions.
    jitter = (
        problem["ulps"] * fp32.eps * (1 + fmt.has_float_scale) + ARITHMETIC * fmt.has_float_scale
    )
    for one in fmt.each_rule():
        parts, flipped, energy = [], 0, 0.0
        for _, rows, outer in quantizing.row_pieces(one, x, layout.PIECE):
            low, high, flippable = quantizing.extremes(one, rows, outer, jitter)
            size = np.abs(rows)
            error = np.maximum(high - size, size - low) + ARITHMETIC * size
            apart = high - low + jitter * high * fmt.has_float_scale
            expected, difference = (low, apart) if _against_codes(problem) else (size, error)
            parts.append(quantizing.worst_elements(expected, difference, x.size))
            flipped, energy = flipped + int(flippable.sum()), energy + float(np.vdot(error, error))
        dists.append(SampledErrors.joined(parts))
        flips, noise = max(flips, flipped), max(noise, energy / (float(np.vdot(x, x)) or 1.0))
    flips = math.ceil(flips * problem.numel / x.size) if not problem.has_tensors else flips
    step = Step(
        "Quantise these values under each rule",
        f"{flips:,} of them lie within {jitter:.2g} of a threshold, or share a scale that does",
    )
    return WorstOfSeveral(dists, float(np.abs(x).mean())), [step], flips, noise


def faulty(fmt: Scaled, x: Array, fault: str, rng: np.random.Generator) -> Array:
    """What a faulty quantiser reads back."""
    scales = fmt.scales(x)
    codes = fmt.codes(x, scales, "truncate" if fault == "truncation" else "nearest")
    if fault == "shuffled_scales":
        return codes * rng.choice(scales.ravel(), scales.shape)
    return codes * scales * {"zeros": 0, "gain": GAIN}.get(fault, 1)


def _faults(problem: Problem) -> dict[str, ErrorDistribution]:
    fmt, x, rng = as_scaled(problem.dtype), _rows(problem), np.random.default_rng(0)
    x = x[: max(FAULT_SAMPLES // x.shape[1], 1)]
    expected = fmt.quantize(x) if _against_codes(problem) else x
    names = ["zeros", "gain", "truncation"]
    names += ["shuffled_scales"] * bool(fmt.block or fmt.scaling == "row")
    return {
        name: SampledErrors.even(faulty(fmt, x, name, rng) - expected, expected) for name in names
    }
