"""Bit-exact runs of a described reduction, and the narrowest pair that they would have allowed."""

from dataclasses import replace

import numpy as np

from tolmodel.empirical import arithmetic, emulation
from tolmodel.empirical import tensor_core as matrix_unit
from tolmodel.formats import fp64
from tolmodel.platforms.hardware import as_multiplied, tensor_core

_PIECE = 2**21


def simulate(problem, elements, seed=0):
    """(expected, |actual - expected|) for independent results. An unknown order is a sequence."""
    rng, sizes = np.random.default_rng(seed), dict(problem.parameters)
    n = sizes.get("k") or sizes.get("world_size") or sizes["n"]
    rows = max(_PIECE // n, min(elements, 2**25 // n, 256), 1)
    runs = [_run(problem, min(rows, elements - i), n, rng) for i in range(0, elements, rows)]
    return tuple(np.concatenate(column) for column in zip(*runs, strict=True))


def _run(problem, rows, n, rng):
    raw = [operand.sample((rows, n), rng) for operand in problem.inputs]
    operands = [arithmetic.cast(x, fmt) for x, fmt in zip(raw, problem.dtypes, strict=True)]
    bias = dict(problem.parameters).get("bias")
    bias = 0.0 if bias is None else problem.kernel.out_dtype.round(bias.sample(rows, rng))
    divisor, reference = n if problem.op == "mean" else 1, problem.reference
    actual = _kernel(problem.kernel, problem.dtype, operands, bias, divisor, rng)
    if reference.kernel is not None:
        if reference.kernel.order == "any":
            order = rng.permutation(n)
            operands = [x[:, order] for x in operands]
        dtype = reference.format if reference.kind == "dtype" else problem.dtype
        expected = _kernel(reference.kernel, dtype, operands, bias, divisor, rng)
        return expected, np.abs(actual - expected)
    terms = _terms(raw if reference.kind == "unquantized" else operands, problem.dtype)
    high, low = arithmetic.exact_sum(terms) if problem.dtype == fp64 else (terms.sum(-1), 0.0)
    expected = (high + bias) / divisor
    if reference.format is not None:
        expected, low = reference.format.round(expected), 0.0
    return expected, np.abs(actual - expected - low / divisor)


def _terms(operands, dtype):
    return arithmetic.products(*operands, dtype) if len(operands) == 2 else operands[0]


def _kernel(kernel, dtype, operands, bias, divisor, rng):
    if kernel.input_precision:
        dtype = kernel.input_precision
        operands = [dtype.round(x, kernel.input_rounding or "truncate") for x in operands]
    kernel = replace(kernel, order="sequential") if kernel.order == "any" else kernel
    core = tensor_core(kernel.hardware, dtype) if len(operands) == 2 else None
    terms = _terms(operands, dtype)
    total = (
        matrix_unit.reduce(*operands, [as_multiplied(kernel.hardware, dtype)] * 2, kernel, core)
        if core
        else emulation.reduce(terms, kernel, rng)
    )
    if kernel.bias_after_cast:
        total = kernel.out_dtype.round(total, kernel.rounding, rng)
    total = kernel.reduce_dtype.round((total + bias) / divisor)
    return kernel.out_dtype.round(total, kernel.rounding, rng)


def failures(tol, expected, error):
    return int(np.count_nonzero(~(error <= tol.atol + tol.rtol * np.abs(expected))))


def narrowest_band(expected, error, rate, floor):
    """The least mean band, over every rtol from the floor up, that fails at most at `rate`."""
    size, spare = np.abs(expected), int(rate * len(error))
    mean = size.mean()
    # Only results that fail at the floor can decide anything.
    size, error = (x[error > floor * size] for x in (size, error))
    if len(error) <= spare:
        return floor * mean

    def atol(rtol):
        excess = error - rtol * size
        return max(np.partition(excess, -spare - 1)[-spare - 1], 0.0)

    widest = floor + atol(floor) / mean
    return min(atol(rtol) + rtol * mean for rtol in np.linspace(floor, widest, 33))


def least_atol(expected, error, rate, rtol):
    """The least atol that fails at most at `rate` beside this rtol."""
    spare = int(rate * len(error))
    return max(np.partition(error - rtol * np.abs(expected), -spare - 1)[-spare - 1], 0.0)
