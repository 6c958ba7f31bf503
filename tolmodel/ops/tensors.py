"""What the reductions share in reading the test's own tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tolmodel.describe import layout
from tolmodel.describe.inputs import Given
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, as_float64, tf32
from tolmodel.model.numerics import power_below
from tolmodel.model.sums.comparison import Side, view_pairs
from tolmodel.model.sums.operand_shifts import OperandShifts
from tolmodel.model.sums.row_features import Reader
from tolmodel.model.sums.tensor_summary import Survey


class Tensors:
    """A problem's tensors, checked, and read in multiples of a power of two near their largest."""

    def __init__(self, problem: Problem, sides: Sequence[Side]) -> None:
        self.problem, self._sides = problem, sides
        self.given = [operand for operand in problem.inputs if isinstance(operand, Given)]
        count = len(sides[0].dtypes)
        formats = problem.dtypes * (len(self.given) // len(problem.dtypes))
        tops = [layout.largest_magnitude(*pair) for pair in zip(self.given, formats, strict=True)]
        # The ranks of a collective are one operand in several tensors.
        self.units = [power_below(max(tops[i::count])) for i in range(count)]
        self.unit = math.prod(self.units)
        if not 0 < self.unit < math.inf:
            raise ValueError("the products of these inputs are outside the range of float64")
        pairs = [pair for pair in view_pairs(problem, *sides) if pair[0] != pair[1]]
        # Only 16-bit and narrower subnormals are large enough for a product to notice.
        narrow = count > 1 and not all(fmt.holds(tf32) for fmt in problem.dtypes)
        self.shifts = [
            OperandShifts({(a[i], b[i]) for a, b in pairs}, formats[i] if narrow else None)
            for i in range(count)
        ]

    def survey(self, n: int, elements: int) -> Survey:
        return Survey(n, self.unit, self._sides, elements)

    def read(self, operand: int, piece: Any) -> Array:
        """A piece of an operand, whose last axis is the one that is reduced."""
        raw = as_float64(piece)
        self.shifts[operand].observe(raw, self.units[operand])
        fmt = self.problem.dtypes[operand]
        stored = all(fmt.holds(given.format) for given in self.given[operand :: len(self.units)])
        return (raw if stored else fmt.round(raw)) * (1 / self.units[operand])

    def row_readers(
        self, shape: Sequence[int], terms: Callable[[tuple[slice, ...]], Array]
    ) -> Iterator[Reader]:
        """Readers for the rows of an array of this shape, whose pieces `terms` gives."""
        for rows in layout.pieces(shape[:-1], max(layout.PIECE // shape[-1], 1)):

            def read(start: int, stop: int, rows: tuple[slice, ...] = rows) -> Array:
                return terms((*rows, slice(start, stop))).reshape(-1, stop - start)

            yield read
