"""The errors that compound pointwise ops, softmax and layer norm make before their last rounding.

A rounding errs by at most u times its result, so its deviation is at most u / sqrt(3) times that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tolmodel.model.sums.closed_form import SumTerms
from tolmodel.tracing.noise import gain, pieces
from tolmodel.tracing.reductions import (
    Arguments,
    add_in_sequence,
    add_sum_error,
    kept_if_small,
    negligible,
    some_rows,
    terms_of,
)

if TYPE_CHECKING:
    from tolmodel.tracing.run import Context


def one_rounding(at: Context) -> float:
    """The relative deviation of one rounding in the format that the op computes in."""
    return at.node.wide.unit_roundoff * gain(at.node.wide) / math.sqrt(3)


def cancelling(at: Context, a: Arguments, out: Tensor, least: float = 0.0) -> None:
    """A library function and a sum inside, whose terms are about as large as the first operand."""
    if at.dominated and at.node.name in ("addcmul", "addcdiv", "lerp"):
        return
    first = next(iter(a.values()))
    if not isinstance(first, Tensor) or least:
        first = out.new_tensor(max(least, abs(a.get("start") or 0)))
    size = 2 * one_rounding(at) * at.noise.library_ulps
    at.noise.add(out, lambda _, x: x.abs() * size, first)


def saturating(at: Context, a: Arguments, out: Tensor) -> None:
    """The slope of x * s(x) holds x * (1 - s), which errs by x roundings until s rounds to 1."""
    cancelling(at, a, out)
    digits, size = -math.log(at.node.wide.unit_roundoff), 2 * one_rounding(at)

    def lever(x: Tensor) -> Tensor:
        if a.get("approximate") != "tanh":
            return x.clamp(0, digits) * (at.node.name != "gelu_backward")
        # Here s is a tanh of 0.8 x + 0.036 x^3, on both sides, and its slope comes in too.
        x = x.abs().clamp_(max=(digits / 0.036) ** (1 / 3))
        return x * (0.8 + 3 * 0.036 * x * x)

    at.noise.add(out, lambda _, g, x: g.abs() * lever(x) * size, a["grad_output"], a["self"])


def scaled_operand(at: Context, a: Arguments, out: Tensor) -> None:
    """`self + alpha * other`, whose product may be rounded before the sum."""
    other = a["self" if at.node.name == "rsub" else "other"]
    term = (torch.as_tensor(other, dtype=out.dtype, device=out.device) * a["alpha"]).nan_to_num(
        0, 0, 0
    )
    out -= term
    at.noise.round(term, at.node.narrow)
    out += term


def subnormal(at: Context, a: Arguments, out: Tensor) -> None:
    at.noise.round(out, at.node.narrow, below=at.node.narrow.smallest_normal)


def complex_parts(at: Context, a: Arguments, out: Tensor) -> None:
    """Each part is a sum of products, which errs with the modulus."""
    at.noise.add(out, lambda z: z.abs() * one_rounding(at))


def stated_ulps(ulps: float) -> Callable[..., None]:
    def inner(at: Context, a: Arguments, *outs: Tensor | None) -> None:
        for out, fmt in zip(outs, at.node.formats, strict=True):
            if out is not None and fmt is not None:
                at.noise.round(out, fmt, 2 * ulps)

    return inner


def _row_error(at: Context, terms: SumTerms, x: Tensor, axes: list[int]) -> Tensor:
    """One draw of the error of each row's sum."""
    total = x.sum(axes, keepdim=True)
    size = (
        terms.total * total.square() + terms.squares * x.square().sum(axes, keepdim=True)
    ).sqrt()
    return size * at.noise.normal(size) + total * (terms.drift * at.noise.bias())


def _axis(a: Arguments, out: Tensor) -> tuple[int, int]:
    return (a["dim"] % out.ndim, out.shape[a["dim"]]) if out.numel() > 1 else (0, 0)


def softmax(at: Context, a: Arguments, out: Tensor) -> None:
    axis, n = _axis(a, out)
    if n and axis != out.ndim - 1:
        # Along another axis, torch's CPU kernel stores each exponential before it divides.
        at.noise.add(out, lambda p: p * (at.node.narrow.unit_roundoff / math.sqrt(3)))
    if not n or (at.node.narrow != at.node.wide and n <= 2**12):
        return  # A small relative error, which the last rounding dwarfs.
    terms, u = terms_of(at, n, rows=lambda: some_rows(out, [axis])), one_rounding(at)
    for (p,) in pieces(out, whole=[axis]):
        p *= 1 + _row_error(at, terms, p, [axis])
        # x - max is rounded, and a GPU rounds its product with log2(e); then exp and a division.
        at.noise.add(
            p,
            lambda p: (
                p.log().square_().add_(5).sqrt_().mul_(p).mul_(u * at.noise.library_ulps**0.5)
            ),
        )


def log_softmax(at: Context, a: Arguments, out: Tensor) -> None:
    axis, n = _axis(a, out)
    if not n:
        return
    node = at.node
    # torch's CPU kernel for the last axis rounds each row's sum, and then its logarithm.
    fmt = node.narrow if axis == out.ndim - 1 else node.wide
    log_sum = -out.amax(axis, keepdim=True)
    rounded = log_sum.exp()
    at.noise.round(rounded, fmt)
    at.noise.round(rounded.log_(), fmt, 1 if fmt != node.wide else 2 * at.noise.library_ulps)
    if fmt == node.wide or n > 2**12:
        terms, u = terms_of(at, n, rows=lambda: some_rows(out, [axis]).exp()), one_rounding(at)
        for y, x in pieces(out, a["self"], whole=[axis]):
            y += _row_error(at, terms, y.exp(), [axis])
            # Some kernels subtract max + log(sum) from x, and some subtract one after the other.
            at.noise.add(y, lambda y, x: torch.hypot(y, x - y) * u, x)
    out += log_sum - rounded


