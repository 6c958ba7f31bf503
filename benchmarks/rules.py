"""The pass rules of the scoreboard. Each gets the reference that it is normally used with.

A rule takes a run and the description of the kernel under test, and returns a judge of outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import tolmodel
from tolmodel import bf16, fp16, fp32
from tolmodel.report.defaults import library_defaults

TORCH_DTYPES = {bf16: torch.bfloat16, fp16: torch.float16, fp32: torch.float32}


@dataclass
class Band:
    expected: np.ndarray
    limit: np.ndarray | float

    def passes(self, actual):
        return bool((np.abs(actual - self.expected) <= self.limit).all())


@dataclass
class Assertion(Band):
    """A band, and whatever else `check` asserts."""

    check: Callable

    def passes(self, actual):
        try:
            self.check(actual)
        except AssertionError:
            return False
        return True


def pair(expected, atol, rtol):
    return Band(expected, atol + rtol * np.abs(expected))


def unit_roundoff(fmt):
    return 2.0**-fmt.precision


def tolmodel_defaults(run, description):
    return pair(run.correct["torch"], *run.cell.recommend())


def tolmodel_exact(run, description):
    return tolmodel_described(run, {})


def tolmodel_described(run, description):
    tol = run.cell.recommend(reference="exact", numel=run.exact.size, **description)
    return pair(run.exact, *tol)


def tolmodel_assert_close(run, description):
    tol = run.cell.recommend(reference="exact", numel=run.exact.size)
    expected, dtype = torch.from_numpy(run.exact), TORCH_DTYPES[run.cell.dtype]
    return Assertion(
        run.exact,
        pair(run.exact, *tol).limit,
        lambda actual: tolmodel.assert_close(torch.from_numpy(actual).to(dtype), expected, tol),
    )


def torch_defaults(run, description):
    return pair(run.rounded, *library_defaults(run.cell.dtype)["torch"])


def jax_defaults(run, description):
    return pair(run.rounded, *library_defaults(run.cell.dtype)["JAX"])


def gpucheck(run, description):
    both = {bf16: 5e-2, fp16: 1e-2, fp32: 1e-4}[run.cell.dtype]
    return pair(run.rounded, both * math.sqrt(run.cell.k / 128), both)


def flash_attention(run, description):
    baseline = run.cell.torch(*run.operands)
    return Band(run.exact, 2 * np.abs(baseline - run.exact).max())


def gpuemu(run, description):
    """Calibrated for this very cell, on every correct kernel in the cell's other runs."""
    largest = [error for other in run.others for error in other.largest_errors]
    return Band(run.exact, 1.5 * np.percentile(largest, 95))


def composable_kernel(run, description):
    rtol = max(unit_roundoff(run.cell.dtype), run.cell.k * unit_roundoff(fp32))
    return pair(run.rounded, rtol * np.abs(run.rounded).max(), rtol)


def higham(run, description):
    return _error_bound(run, run.cell.k)


def higham_and_mary(run, description):
    return _error_bound(run, 6 * math.sqrt(run.cell.k))


def _error_bound(run, growth):
    """The bound is for the float32 accumulator; a 16-bit output adds its own rounding."""
    dtype = run.cell.dtype
    limit = growth * unit_roundoff(fp32) * run.cell.exact(*map(np.abs, run.operands))
    if dtype != fp32:
        cast = unit_roundoff(dtype) * np.maximum(np.abs(run.exact) + limit, dtype.smallest_normal)
        limit = limit + cast
    return Band(run.exact, limit)


OURS = {
    "tolmodel, defaults": tolmodel_defaults,
    "tolmodel, exact reference": tolmodel_exact,
    "tolmodel, kernel described": tolmodel_described,
    "tolmodel.assert_close": tolmodel_assert_close,
}
OTHERS = {
    "torch's defaults": torch_defaults,
    "JAX's defaults": jax_defaults,
    "gpucheck": gpucheck,
    "FlashAttention": flash_attention,
    "gpuemu": gpuemu,
    "composable_kernel": composable_kernel,
    "Higham and Mary": higham_and_mary,
    "Higham": higham,
}
