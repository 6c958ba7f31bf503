"""Where a kernel's inputs come from: a distribution, or the test's own tensors."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from tolmodel.describe import values
from tolmodel.formats import Array, Format, array_format, as_bytes, check_dense
from tolmodel.formats.arrays import library_of


class Distribution(ABC):
    """Independent draws, before they are rounded to the input format.

    Each is an increasing function of one standard normal score, which keeps far tails exact.
    """

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            checked = values.number(value, f"{type(self).__name__.lower()}'s {name}")
            object.__setattr__(self, name, checked)

    def __repr__(self) -> str:
        shown = (repr(value).removesuffix(".0") for value in self.parameters.values())
        return f"{type(self).__name__.lower()}({', '.join(shown)})"

    @property
    def parameters(self) -> dict[str, float]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    @abstractmethod
    def at_score(self, z: ArrayLike) -> Array:
        """The quantile at the standard normal score z."""

    @abstractmethod
    def score(self, x: ArrayLike) -> Array:
        """The inverse of `at_score`; infinite outside the support."""

    def sample(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> Array:
        return self.at_score(rng.standard_normal(shape))

    def beyond(self, size: Any) -> Array:
        """P(|x| > size)."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.minimum(ndtr(-self.score(size)) + ndtr(self.score(np.negative(size))), 1)


@dataclass(frozen=True, repr=False)
class Normal(Distribution):
    mean: float
    std: float

    def at_score(self, z: ArrayLike) -> Array:
        return self.mean + self.std * np.asarray(z, np.float64)

    def score(self, x: ArrayLike) -> Array:
        return (np.asarray(x, np.float64) - self.mean) / self.std


@dataclass(frozen=True, repr=False)
class Uniform(Distribution):
    low: float
    high: float

    def at_score(self, z: ArrayLike) -> Array:
        return self.low + (self.high - self.low) * ndtr(z)

    def score(self, x: ArrayLike) -> Array:
        return ndtri(np.clip((np.asarray(x, np.float64) - self.low) / (self.high - self.low), 0, 1))

    def sample(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.uniform(self.low, self.high, shape)


@dataclass(frozen=True, repr=False)
class Lognormal(Distribution):
    mean: float
    std: float

    def at_score(self, z: ArrayLike) -> Array:
        with np.errstate(over="ignore"):
            return np.exp(self.mean + self.std * np.asarray(z, np.float64))

    def score(self, x: ArrayLike) -> Array:
        with np.errstate(divide="ignore"):
            return (np.log(np.maximum(x, 0.0)) - self.mean) / self.std


@dataclass(frozen=True, repr=False)
class Constant(Distribution):
    value: float

    def at_score(self, z: ArrayLike) -> Array:
        return np.full(np.shape(z), self.value)

    def score(self, x: ArrayLike) -> Array:
        return np.where(np.asarray(x) >= self.value, np.inf, -np.inf)


def normal(mean: float = 0.0, std: float = 1.0) -> Distribution:
    """Inputs like `mean + std * randn(...)`."""
    return Normal(mean, std) if values.non_negative(std, "normal's std") else Constant(mean)


def uniform(low: float = 0.0, high: float = 1.0) -> Distribution:
    """Inputs like `low + (high - low) * rand(...)`."""
    described = Uniform(low, high)
    if described.low >= described.high:
        raise ValueError(f"uniform's low must be below its high; got low={low}, high={high}")
    return described


def lognormal(mean: float = 0.0, std: float = 1.0) -> Distribution:
    """Inputs like `exp(mean + std * randn(...))`: positive, with a heavy tail."""
    if values.non_negative(std, "lognormal's std"):
        return Lognormal(mean, std)
    return Constant(math.exp(mean))


def constant(value: float) -> Distribution:
    """Every input equal to `value`."""
    return Constant(value)


@dataclass(frozen=True, eq=False, repr=False)
class Given:
    """One of the test's own tensors or arrays: held without a copy, and only ever read."""

    array: Any

    def __repr__(self) -> str:
        dtype = self.array.dtype
        return f"<{getattr(dtype, 'name', str(dtype).removeprefix('torch.'))} {self.shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """torch cannot unpickle its fp8 tensors, so they travel as bytes."""
        if hasattr(self.array, "detach") and "float8" in str(self.array.dtype):
            return _from_bytes, (as_bytes(self.array), self.array.dtype)
        return Given, (self.array,)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def format(self) -> Format:
        return array_format(self.array, "inputs")

    @property
    def library(self) -> str:
        return library_of(self.array)


def _from_bytes(tensor: Any, dtype: Any) -> Given:
    return Given(tensor.view(dtype))


Input = Distribution | Given


def as_input(value: Any, argument: str) -> Input:
    if isinstance(value, Distribution | Given):
        return value
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        check_dense(value, argument)
        if (count := math.prod(value.shape)) > values.MAX_SIZE:
            raise ValueError(
                f"{argument} has {count:.3g} elements; the limit is {values.MAX_SIZE:.0e}"
            )
        return Given(value.detach() if hasattr(value, "detach") else value)
    raise TypeError(
        f"{argument} must be tolmodel.normal(...), uniform(...), lognormal(...), constant(...), "
        f"a tensor or an array; got {value!r:.60}"
    )


def as_inputs(value: Any, argument: str) -> tuple[Input, ...]:
    several = value if isinstance(value, tuple | list) else (value,)
    if len(several) == 3 and several[2] is None:
        several = several[:2]  # As in (x, layer.weight, layer.bias), for a layer with no bias.
    return tuple(as_input(one, argument) for one in several)
