"""matmul where operands may be codes times scales. Any other goes on to the plain op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tolmodel.describe import layout
from tolmodel.describe.inputs import Constant, Distribution, Given
from tolmodel.describe.kernel import Kernel, check_precision
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, Format, as_float64, bf16, fp32
from tolmodel.formats.scaled import Scaled, as_scaled
from tolmodel.model.analysis import Alternative
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.quantized import fidelity
from tolmodel.model.quantized.fidelity import Operand, ProductBlocks
from tolmodel.model.quantized.quantizing import (
    ARITHMETIC,
    extremes,
    row_pieces,
    worst_elements,
)
from tolmodel.model.quantized.scaled_sums import MeasuredSums, ScaledSide, ScaledSums, SimulatedSums
from tolmodel.model.sums.comparison import Comparison, Side
from tolmodel.ops import quantize
from tolmodel.ops.base import register
from tolmodel.ops.matmul import Matmul, as_rows
from tolmodel.ops.reduction import Part

# Constants are read as given rows, up to this length (32 MiB).
_LONGEST_CONSTANT = 2**22
# Rows of the left operand that are multiplied at a time.
_ROWS = 512


def _operand_formats(value: Any, argument: str) -> Format | tuple[Format, ...]:
    if isinstance(value, tuple | list):
        value = tuple(quantize.scaled_format(one, argument) for one in value)
        return Matmul.arguments["dtype"](value, argument)
    return quantize.scaled_format(value, argument)


def _formats(problem: Problem) -> list[Scaled]:
    """The operands' formats; none where neither has a scale."""
    scaled = any(isinstance(fmt, Scaled) for fmt in problem.dtypes)
    return [as_scaled(fmt) for fmt in problem.dtypes] * scaled


@register
class ScaledMatmul(Matmul):
    arguments = {**Matmul.arguments, **quantize.SCALE_ARGUMENTS, "dtype": _operand_formats}
    meanings = Matmul.meanings | quantize.SCALE_MEANINGS

    def describe(self, stated: dict[str, Any]) -> Problem:
        problem = super().describe(stated)
        if not _formats(problem) and stated.get("scaling", "none") == "none":
            if "scale_rule" in stated:
                raise ValueError(
                    "scale_rule needs a block-scaled dtype, or scaling='tensor' or 'row'"
                )
            return problem
        # Beside a quantised operand, a 16-bit one is left as it is.
        plain = all(fmt.precision >= 8 for fmt in problem.dtypes)
        dtypes = tuple(
            quantize.with_scales(fmt, stated, "none") if plain or fmt.precision < 8 else fmt
            for fmt in problem.dtypes
        )
        check_precision(problem.kernel, dtypes)
        reference = stated.get("reference")
        if isinstance(reference, Format) and reference.precision < 8:
            raise ValueError(f"reference={reference} cannot hold codes times their scales")
        scales = quantize.scale_parameters(as_scaled(min(dtypes, key=lambda fmt: fmt.precision)))
        parameters = dict(problem.parameters) | scales
        return self.problem(
            stated, dtypes, problem.inputs, parameters, numel=problem.numel, out_dtype=bf16
        )

    def side(self, problem: Problem, kernel: Kernel) -> Side:
        side, formats = super().side(problem, kernel), _formats(problem)
        if not formats:
            return side
        exact = all(fmt.is_mx for fmt in formats) and problem.reference.kind != "unquantized"
        held = (bf16 if exact else fp32,) * 2
        if problem.reference.kind == "dtype" and kernel is problem.reference.kernel:
            return replace(side, dtypes=held)
        # Only the newest units take block scales, and they keep as many bits as for 16-bit inputs.
        widest = max((fmt.element for fmt in formats), key=lambda fmt: fmt.precision)
        multiplied = bf16 if any(fmt.block for fmt in formats) and widest.precision < 8 else widest
        return ScaledSide(kernel, held, bias_after_cast=side.bias_after_cast, multiplied=multiplied)

    def _parts(self, problem: Problem, side: Side, other: Side | None) -> list[Part]:
        if not (formats := _formats(problem)):
            return super()._parts(problem, side, other)
        floats = any(fmt.has_float_scale for fmt in formats)
        unquantized, problem = problem.reference.kind == "unquantized", _with_constants(problem)
        # The engine sees values that are already as the kernel, or the reference, reads them.
        grid = problem.dtypes if side.dtypes[0] == bf16 and not problem.has_tensors else side.dtypes
        plain = replace(problem, dtypes=grid)
        if unquantized:
            plain = replace(plain, reference=replace(problem.reference, kind="exact"))
            ((inner, _),) = super()._parts(plain, side, other)
            if problem.has_tensors:
                return [(MeasuredSums(inner, *self._measure(problem), floats), 1.0)]
            return [(SimulatedSums(inner, _blocks(problem), floats, problem["bias"]), 1.0)]
        ways = _read_back(plain, formats) if problem.has_tensors else [plain]
        parts = [part for way in ways for part in Matmul._parts(self, way, side, other)]
        return [(ScaledSums(inner, float_scales=floats), share) for inner, share in parts]

    def _measure(self, problem: Problem) -> tuple[SampledErrors, float]:
        """The largest errors that quantising the given tensors makes, and their relative energy."""
        operands, result = _rows(problem)
        shape = (*operands[0].shape[:-1], operands[1].shape[-2])
        bias = self.checked_bias(problem, result)
        parts, noise = [], 0.0
        for formats in _rule_pairs([as_scaled(fmt) for fmt in problem.dtypes]):
            (a, a_radius), (b, b_radius) = map(_reading, formats, operands)
            energy = signal = 0.0
            for rows in layout.pieces(shape[:-1], _ROWS):
                right = rows[:-1]
                true = operands[0][rows] @ operands[1][right].swapaxes(-1, -2)
                error = np.abs(a[rows] @ b[right].swapaxes(-1, -2) - true)
                if a_radius.any() or b_radius.any():
                    error += a_radius[rows] @ (np.abs(b[right]) + b_radius[right]).swapaxes(-1, -2)
                    error += np.abs(a[rows]) @ b_radius[right].swapaxes(-1, -2)
                true = true if bias is None else true + as_float64(bias.reshape(shape)[rows])
                parts.append(worst_elements(np.abs(true), error, math.prod(shape)))
                energy += float(np.vdot(error, error))
                signal += float(np.vdot(true, true))
            noise = max(noise, energy / (signal or 1.0))
        return SampledErrors.joined(parts), noise

    def figures(self, problem: Problem, comparison: Comparison) -> Mapping[str, float]:
        unquantized, sums = problem.reference.kind == "unquantized", comparison.sums
        if not _formats(problem) and not (unquantized and problem.dtype.precision < 8):
            return {}
        if not unquantized:
            noise = fidelity.largest_noise(comparison, problem.numel, problem.flake_rate)
            return fidelity.figures(noise)
        steady, random = fidelity.kernel_noise(comparison)
        if (known := _with_constants(problem)).has_tensors:
            noise = sums.noise if isinstance(sums, MeasuredSums) else self._measure(known)[1]
            noise = fidelity.with_independent(noise, random, problem)
        else:
            noise = _blocks(problem).noise(random)
        return fidelity.figures((math.sqrt(noise) + steady) ** 2)

    def assumptions(self, problem: Problem, side: Side) -> list[str]:
        scaled = [fmt for fmt in dict.fromkeys(_formats(problem)) if fmt.known_rules]
        found = [*map(quantize.scale_assumption, scaled)]
        if scaled:
            found.append(
                "Blocks and rows run along k. inputs are the values before quantising"
                + (
                    "."
                    if problem.reference.kind == "unquantized"
                    else "; both sides share the codes."
                )
            )
        return found + super().assumptions(problem, side)

    def alternatives(self, problem: Problem, side: Side) -> list[Alternative]:
        formats = _formats(problem)
        if formats and problem.reference.kind == "unquantized":
            return quantize.rule_alternatives(formats[0]) * all(fmt.is_mx for fmt in formats)
        return super().alternatives(problem, side)


