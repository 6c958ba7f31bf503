"""How far the rows of a given operand move between two views of it, such as float32 and TF32."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolmodel.describe import layout
from tolmodel.formats import Array, Format
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.sums.base import View, seen_as


@dataclass
class Subnormals:
    """The most that an operand's rows have of each of these, in the operand's unit."""

    format: Format | None
    # Of all its values: the largest, the sum of squares, and the mean over the root mean square.
    largest: float = 0.0
    power: float = 0.0
    one_sided: float = 0.0
    # Of its subnormals: the smallest normal number where there are any, and their |sum|.
    limit: float = 0.0
    total: float = 0.0
    # Over the row's sum of squares: theirs, and theirs as a matrix unit aligns them.
    share: float = 0.0
    aligned_share: float = 0.0

    def observe(self, operand: Array, unit: float) -> None:
        if self.format is None:
            return
        rows, limit = operand.reshape(-1, operand.shape[-1]), self.format.smallest_normal
        for piece in layout.pieces(rows.shape[:1], layout.PIECE // rows.shape[1]):
            x, size = rows[piece], np.abs(rows[piece])
            power = np.einsum("ij,ij->i", x, x) + 1e-300
            found = {
                "largest": size.max() / unit,
                "power": power.max() / unit**2,
                "one_sided": np.max(np.abs(x.sum(1)) / np.sqrt(x.shape[1] * power)),
            }
            if (tiny := (size < limit) & (size > 0)).any():
                found |= {
                    "limit": limit / unit,
                    "total": np.abs(np.sum(x, 1, where=tiny)).max() / unit,
                    "share": np.max(np.sum(x * x, 1, where=tiny) / power),
                    "aligned_share": np.max(tiny.sum(1) * limit**2 / power),
                }
            vars(self).update({name: max(vars(self)[name], x) for name, x in found.items()})


def aligned_squares(operands: Sequence[Subnormals], squares: Array) -> Any:
    """What subnormal factors add to a sum of squared products, as a matrix unit aligns them."""
    if not any(one.limit for one in operands):
        return 0.0
    a, b = operands
    relative = (1 + a.aligned_share) * (1 + b.aligned_share) - 1
    absolute = (a.limit**2 * b.power * (1 + b.aligned_share)) + b.limit**2 * a.power
    return np.minimum(relative * squares, absolute)


def flushed_sum(
    operands: Sequence[Subnormals], formats: Collection[Format], squares: Array, n: int
) -> Error:
    """The error of flushing: one subnormal may meet the largest factor, and the rest any."""
    error = Error()
    for one, other in zip(operands, operands[::-1], strict=True):
        if one.limit and one.format in formats:
            mean = other.one_sided * math.sqrt(other.power / n)
            variance = np.minimum(one.share * squares, one.limit**2 * other.power)
            radius = one.limit * other.largest + one.total * mean
            error += Error(bias_radius=radius, variance=variance, cap=np.sqrt(n * variance))
    return error


class OperandShifts:
    """The worst row so far for each pair of views, relative to the row's root mean square."""

    def __init__(
        self, pairs: Collection[tuple[View, View]], multiplied: Format | None = None
    ) -> None:
        """With `multiplied`, the format of a product's operand, its subnormals are measured too."""
        self.subnormals = Subnormals(multiplied)
        # The most that a row gains, loses, scatters and is offset by.
        self.worst = {pair: np.zeros(4) for pair in pairs}
        # The largest mean of a row: how much of the other operand's offset reaches the sum.
        self.one_sided = 0.0

    def observe(self, operand: Array, unit: float) -> None:
        """Take in unrounded rows, which lie along the last axis."""
        self.subnormals.observe(operand, unit)
        if not self.worst:
            return
        operand, n = operand.reshape(-1, operand.shape[-1]), operand.shape[-1]
        for piece in layout.pieces(operand.shape[:1], layout.PIECE // n):
            raw = operand[piece]
            views = {view for pair in self.worst for view in pair}
            seen, rows = {view: seen_as(raw, view) / unit for view in views}, raw / unit
            power, total = np.einsum("ij,ij->i", rows, rows) + 1e-300, rows.sum(axis=1)
            self.one_sided = max(self.one_sided, float((np.abs(total) / np.sqrt(n * power)).max()))
            for (mine, theirs), worst in self.worst.items():
                shift = seen[mine] - seen[theirs]
                gain = np.einsum("ij,ij->i", shift, rows) / power
                scatter = np.einsum("ij,ij->i", shift, shift) / power
                offset = np.abs(shift.sum(axis=1) - gain * total) / np.sqrt(n * power)
                np.maximum(worst, np.max([gain, -gain, scatter, offset], axis=1), out=worst)


def shifted_sum(
    operands: Sequence[OperandShifts],
    pairs: Sequence[tuple[View, View]],
    total: Array,
    squares: Array,
    n: int,
) -> Error:
    """What the operands' shifts do to sums of n terms with these totals and sums of squares."""
    gained = lost = variance = largest = offsets = 0.0
    for operand, (mine, theirs) in zip(operands, pairs, strict=True):
        gain, loss, scatter, offset = operand.worst[mine, theirs]
        # One term may outweigh the rest, so the worst place in a binade is assumed. Only
        # subnormals can make a row's measured scatter larger than that.
        differing = {*mine} ^ {*theirs}
        bound = max((f.unit_roundoff if m == "nearest" else f.eps for f, m in differing), default=0)
        gained, lost = gained + gain, lost + loss
        variance += max(bound * bound / 3, scatter)
        largest += max(bound, math.sqrt(scatter))
        offsets += offset * math.prod(other.one_sided for other in operands if other is not operand)
    absolute_sum = np.sqrt(n * squares)
    return Error(
        bias=(gained - lost) / 2 * total,
        bias_radius=(gained + lost) / 2 * total + offsets * absolute_sum,
        variance=variance * squares,
        cap=largest * absolute_sum,
    )
