"""How far the rows of a given operand move between two views of it, such as float32 and TF32."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from tolmodel.describe import layout
from tolmodel.formats import Array
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.sums.base import View, seen_as


class OperandShifts:
    """The worst row so far for each pair of views, relative to the row's root mean square."""

    def __init__(self, pairs: Collection[tuple[View, View]]) -> None:
        # The most that a row gains, loses, scatters and is offset by.
        self.worst = {pair: np.zeros(4) for pair in pairs}
        # The largest mean of a row: how much of the other operand's offset reaches the sum.
        self.one_sided = 0.0

    def observe(self, operand: Array, unit: float) -> None:
        """Take in unrounded rows, which lie along the last axis."""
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