def softmax_backward(at: Context, a: Arguments, out: Tensor) -> None:
    """p * (g - sum(g * p)). CUDA rounds g * p to the narrow format first."""
    axis, n = _axis(a, out)
    narrow_product = at.noise.hardware != "cpu" and at.node.narrow != at.node.wide
    if not n or (negligible(at, n) and not narrow_product):
        return
    terms = terms_of(at, n, operands=at.node.wide)
    for dx, g, p in pieces(out, a["grad_output"], a["output"], whole=[axis]):
        product = g * p
        dx -= product
        at.noise.round(product, at.node.narrow if narrow_product else at.node.wide)
        dx += product + p * _row_error(at, terms, product, [axis])


def log_softmax_backward(at: Context, a: Arguments, out: Tensor) -> None:
    """g - exp(y) * sum(g)."""
    axis, n = _axis(a, out)
    if not n or negligible(at, n):
        return
    terms = terms_of(at, n, rows=lambda: some_rows(a["grad_output"], [axis]))
    size = 2 * one_rounding(at) * at.noise.library_ulps
    for dx, g, y in pieces(out, a["grad_output"], a["output"], whole=[axis]):
        dx += y.exp() * _row_error(at, terms, g, [axis])
        at.noise.add(dx, lambda dx, g: (g - dx).abs() * size, g)


def _normalized(a: Arguments) -> tuple[list[int], int, Tensor]:
    x, shape = a["input"], a["normalized_shape"]
    weight = x.new_ones(()) if a["weight"] is None else a["weight"]
    return list(range(x.ndim - len(shape), x.ndim)), math.prod(shape), weight


def layer_norm(at: Context, a: Arguments, out: Tensor, mean: Tensor, rstd: Tensor) -> None:
    axes, n, weight = _normalized(a)
    if not out.numel() or negligible(at, n):
        return
    terms, u = terms_of(at, n, rows=lambda: some_rows(a["input"], axes)), one_rounding(at)
    # The terms of a normalized row have a mean square of 1; those of its variance, about 3.
    offset = (mean * rstd).abs()
    shift = (
        terms.total * offset**2 + terms.squares * (1 + offset**2) / n + (u * offset) ** 2
    ).sqrt()
    shift = shift * at.noise.normal(shift) + offset * (terms.drift * at.noise.bias())
    # A running variance subtracts a rounded mean from each term. The root halves the error.
    stretch = (
        (terms.total + 3 * terms.squares / n + 4 * (u * offset) ** 2 / n**0.5) / 4 + 4 * u * u
    ).sqrt()
    stretch = stretch * at.noise.normal(stretch)
    for y, x, m, r, w, s, t in pieces(out, a["input"], mean, rstd, weight, shift, stretch):
        unit = (x - m).mul_(r)
        # x * rstd - mean * rstd, or (x - mean) * rstd; then the weight: three roundings.
        error = (unit.abs() + (m * r).abs()).mul_(at.noise.normal(y)).mul_(u * math.sqrt(3))
        y.addcmul_(error.addcmul_(unit, t).add_(s), w)
    mean += shift / rstd
    rstd *= 1 + stretch


def layer_norm_backward(
    at: Context, a: Arguments, dx: Tensor | None, dw: Tensor | None, db: Tensor | None
) -> None:
    axes, n, weight = _normalized(a)
    x, grad = a["input"], a["grad_out"]
    if not x.numel():
        return
    if dx is not None and not negligible(at, n):
        terms, u = terms_of(at, n, operands=at.node.wide), one_rounding(at)
        for out, g, v, m, r, w in pieces(dx, grad, x, a["mean"], a["rstd"], weight, whole=axes):
            # torch sums g * x and g apart, so a row far from zero cancels afterwards.
            g, scaled = g * w * r, v * r
            moved = _row_error(at, terms, g, axes) * (1 + (m * r).abs()) + _row_error(
                at, terms, g * scaled, axes
            )
            out += moved * (1 + (scaled - m * r).abs()) / n
            spread = g.square().mean(axes, keepdim=True).sqrt() * (1 + (m * r).square()) / n**0.5
            at.noise.add(out, (g.abs() + spread * (1 + scaled.abs())) * (2 * u))
    rows = x.numel() // n
    for name, out in (("weight", dw), ("bias", db)):

        def squares(name: str = name) -> Tensor:
            terms = grad if name == "bias" else (x - a["mean"]).mul_(a["rstd"]).mul_(grad)
            return torch.linalg.vector_norm(
                terms.reshape(rows, *x.shape[axes[0] :]), dim=0
            ).square()

        if out is not None:
            # On a CPU, each thread adds its rows in the format of the gradient.
            found = kept_if_small(at, name, squares)
            add_in_sequence(at, out, found, out.new_tensor(rows + 1), (rows * found).sqrt())
            add_sum_error(at, out, SumTerms(0, 3 * one_rounding(at) ** 2, 0), found)
