"""Bit-exact sums and scans of any described kernel, in numpy, many elements at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked, Order
from tolmodel.empirical.arithmetic import Rng, Terms, add, cast, round_pair
from tolmodel.formats import Array, Format, Rounding, bf16, fp16, fp32, fp64

# The 16-bit types add in float32 and round again, which is harmless: 24 >= 2 * precision + 2.
_NATIVE: dict[Format, Any] = {
    bf16: ml_dtypes.bfloat16,
    fp16: np.float16,
    fp32: np.float32,
    fp64: np.float64,
}
# A longer tree is added one subtree at a time, which bounds its temporary arrays.
_SUBTREE = 2**20


@dataclass(frozen=True)
class Accumulator:
    """Adds along the last axis. Its left operand is stored; its right operand enters exactly."""

    format: Format
    rounding: Rounding = "nearest"
    rng: Rng = None

    def store(self, term: Terms) -> Array:
        if np.iscomplexobj(term):
            return round_pair(term.real, term.imag, self.format, self.rounding, self.rng)
        return cast(term, self.format, self.rounding, self.rng)

    def add(self, total: Array, term: Terms) -> Array:
        return add(total, term, self.format, self.rounding, self.rng)

    def total(self, terms: Terms, order: Order) -> Array:
        if isinstance(order, Blocked):
            sums = over_runs(terms, order.size, self._chain)
            return self.total(sums, order if order.nested and sums.shape[-1] > 1 else "sequential")
        if order == "any":
            raise ValueError("order='any' is not one order: name the order to emulate")
        return self._chain(terms) if order == "sequential" else self._tree(terms)

    def prefixes(self, terms: Terms, order: Order) -> Array:
        """Every prefix: a block adds the total before it last, and a tree is Sklansky's scan."""
        if order == "any":
            raise ValueError("order='any' is not one order: name the order to emulate")
        if order == "sequential":
            return self._running(terms)
        if isinstance(order, Blocked):
            again = order.nested and terms.shape[-1] > order.size
            return _scan_runs(
                terms, order.size, self._running, self, order if again else "sequential"
            )
        count = terms.shape[-1]
        sums, size = _padded(self.store(terms), 1 << (count - 1).bit_length()), 1
        while size < count:
            halves = sums.reshape(*sums.shape[:-1], -1, 2, size)
            halves[..., 1, :] = self.add(halves[..., 0, -1:], halves[..., 1, :])
            size *= 2
        return sums[..., :count]

    def _native(self, terms: Terms) -> Terms | None:
        """The terms in a numpy type whose own addition is this one, if there is such a type."""
        if self.rounding != "nearest" or self.format not in _NATIVE or np.iscomplexobj(terms):
            return None
        if self.format == fp64:
            return terms
        single = terms.astype(np.float32)
        narrow = single.astype(_NATIVE[self.format], copy=False)
        return narrow if (narrow.astype(np.float32, copy=False) == terms).all() else None

    def _chain(self, terms: Terms) -> Array:
        if (native := self._native(terms)) is not None:
            return np.add.accumulate(native, -1, native.dtype)[..., -1].astype(np.float64)
        columns = np.ascontiguousarray(np.moveaxis(terms, -1, 0))
        total = self.store(columns[0])
        for column in columns[1:]:
            total = self.add(total, column)
        return total

    def _running(self, terms: Terms) -> Array:
        if (native := self._native(terms)) is not None:
            return np.add.accumulate(native, -1, native.dtype).astype(np.float64)
        columns = np.ascontiguousarray(np.moveaxis(terms, -1, 0))
        sums = [self.store(columns[0])]
        for column in columns[1:]:
            sums.append(self.add(sums[-1], column))
        return np.stack(sums, -1)

    def _tree(self, terms: Terms) -> Array:
        if terms.shape[-1] > _SUBTREE:
            parts = np.split(terms, range(_SUBTREE, terms.shape[-1], _SUBTREE), -1)
            roots = [self._tree(part) if part.shape[-1] > 1 else part[..., 0] for part in parts]
            return self._tree(np.stack(roots, -1))
        native = self._native(terms)
        level = terms if native is None else native
        while (count := level.shape[-1]) > 1:
            left, right = level[..., : count - 1 : 2], level[..., 1::2]
            if native is not None:
                pairs = left + right
            else:
                pairs = self.add(self.store(left) if level is terms else left.real, right)
            level = np.concatenate([pairs, level[..., -1:]], -1) if count % 2 else pairs
        return self.store(level[..., 0]) if native is None else level[..., 0].astype(np.float64)


def reduce(terms: Terms, kernel: Kernel, rng: Rng = None) -> Array:
    """The kernel's sum of `terms`, of shape (elements, n), before the cast to `out_dtype`."""
    accumulator = Accumulator(kernel.accum_dtype, kernel.accum_rounding, rng)
    return split(terms, kernel, lambda run: accumulator.total(run, kernel.order), rng)


def split(terms: Terms, kernel: Kernel, total: Callable[[Terms], Array], rng: Rng = None) -> Array:
    """`total` of each of the kernel's `split_k` runs, stored, then added in `reduce_dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        if kernel.split_k == 1:
            return total(terms)
        partials = over_runs(terms, -(-terms.shape[-1] // kernel.split_k), total)
        stored = Accumulator(kernel.partials).store(partials)
        outer = Accumulator(kernel.reduce_dtype, kernel.accum_rounding, rng)
        return outer.total(stored, "tree" if kernel.order == "tree" else "sequential")


def scan(terms: Terms, kernel: Kernel, rng: Rng = None) -> Array:
    """The kernel's sum of every prefix, before the cast to `out_dtype`."""
    accumulator = Accumulator(kernel.accum_dtype, kernel.accum_rounding, rng)
    with np.errstate(over="ignore", invalid="ignore"):
        if kernel.split_k == 1:
            return accumulator.prefixes(terms, kernel.order)
        size, outer = -(-terms.shape[-1] // kernel.split_k), Accumulator(kernel.reduce_dtype)
        store = Accumulator(kernel.partials).store
        return _scan_runs(
            terms, size, lambda run: store(accumulator.prefixes(run, kernel.order)), outer
        )


def over_runs(terms: Terms, size: int, total: Callable[[Terms], Array]) -> Array:
    """`total` of each contiguous run of `size` terms, along a new last axis."""
    whole = terms.shape[-1] // size * size
    runs = [terms[..., :whole].reshape(*terms.shape[:-1], -1, size)] if whole else []
    if whole < terms.shape[-1]:
        runs.append(terms[..., None, whole:])
    return np.concatenate([total(run) for run in runs], -1)


def _scan_runs(
    terms: Terms,
    size: int,
    prefixes: Callable[[Terms], Array],
    outer: Accumulator,
    order: Order = "sequential",
) -> Array:
    count = terms.shape[-1]
    size = min(size, count)
    sums = outer.store(prefixes(_padded(terms, size).reshape(*terms.shape[:-1], -1, size)))
    carried = outer.prefixes(sums[..., -1], order)
    sums[..., 1:, :] = outer.add(carried[..., :-1, None], sums[..., 1:, :])
    return sums.reshape(*terms.shape[:-1], -1)[..., :count]


def _padded(terms: Terms, multiple: int) -> Terms:
    """A copy, with zeros up to a whole multiple."""
    zeros = np.zeros((*terms.shape[:-1], -terms.shape[-1] % multiple))
    return np.ascontiguousarray(np.concatenate([terms, zeros], -1))
