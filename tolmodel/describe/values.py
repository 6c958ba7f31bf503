"""Checks of plain argument values. Each takes the value and the argument's name."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from tolmodel.errors import suggestion

MAX_SIZE = 10**12
# With MAX_SIZE elements this is 1e-27 for each: 11 deviations, as far out as the model samples.
MIN_FLAKE_RATE = 1e-15

Choice = TypeVar("Choice")


def number(value: Any, argument: str) -> float:
    """A finite real number. Zero-dimensional tensors and arrays count."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number; got {value!r:.60}")
    if not -sys.float_info.max <= cast(float, value) <= sys.float_info.max:
        raise ValueError(f"{argument} must be finite, not NaN or infinite; got {value!r:.60}")
    return float(value)


def non_negative(value: Any, argument: str) -> float:
    if (checked := number(value, argument)) < 0:
        raise ValueError(f"{argument} must not be negative; got {value!r}")
    return checked


def size(value: Any, argument: str) -> int:
    """A whole number from 1 to MAX_SIZE. 1e6 counts as whole."""
    checked = number(value, argument)
    if not checked.is_integer():
        raise ValueError(f"{argument} must be a whole number; got {value!r}")
    if checked < 1:
        raise ValueError(f"{argument} must be at least 1; got {value!r}")
    if checked > MAX_SIZE:
        raise ValueError(f"{argument}={checked:g} is beyond the limit of {MAX_SIZE:.0e}")
    return int(checked)


def integer(value: Any, argument: str) -> int:
    if not (checked := number(value, argument)).is_integer():
        raise ValueError(f"{argument} must be a whole number; got {value!r}")
    return int(checked)


def flake_rate(value: Any, argument: str = "flake_rate") -> float:
    if not MIN_FLAKE_RATE <= (checked := number(value, argument)) < 1:
        raise ValueError(
            f"{argument} is a chance: at least {MIN_FLAKE_RATE:g} and below 1; got {value!r}"
        )
    return checked


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False; got {value!r:.60}")
    return bool(value)


def choice(value: Any, argument: str, choices: Mapping[str, Choice]) -> Choice:
    """What a name stands for, in any letter case."""
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be one of {', '.join(choices)}; got {value!r:.60}")
    name = value.strip().lower().replace("-", "_")
    if name not in choices:
        raise ValueError(f"{argument}={value!r} is not known. {suggestion(name, choices)}")
    return choices[name]
