"""Reading a comparison: every element against the band, and a sample for the averages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolmodel.describe import layout
from tolmodel.formats import (
    Array,
    along_modulus,
    array_format,
    as_float64,
    check_dense,
    gather,
    one_array,
)

# The limits on averages stop narrowing long before this many elements.
_SAMPLE = 2**17
# A piece and its four float64 temporaries stay in a core's cache.
_PIECE = 2**15


def as_array(values: Any, argument: str) -> Any:
    """A torch tensor or a numpy array of floats, without a copy."""
    if hasattr(values, "detach"):
        check_dense(values, argument)
        array = values.detach()
    elif (array := one_array(values, argument)).dtype.kind in "OSU":
        raise TypeError(f"{argument} must be a tensor, an array or a number; got {values!r:.60}")
    elif not hasattr(values, "dtype") and array.dtype.kind in "iu":
        array = array.astype(np.float64)
    array_format(array, argument)  # Refuses integer and complex arrays.
    return array


@np.errstate(all="ignore")
def as_real(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Two complex arrays as |expected|, and that moved by |actual - expected|. Others are kept."""
    kinds = [str(getattr(x, "dtype", type(x))) for x in (actual, expected)]
    if not all("complex" in kind for kind in kinds):
        return actual, expected
    a, e = (
        np.asarray(
            x.detach().cpu().cdouble().resolve_conj() if hasattr(x, "detach") else x, complex
        )
        for x in (actual, expected)
    )
    if a.shape != e.shape:
        return a.real, e.real
    stored = np.float32 if "complex64" in kinds[1] else np.float64
    size = np.abs(e).astype(np.float16 if "complex32" in kinds[1] else stored)
    # An infinity must be the same on both sides.
    moved = np.where(np.isfinite(e), along_modulus(a, e) - np.abs(e) + size, np.nan)
    return np.where(a == e, size, moved), np.asarray(size)


def as_pair(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Both sides as arrays of one shape, with something in them."""
    actual, expected = as_real(actual, expected)
    actual, expected = as_array(actual, "actual"), as_array(expected, "expected")
    if (shape := tuple(actual.shape)) != tuple(expected.shape):
        raise ValueError(f"shapes differ: actual is {shape}, expected {tuple(expected.shape)}")
    if not math.prod(shape):
        raise ValueError("actual and expected are empty, so there is nothing to look at")
    return actual, expected


def as_grid(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns: all axes but the last, and the last."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float
    # Its error over what the band allows; infinite for NaN.
    used: float
    allowed: float = math.nan


@dataclass
class Scan:
    """What a pass over every element found. `rows` and `columns` hold those outside the band."""

    rows: set[int]
    columns: set[int]
    outside: int = 0
    not_finite: int = 0
    worst: Element | None = None
    # The sum of the finite |expected|, and how many others there are.
    total: float = 0.0
    masked: int = 0
    largest: float = 0.0


def flat_pieces(*arrays: Any) -> Iterator[tuple[slice, list[Array]]]:
    """Matching parts of arrays of one shape, in float64, each with its place in the flat whole."""
    done = 0
    for piece in layout.pieces(tuple(arrays[0].shape), _PIECE):
        parts = [as_float64(array[piece]).reshape(-1) for array in arrays]
        yield slice(done, done := done + len(parts[0])), parts


def scan(
    actual: Any,
    expected: Any,
    atol: float,
    rtol: float,
    own: Callable[[slice, Array, Array], Array] | None = None,
) -> Scan:
    """NaN is always outside the band, and an infinity is unless both sides have it.

    `own` gives a second band for a piece's elements. The narrower one holds.
    """
    found, shape = Scan(set(), set()), tuple(actual.shape)
    columns = as_grid(shape)[1]
    for piece, (a, e) in flat_pieces(actual, expected):
        done = piece.start
        error, allowed = np.subtract(a, e), np.abs(e)
        total, largest = float(allowed.sum()), float(allowed.max())
        allowed *= rtol
        allowed += atol
        if own:
            np.fmin(allowed, own(piece, a, e), out=allowed)
        passes = np.abs(error, out=error) <= allowed
        if not math.isfinite(total):
            finite = np.isfinite(e)
            passes, total = np.where(finite, passes, a == e), float(np.abs(e[finite]).sum())
            found.masked += int(np.sum(~finite))
            largest = float(np.abs(e[finite]).max(initial=0))
        found.total, found.largest = found.total + total, max(found.largest, largest)
        if not passes.all():
            bad = np.flatnonzero(~passes)
            used = np.nan_to_num(error[bad] / allowed[bad], nan=np.inf, posinf=np.inf)
            found.outside += len(bad)
            found.not_finite += int(np.sum(~(np.isfinite(a[bad]) & np.isfinite(e[bad]))))
            for seen, places in zip(
                (found.rows, found.columns), np.divmod(done + bad, columns), strict=True
            ):
                # More lines than this are no pattern, and would take unbounded memory.
                if len(seen) <= _PIECE:
                    seen.update(np.unique(places).tolist())
            if found.worst is None or used.max() > found.worst.used:
                place = bad[used.argmax()]
                index = tuple(map(int, np.unravel_index(done + place, shape)))
                figures = a[place], e[place], used.max(), allowed[place]
                found.worst = Element(index, *map(float, figures))
    return found


def sample(*arrays: Any, size: int = _SAMPLE) -> list[Array]:
    """The same randomly chosen rows and columns of each array: all of them, if they are few."""
    shape = tuple(arrays[0].shape)
    rows, columns = as_grid(shape)
    if rows * columns <= size:
        return [as_float64(array).reshape(rows, columns) for array in arrays]
    chosen = np.unravel_index(sampled_places(shape, size), shape)
    return [gather(array, chosen) for array in arrays]


def sampled_places(shape: tuple[int, ...], size: int = _SAMPLE) -> NDArray[np.int64]:
    """Where in the flat array each element of `sample` lies."""
    rows, columns = as_grid(shape)
    height = min(rows, max(math.isqrt(size), size // columns))
    return _chosen(rows, height)[:, None] * columns + _chosen(columns, size // height)


def _chosen(count: int, most: int) -> NDArray[np.int64]:
    """One place from each of `most` equal stretches, the same on every call."""
    if count <= most:
        return np.arange(count)
    edges = np.arange(most + 1) * count // most
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
