"""A binary floating-point format, and rounding onto its grid."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Rounding = Literal["nearest", "stochastic", "truncate", "floor"]
ROUNDING_WORDS = {
    "nearest": "to nearest",
    "stochastic": "stochastically",
    "truncate": "toward zero",
    "floor": "toward minus infinity",
}

_EXPONENT_BITS = np.int64(0x7FF << 52)


@dataclass(frozen=True, repr=False)
class Format:
    """A format with `precision` significant bits, the hidden one included.

    Normal numbers start at 2**min_exponent; below that the spacing stays the same.
    """

    name: str
    precision: int
    min_exponent: int
    max: float

    def __repr__(self) -> str:
        return self.name

    @property
    def eps(self) -> float:
        """The spacing just above 1: one ULP, relative."""
        return 2.0 ** (1 - self.precision)

    @property
    def unit_roundoff(self) -> float:
        """Half an ULP, relative: the most that rounding to nearest moves a normal number."""
        return 2.0**-self.precision

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.eps

    def holds(self, other: "Format") -> bool:
        """Whether every value of `other` is a value of this format."""
        return (
            self.precision >= other.precision
            and self.smallest_subnormal <= other.smallest_subnormal
            and self.max >= other.max
        )

    def spacing(self, x: ArrayLike, floor: float = 0.0) -> Array:
        """The step away from zero at x, or at the power of two `floor` if that is larger.

        The exponent is taken to have no upper limit.
        """
        binade = (np.asarray(x, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return np.maximum(binade, max(self.smallest_normal, floor)) * self.eps

    def round(
        self, x: ArrayLike, rounding: Rounding = "nearest", rng: np.random.Generator | None = None
    ) -> Array:
        """x rounded once onto the grid, ties to even. Overflow gives an infinity."""
        x = np.asarray(x, np.float64)
        step = np.minimum(self.spacing(x), self.spacing(self.max))
        with np.errstate(over="ignore"):
            steps = x / step
            if rounding == "nearest":
                steps = np.rint(steps)
            elif rounding == "truncate":
                steps = np.trunc(steps)
            elif rounding == "floor":
                steps = np.floor(steps)
            elif rng is None:
                raise ValueError("stochastic rounding needs rng, a numpy Generator")
            else:
                below = np.floor(steps)
                steps = below + (below + rng.random(x.shape) < steps)
            rounded = steps * step
        return np.where(np.abs(rounded) > self.max, np.copysign(np.inf, x), rounded)

    def index(self, x: ArrayLike) -> NDArray[np.int64]:
        """The signed number of steps from zero to x, a finite value of this format."""
        x = np.asarray(x, np.float64)
        step = self.spacing(x)
        binades = np.frexp(step)[1].astype(np.int64) - np.frexp(self.smallest_subnormal)[1]
        steps = (binades << (self.precision - 1)) + (np.abs(x) / step).astype(np.int64)
        return np.where(x < 0, -steps, steps)

    def value_at(self, index: ArrayLike) -> Array:
        """The inverse of `index`."""
        steps = np.abs(np.asarray(index, np.int64))
        binades = np.maximum((steps >> (self.precision - 1)) - 1, 0)
        significand = (steps - (binades << (self.precision - 1))).astype(np.float64)
        exponent = binades + self.min_exponent + 1 - self.precision
        return np.sign(index) * np.ldexp(significand, exponent.astype(np.int32))
