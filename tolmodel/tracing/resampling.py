"""Interpolation, whose main error is that of its coordinates times the local slope.

A coordinate c takes three roundings (a scale, a product and a shift), so its deviation is u * c.
"""

import math

import torch
from torch import Tensor

from tolmodel.tracing.context import Arguments, Context
from tolmodel.tracing.noise import unit
from tolmodel.tracing.reductions import kept_if_small, passed

# grid_sample's modes, and its padding that reflects.
_BILINEAR, NEAREST, _BICUBIC = range(3)
_REFLECTION = 2
# The cubic kernel, 1.25 t^3 - 2.25 t^2 + 1, is steepest at t = 0.6. The linear one's slope is 1.
_CUBIC_SLOPE = 1.35
# What the arithmetic along one axis adds, in (u * value)^2. A linear one rounds a weight, the
# products and a sum. A cubic's two outer weights are what is left of terms near 4: 4u each.
_LINEAR_VARIANCE, _CUBIC_VARIANCE = 1, 2 * 4**2


def interpolated(at: Context, a: Arguments, out: Tensor) -> None:
    node, x, cubic = at.node, a["self"], "cubic" in at.node.name
    # Unlike a cubic's, these weights are positive, so they can average variances.
    linear = getattr(torch.ops.aten, node.name.replace("cubic", "linear"))

    def find() -> Tensor:
        moved = torch.zeros_like(x)
        for axis in range(2, x.ndim):
            ends = x.narrow(axis, 0, 1), x.narrow(axis, -1, 1)
            steps = x.diff(1, axis, *ends).square().unfold(axis, 2, 1).amax(-1)
            moved += steps * _coordinates(x, axis).square()
        variance = unit(node.wide) ** 2 * _variance(moved, x.square(), cubic=cubic)
        if node.narrow != node.wide:
            # The weights are stored in the narrow format.
            variance += node.narrow.unit_roundoff**2 / 3 * x.square()
        source = _widest_nearby(variance) if cubic else variance
        return linear(*(a | {"self": source}).values()).sqrt()

    if out.numel():
        at.noise.add(out, kept_if_small(at, "deviation", find))


def interpolated_backward(at: Context, a: Arguments, out: Tensor) -> None:
    """A moved coordinate hands part of a gradient from one neighbour to the next."""
    node = at.node

    def find() -> Tensor:
        squared = passed(node, a) | {"grad_output": a["grad_output"].square()}
        squares = _widest_nearby(node.op(**squared).abs())
        reach = sum(_coordinates(out, axis).square() for axis in range(2, out.ndim))
        # In `squares` each term has its weight, which is a half on average.
        variance = _variance(2 * squares * reach, squares, cubic="cubic" in node.name)
        return variance.sqrt() * unit(node.wide)

    if out.numel():
        at.noise.add(out, kept_if_small(at, "deviation", find))


def grid_sampled(at: Context, a: Arguments) -> Tensor:
    """Some of torch's kernels work out the coordinates in the narrow format."""
    node = at.node
    if not at.noise:
        return node.op(**a)
    u, grid, cubic = unit(node.narrow), a["grid"].clone(), a["interpolation_mode"] == _BICUBIC
    # A reflection takes as many roundings again.
    size = u * math.sqrt(1 + (a["padding_mode"] == _REFLECTION))
    at.noise.add(grid, lambda g: (g.abs() + 1) * size)
    out = node.op(**a | {"grid": grid})
    squares = a["input"].square()
    source = _widest_nearby(squares) if cubic else squares
    near = node.op(**a | {"input": source, "interpolation_mode": _BILINEAR})
    at.noise.add(out, _variance(0.0, near, cubic=cubic).sqrt() * u)
    return out


def _variance(moved: Tensor | float, squares: Tensor, *, cubic: bool) -> Tensor:
    """In u^2, from the squares of slope times coordinate and of the values."""
    slope, each = (_CUBIC_SLOPE, _CUBIC_VARIANCE) if cubic else (1, _LINEAR_VARIANCE)
    return squares * (each * (squares.ndim - 2)) + moved * slope**2


def _coordinates(x: Tensor, axis: int) -> Tensor:
    """The largest that is rounded on the way to each place along an axis."""
    return torch.arange(1, x.shape[axis] + 1).to(x).view(-1, *[1] * (x.ndim - 1 - axis))


def _widest_nearby(x: Tensor) -> Tensor:
    pool = getattr(torch.nn.functional, f"max_pool{x.ndim - 2}d")
    return pool(x, 3, 1, 1)
