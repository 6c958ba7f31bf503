"""A bit-level emulator of the matrix units in `platforms/hardware.py`."""

import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked
from tolmodel.empirical.arithmetic import cast
from tolmodel.empirical.emulation import Accumulator, over_runs, split
from tolmodel.formats import Array, Format, fp32
from tolmodel.platforms.units import PROMOTION_INTERVAL, TensorCore


def reduce(products: Array, kernel: Kernel, core: TensorCore) -> Array:
    """The unit's sum of exact `products`, of shape (elements, k), before the output cast.

    Each of the kernel's `split_k` runs passes through the unit in sequence. A blocked order adds
    its blocks' sums outside the unit.
    """
    stored = core.stored if kernel.accum_dtype.holds(core.stored) else kernel.accum_dtype

    def total(run: Array) -> Array:
        span = kernel.order.size if isinstance(kernel.order, Blocked) else run.shape[-1]
        if core.stored != fp32 and not kernel.fast_accum:
            span = min(span, PROMOTION_INTERVAL)
        if span >= run.shape[-1]:
            return accumulate(run, core, stored)
        partials = over_runs(run, span, lambda part: accumulate(part, core, stored))
        return Accumulator(kernel.accum_dtype).total(partials, "sequential")

    return split(products, kernel, total)


def accumulate(products: Array, core: TensorCore, stored: Format) -> Array:
    """One running sum, fed `core.width` products at a time."""
    # A 16-bit accumulator is rounded to nearest; only a float32 one is truncated.
    rounding = core.rounding if stored == core.stored else "nearest"
    aligned, total = core.aligned, np.zeros(products.shape[:-1])
    for start in range(0, products.shape[-1], core.width):
        group = np.ascontiguousarray(np.moveaxis(products[..., start : start + core.width], -1, 0))
        step = aligned.spacing(np.maximum(np.abs(group).max(0), np.abs(total)))
        # Whole numbers far below 2**53, so this sum is exact.
        steps = np.trunc(group / step).sum(0) + np.trunc(total / step)
        total = cast(steps * step, stored, rounding)
    return total