def _with_constants(problem: Problem) -> Problem:
    """Constants as one given row each, since all their codes err alike."""
    constants = [source for source in problem.inputs if isinstance(source, Constant)]
    if len(constants) < 2 or problem["bias"] is not None or problem["k"] > _LONGEST_CONSTANT:
        return problem
    return replace(problem, inputs=tuple(Given(np.full(problem["k"], c.value)) for c in constants))


def _blocks(problem: Problem) -> ProductBlocks:
    m = (problem["m"] or 0) * (problem["batch"] or 1)
    side = math.isqrt(problem.numel)
    rows = (m or problem.numel // (problem["n"] or side) or 1, problem["n"] or 0)
    rows = (rows[0], rows[1] or max(problem.numel // rows[0], 1))
    # Where fewer elements are compared than computed, they may be any of them.
    compared = rows if math.prod(rows) <= problem.numel else (1, 1)
    operands = tuple(
        Operand(source, as_scaled(fmt), (count, problem["k"]), used)
        for source, fmt, count, used in zip(
            problem.inputs, problem.dtypes, rows, compared, strict=True
        )
        if isinstance(source, Distribution)
    )
    return _cached_blocks(operands, problem.flake_rate, problem.numel)


_cached_blocks = lru_cache(maxsize=1)(ProductBlocks)


def _rows(problem: Problem) -> tuple[list[Array], tuple[int, ...]]:
    """The given operands as (..., m, k) and (..., n, k), and the result's shape."""
    given = [source for source in problem.inputs if isinstance(source, Given)]
    read = quantize.unquantized_values if _formats(problem) else lambda x: as_float64(x.array)
    *operands, result = as_rows(problem.stated["op"], *(Given(read(x)) for x in given))
    return operands, result


def _rule_pairs(formats: Sequence[Scaled]) -> list[tuple[Scaled, ...]]:
    """Both operands under each rule."""
    each = [fmt.each_rule() for fmt in formats]
    return [tuple(one[i % len(one)] for one in each) for i in range(max(map(len, each)))]


def _reading(fmt: Scaled, x: Array) -> tuple[Any, Any]:
    """x as it reads back, and by how much more where float32 arithmetic may tip a tie."""
    matrix = x.reshape(-1, x.shape[-1])
    middle, radius = np.empty(matrix.shape), np.empty(matrix.shape, np.float32)
    for rows, piece, outer in row_pieces(fmt, matrix, layout.PIECE):
        low, high, _ = extremes(fmt, piece, outer, ARITHMETIC * fmt.has_float_scale)
        middle[rows], radius[rows] = np.copysign((low + high) / 2, piece), (high - low) / 2
    return middle.reshape(x.shape), radius.reshape(x.shape)


def _read_back(problem: Problem, formats: Sequence[Scaled]) -> Iterator[Problem]:
    """The problem on the given tensors as they read back, under each rule."""
    given = [quantize.unquantized_values(x) for x in problem.inputs if isinstance(x, Given)]
    along_columns = problem.stated["op"] != "linear" and given[1].ndim > 1
    for first, second in _rule_pairs(formats):
        right = given[1].swapaxes(-1, -2) if along_columns else given[1]
        right = second.quantize(right).astype(np.float32)
        right = right.swapaxes(-1, -2) if along_columns else right
        yield replace(
            problem, inputs=(Given(first.quantize(given[0]).astype(np.float32)), Given(right))
        )
