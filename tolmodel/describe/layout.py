"""Rearranging and reading the test's own tensors a piece at a time, torch or numpy alike."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from tolmodel.describe import values
from tolmodel.describe.inputs import Given
from tolmodel.formats import Format, as_float64

# Elements in one piece: small enough for the processor's cache, large enough to hide the calls.
PIECE = 2**17


def native(given: Given) -> Any:
    """A torch tensor as it is, and anything else as a numpy array."""
    return given.array if hasattr(given.array, "detach") else np.asarray(given.array)


def broadcast(array: Any, shape: Sequence[int]) -> Any:
    return array.expand(*shape) if hasattr(array, "expand") else np.broadcast_to(array, shape)


def as_dims(value: Any, argument: str) -> int | tuple[int, ...]:
    if isinstance(value, tuple | list):
        return tuple(values.integer(dim, argument) for dim in value)
    return values.integer(value, argument)


def axis(dim: int, shape: Sequence[int]) -> int:
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim={dim} is out of range for inputs of shape {tuple(shape)}")
    return dim % len(shape)


def reduced_last(given: Given, dims: int | tuple[int, ...]) -> Any:
    """The array with the reduced axes as one, at the end."""
    array, shape = native(given), given.shape
    last = sorted({axis(dim, shape) for dim in (dims if isinstance(dims, tuple) else (dims,))})
    kept = [i for i in range(len(shape)) if i not in last]
    moved = (
        array.permute(*kept, *last) if hasattr(array, "permute") else array.transpose(*kept, *last)
    )
    return moved.reshape(*(shape[i] for i in kept), math.prod(shape[i] for i in last))


def pieces(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cut an array of this shape into pieces of at most `most` elements."""
    steps = []
    for size in reversed(shape):
        steps.append(max(min(size, most), 1))
        most //= steps[-1]
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, reversed(steps), strict=True)
    ]
    return product(*cuts)


def slabs(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Matching pieces of arrays of one shape. Slicing copies nothing, whatever the strides."""
    if math.prod(arrays[0].shape) <= PIECE // 2:
        return iter([arrays])
    return (tuple(array[i] for array in arrays) for i in pieces(arrays[0].shape, PIECE // 2))


def largest_magnitude(given: Given, fmt: Format, name: str = "inputs") -> float:
    """The largest magnitude, after refusing values that no tolerance can cover."""
    array, largest = native(given), 0.0
    for piece in pieces(given.shape, PIECE):
        part = as_float64(array[piece])
        top = max(part.max(), -part.min())
        if not math.isfinite(top):
            kind = "NaN" if np.isnan(part).any() else "an infinity"
            raise ValueError(f"{name} holds {kind}; a tolerance needs finite values")
        largest = max(largest, float(top))
    if np.isinf(fmt.round(largest)):
        raise ValueError(f"{name} reaches {largest:g}, which overflows {fmt}")
    return largest
