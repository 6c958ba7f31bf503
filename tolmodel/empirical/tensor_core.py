"""A bit-level emulator of the matrix units in `platforms`."""

from collections.abc import Callable, Sequence

import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked
from tolmodel.empirical.arithmetic import cast, exact_sum, round_pair
from tolmodel.empirical.emulation import Accumulator, over_runs, split
from tolmodel.formats import Array, Format, fp32
from tolmodel.platforms.units import GUARD_BITS, PROMOTION_INTERVAL, TensorCore

# From a step's products, their binades as the unit sees them, and the running sum: the next one.
Step = Callable[[Array, Array, Array, TensorCore, Format], Array]


def reduce(
    a: Array, b: Array, formats: Sequence[Format], kernel: Kernel, core: TensorCore
) -> Array:
    """The unit's sum of a * b along the last axis, before the output cast.

    Each of the kernel's `split_k` runs passes through the unit in sequence. A blocked order adds
    its blocks' sums outside the unit.
    """
    stored = core.stored if kernel.accum_dtype.holds(core.stored) else kernel.accum_dtype

    def in_unit(run: Array) -> Array:
        return accumulate(run[0], run[1], formats, core, stored)

    def total(run: Array) -> Array:
        span = kernel.order.size if isinstance(kernel.order, Blocked) else run.shape[-1]
        if core.stored != fp32 and not kernel.fast_accum:
            span = min(span, PROMOTION_INTERVAL)
        if span >= run.shape[-1]:
            return in_unit(run)
        return Accumulator(kernel.accum_dtype).total(over_runs(run, span, in_unit), "sequential")

    return split(np.stack(np.broadcast_arrays(a, b)), kernel, total)


def accumulate(
    a: Array,
    b: Array,
    formats: Sequence[Format],
    core: TensorCore,
    stored: Format,
    start: Array | float = 0.0,
) -> Array:
    """One running sum in `stored`, fed `core.width` products at a time."""
    if core.design == "pairs":
        a, b = map(_flushed, (a, b), formats)
    terms = np.stack([a * b, _binade(a, formats[0]) * _binade(b, formats[1])])
    terms = np.ascontiguousarray(np.moveaxis(terms, -1, 1))
    total, step = np.zeros(terms.shape[2:]) + start, _STEPS[core.design]
    for first in range(0, terms.shape[1], core.width):
        products, binades = terms[:, first : first + core.width]
        total = step(products, binades, total, core, stored)
    return total


def _binade(x: Array, fmt: Format) -> Array:
    """2^exponent: the format's least for a subnormal, and nothing for a zero."""
    return fmt.spacing(x) / fmt.eps * (x != 0)


def _flushed(x: Array, fmt: Format) -> Array:
    return np.where(np.abs(x) < fmt.smallest_normal, 0.0, x)


def _fused(
    products: Array, binades: Array, total: Array, core: TensorCore, stored: Format
) -> Array:
    step = core.aligned.spacing(np.maximum(binades.max(0), _binade(total, stored)))
    # Whole numbers far below 2**53, so this sum is exact.
    steps = np.trunc(products / step).sum(0) + np.trunc(total / step)
    # A 16-bit accumulator is rounded to nearest; only a float32 one is truncated.
    return cast(steps * step, stored, core.rounding if stored == core.stored else "nearest")


def _products_first(
    products: Array, binades: Array, total: Array, core: TensorCore, stored: Format
) -> Array:
    def down(x: Array, step: Array) -> Array:
        return np.floor(x / step) * step

    grid, dot = core.aligned.spacing(binades.max(0)), np.zeros_like(total)
    for lane in range(min(core.lanes, len(products))):
        step = core.aligned.spacing(binades[lane :: core.lanes].max(0))
        dot += down(np.trunc(products[lane :: core.lanes] / step).sum(0) * step, grid)
    own = core.aligned.spacing(total, fp32.smallest_normal)
    grid = np.maximum(grid, own)
    # The fp8 unit drops a running sum that lies wholly below the products' last bit.
    dropped = (core.lanes > 1) & (own < grid * core.aligned.eps / 2)
    total = down(dot, grid * 2.0**-GUARD_BITS) + np.where(dropped, 0.0, down(total, grid))
    return cast(down(total, fp32.spacing(total) * 2.0**-GUARD_BITS), stored)


def _pairs(
    products: Array, binades: Array, total: Array, core: TensorCore, stored: Format
) -> Array:
    level = _flushed(cast(products, fp32), fp32)
    while len(level) > 1:
        level = _flushed(cast(np.add.reduceat(level, range(0, len(level), 2)), fp32), fp32)
    return _flushed(cast(_flushed(total, fp32) + level[0], stored), fp32)


def _exact(
    products: Array, binades: Array, total: Array, core: TensorCore, stored: Format
) -> Array:
    return round_pair(*exact_sum(np.stack([*products, total], -1)), stored, "nearest", None)


_STEPS: dict[str, Step] = {
    "fused": _fused,
    "products first": _products_first,
    "pairs": _pairs,
    "exact": _exact,
}
