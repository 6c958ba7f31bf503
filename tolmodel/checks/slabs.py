"""Walking arrays in pieces of bounded size."""

import math
from collections.abc import Iterator
from typing import Any

# A few float64 temporaries of this many elements stay in a core's cache.
_SIZE = 2**16


def slabs(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Matching slices of arrays of one shape. Slicing copies nothing, whatever the strides."""
    shape = arrays[0].shape
    if math.prod(shape) <= _SIZE:
        yield arrays
    elif rows := _SIZE // math.prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield tuple(array[start : start + rows] for array in arrays)
    else:
        for row in range(shape[0]):
            yield from slabs(*(array[row] for array in arrays))
