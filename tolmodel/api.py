"""The public calls."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from tolmodel import ops
from tolmodel.describe.orders import Blocked
from tolmodel.errors import ToleranceWarning
from tolmodel.report.judgement import Audit
from tolmodel.report.tolerance import Tolerance

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Description(TypedDict, total=False):
    """The keywords of every op, for editors and type checkers. Each op checks its own."""

    # Sizes and options.
    n: int
    random_bits: int
    ulps: float
    scale: float
    world_size: int
    k: int
    m: int
    batch: int
    in_channels: int
    kernel_size: int | Sequence[int]
    groups: int
    stride: int | Sequence[int]
    padding: int | Sequence[int] | str
    dilation: int | Sequence[int]
    seq_len: int
    head_dim: int
    causal: bool
    bias: Any
    bias_after_cast: bool
    dim: int | Sequence[int]
    index: Any
    style: str
    # Where the kernel rounds.
    out_dtype: object
    accum_dtype: object
    order: str | Blocked
    rounding: str
    accum_rounding: str
    split_k: int
    reduce_dtype: object
    input_precision: object
    input_rounding: str
    hardware: str
    fast_accum: bool
    # The test around it.
    inputs: Any
    numel: int
    reference: object
    flake_rate: float


def recommend(op: str, dtype: object = None, **description: Unpack[_Description]) -> Tolerance:
    """The narrowest safe pair for `|actual - expected| <= atol + rtol * |expected|`.

    For a correct kernel and inputs as described, the chance that any compared element breaks the
    inequality is at most `flake_rate`. With the kernel left undescribed, torch's own op passes.

        tol = recommend("sum", "bf16", n=4096)
        torch.testing.assert_close(actual, expected, **tol)
        print(tol.explain())

    Args:
        op: "sum", "matmul", "cast", "sr_mean", ...; `tolmodel --help` lists them all.
        dtype: The format of the inputs, as a dtype or a name; for a cast, the format rounded to.
            May be left out when `inputs` are tensors.
        n, k, world_size, ...: The op's sizes.
        out_dtype, accum_dtype: The result's format (`dtype`) and the accumulator's (float32).
        order: "sequential", "tree", `blocked(size)` or "any" (the default).
        rounding, accum_rounding: "nearest" (the default), "stochastic" or "truncate".
        split_k, reduce_dtype: How many partial sums, and the format that they are added in.
        input_precision, input_rounding, hardware, fast_accum: How a GPU multiplies.
        inputs: `normal()` (the default), `uniform(low, high)`, `lognormal(mean, std)`,
            `constant(value)` or the test's own tensors; a tuple gives one for each operand.
        numel: How many elements the assertion compares (2**20).
        reference: What `expected` is: "kernel" (the default), "exact", "rounded", "unquantized",
            a dtype to run the op in, or a dict of the arguments in which another kernel differs.
        flake_rate: The accepted chance that a correct kernel fails a run (1e-6).

    Raises:
        ValueError, TypeError: A bad argument, named with the nearest valid choice.
        NoUsefulTolerance: Overflow or NaN leaves no finite pair.
    """
    tol = _solve(op, dtype, description)
    for warning in tol.warnings:
        warnings.warn(warning, ToleranceWarning, stacklevel=2)
    return tol


def audit(
    op: str | None = None,
    dtype: object = None,
    *,
    atol: float,
    rtol: float,
    **description: Unpack[_Description],
) -> Audit:
    """Judge an existing pair: how often it flakes, which faults it misses, what to use instead.

    The test is described as for `recommend`. The pair is flaky if a correct kernel may fail it more
    often than `flake_rate`. The rate found is exact for "sr_mean", and else an upper estimate.

        print(audit("sum", "float32", n=2**20, numel=1, atol=1e-6, rtol=1e-5).explain())
    """
    if op is None:
        raise TypeError("audit needs op, the name of the operation under test")
    return _solve(op, dtype, description).audit(atol=atol, rtol=rtol)


def _solve(op: str, dtype: object, description: Mapping[str, Any]) -> Tolerance:
    problem = ops.describe(op, {"dtype": dtype, **description})
    return Tolerance(problem, *ops.solve(problem))
