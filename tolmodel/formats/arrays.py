"""Reading torch, numpy and JAX arrays without importing torch or JAX."""

from typing import Any

import numpy as np

from tolmodel.formats.catalogue import as_format
from tolmodel.formats.format import Array, Format


def as_float64(values: Any) -> Array:
    """The values in float64, on the host. May share memory with them: never write to it."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().resolve_neg().numpy()
    return np.asarray(values, np.float64)


def array_format(values: Any, argument: str) -> Format:
    """The format that an array is stored in; float64 for Python numbers and lists of them."""
    return as_format(getattr(values, "dtype", np.float64), f"{argument}.dtype")
