"""What the comparison needs to know of a set of sums, whether drawn at random or given."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Array, Format, Rounding
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.sums.summation_trees import Level, Plan

# The roundings that take an operand from its source to the form that a kernel multiplies.
View = tuple[tuple[Format, Rounding], ...]


def seen_as(x: Array, view: View) -> Array:
    """x after each of the view's roundings in turn."""
    for fmt, rounding in view:
        x = fmt.round(x, rounding)
    return x


@dataclass(frozen=True)
class Stage:
    """What one level contributes: its error, and the largest magnitude that it holds."""

    level: Level
    roundings: int
    error: Error
    peak: Array


class Sums(ABC):
    """Scenarios for sums of n terms. Magnitudes are in multiples of `unit`, a power of two.

    `total` is the exact sum, and `value` that sum with the bias added, if there is one.
    `squares` is the sum of the squared terms, and `halves` that of the two half sums squared.
    """

    n: int
    unit: float
    weight: Array
    total: Array
    value: Array
    squares: Array
    halves: Array
    # E|value|, the size of an ordinary term, and one term for each scenario.
    magnitude: float
    typical_term: float
    one_term: Array
    # Whether the terms are so alike that they all round the same way.
    alike: Any

    @property
    def example(self) -> Array:
        """A result of each scenario with all its bits, where `value` may be only a bound."""
        return self.value

    @property
    def bias_size(self) -> Array:
        """The magnitude of the bias that each scenario adds to its sum."""
        return np.abs(self.value - self.total)

    @abstractmethod
    def stages(self, plan: Plan, *, last_is_cast: bool, variant: str = "forward") -> list[Stage]:
        """Each level's error, innermost first.

        With `last_is_cast` the last rounding is left out, as the distribution treats it exactly.
        The variant "reversed" walks the terms backward, and "from bias" starts from the bias.
        """

    @abstractmethod
    def input_error(self, actual: Sequence[View], expected: Sequence[View]) -> Error:
        """The difference that the two sides' views of each operand make to the sum."""

    def flushed(self, formats: Collection[Format]) -> Error:
        """The error of taking the subnormal operands of these formats as zero."""
        return Error()

    @abstractmethod
    def tie_chance(self, kernel: Kernel) -> Any:
        """The chance that a result sits at the worst place in its cell of the output format."""
