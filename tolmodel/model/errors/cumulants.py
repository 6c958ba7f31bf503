"""The one currency of the engine: a rounding error summarised by its cumulants."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import ndtr

from tolmodel.formats import Array


@dataclass(frozen=True)
class Error:
    """An error in each of several scenarios; every field is an array or a scalar.

    Its mean is within `bias_radius` of `bias`. About that mean it has the cumulants `variance`,
    `third` and `fourth` (counted only where positive), and never departs from it by more than
    `cap`.
    All six add when independent errors do.
    """

    bias: Any = 0.0
    bias_radius: Any = 0.0
    variance: Any = 0.0
    third: Any = 0.0
    fourth: Any = 0.0
    cap: Any = 0.0

    @classmethod
    def normal(cls, bias: Any, deviation: Any) -> "Error":
        return cls(bias=bias, variance=np.square(deviation), cap=np.where(deviation, np.inf, 0.0))

    def map(self, function: Any, *others: "Error") -> "Error":
        """Apply a function field by field."""
        return Error(*map(function, *(vars(error).values() for error in (self, *others))))

    def __add__(self, other: "Error") -> "Error":
        return self.map(_add, other)

    def __neg__(self) -> "Error":
        return replace(self, bias=-self.bias, third=-self.third)

    def __sub__(self, other: "Error") -> "Error":
        return self + -other

    def repeated(self, count: Any) -> "Error":
        """The sum of `count` independent copies."""
        return self.map(lambda value: value * count)

    def scaled(self, factor: Any) -> "Error":
        """The error of the value times a positive factor."""
        square = factor * factor
        powers = Error(factor, factor, square, square * factor, square * square, factor)
        return self.map(np.multiply, powers)

    def or_none(self) -> "Error":
        """This error or any part of it: the mean may lie anywhere from here to zero."""
        return envelope(self, Error())


def _add(a: Any, b: Any) -> Any:
    """Most fields are a plain zero most of the time, and adding one would copy an array."""
    if type(b) is float and not b:
        return a
    return b if type(a) is float and not a else a + b


def envelope(*errors: Error) -> Error:
    """An error that covers each of several kernels, scenario by scenario."""
    if len(errors) == 1:
        return errors[0]
    low = reduce(np.minimum, (error.bias - error.bias_radius for error in errors))
    high = reduce(np.maximum, (error.bias + error.bias_radius for error in errors))
    third = reduce(lambda a, b: np.where(abs(a) > abs(b), a, b), (e.third for e in errors))
    widest = reduce(lambda a, b: a.map(np.maximum, b), errors)
    return replace(widest, bias=(low + high) / 2, bias_radius=(high - low) / 2, third=third)


class Tail:
    """P(error - mean > x), from the cumulants.

    Normal in the main. A positive fourth cumulant means rare large errors: the variance is then
    taken as gamma distributed, and its large-deviation exponent replaces z^2 / 2. A third
    cumulant stretches the quantile to sigma z + third z^2 / (6 variance) (Cornish and Fisher).
    """

    def __init__(self, error: Error) -> None:
        noisy = error.variance > 0
        variance = np.where(noisy, error.variance, 1.0)
        self.deviation = np.sqrt(variance)
        self.cap = np.where(noisy, error.cap, 0.0)
        self._stretch = np.abs(error.third) / variance / self.deviation * (4 / 6)
        # The gamma distribution's shape; beyond 1e6 it is normal to more digits than matter.
        self._shape = 3 / np.maximum(error.fourth / variance / variance, 3e-6)

    def beyond(self, x: Array) -> tuple[Array, Array]:
        """For x >= 0: the chance of exceeding x, and the mean excess of what does."""
        t = np.minimum(x / self.deviation, 1e30)
        shape = self._shape
        root = np.sqrt(shape * (shape + 2 * t * t)) - shape
        exponent = np.maximum(root - shape * np.log1p(root / (2 * shape)), 0)
        z = np.minimum(np.sqrt(2 * exponent), 2 * t / (1 + np.sqrt(1 + self._stretch * t)))
        # A small shape is the chance of any error at all; this is the tail's limit as it vanishes.
        rarity = np.minimum(shape * np.sqrt(4 * np.pi / np.maximum(exponent, 1)), 1)
        # Birnbaum's bound on the normal mean excess, in the units of x. Where the tail is
        # exponential instead, 2 t / z^2 is its decay length.
        normal_excess = np.minimum((np.sqrt(z * z + 4) - z) / 2, np.sqrt(2 / np.pi))
        ratio = np.maximum(t / np.maximum(z, 1e-9), 1)
        excess = self.deviation * normal_excess * (2 * ratio - 1)
        room = self.cap - x
        return np.where(room > 0, ndtr(-z) * rarity, 0.0), np.clip(room, 0, excess)
