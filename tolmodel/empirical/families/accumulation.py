"""What all ops that add up terms share: torch's kernels, emulated ones, and the faults."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from tolmodel.describe.orders import Blocked
from tolmodel.empirical import emulation
from tolmodel.empirical.arithmetic import Terms, cast, exact_sum
from tolmodel.empirical.devices import ARITHMETIC
from tolmodel.empirical.families.ordered import STEP_SECONDS, Ordered
from tolmodel.empirical.family import BATCH_VALUES, Batch, Operands, Runner
from tolmodel.formats import Array, fp32, fp64, tf32
from tolmodel.model.analysis import GAIN

# Rough seconds to add a term in numpy's own types, and in any other format.
_NATIVE_SECONDS, _EMULATED_SECONDS = 2e-8, 5e-8


class Accumulation(Ordered):
    """Each element is a sum of `length` terms, finished and then cast."""

    # Whether torch's op keeps its running sum in the dtype of its inputs.
    narrow_in_torch: ClassVar[bool] = False

    @abstractmethod
    def terms(self, operands: Operands) -> Iterator[Terms]:
        """The exact terms, as arrays of shape (elements, length) that follow one another."""

    @abstractmethod
    def shuffle(self, operands: Operands, rng: Generator) -> Operands:
        """The same terms in a random order."""

    def finish(self, total: Array, operands: Operands, rng: Generator) -> Array:
        """What the kernel does between its sum and its cast."""
        return total

    @property
    def term_precision(self) -> int:
        return sum(fmt.precision for fmt in self.problem.dtypes)

    def exact(self, operands: Operands) -> tuple[Array, Array]:
        if self.needs_remainder:
            high, low = zip(*map(exact_sum, self.terms(operands)), strict=True)
            return np.concatenate(high), np.concatenate(low)
        total = np.concatenate([terms.real.sum(-1) for terms in self.terms(operands)])
        return total, np.zeros_like(total)

    def other_kernels(self) -> list[Runner]:
        if self.kernel.order != "any":
            return self.kernels()
        return [runner.after(self.shuffle, ", shuffled") for runner in self.kernels()]

    def real_kernels(self) -> list[Runner]:
        """torch's ops, where one has this description: as they are, or on upcast inputs."""
        kernel, dtypes = self.kernel, [fp32 if x == tf32 else x for x in self.problem.dtypes]

        own = dtypes[0] if self.narrow_in_torch or dtypes[0] == fp64 else fp32
        plain = kernel.accum_dtype == own and kernel.rounding == "nearest"
        if plain and {*dtypes} == {kernel.out_dtype} and kernel.out_dtype in ARITHMETIC:
            fmt = kernel.out_dtype
        elif kernel.accum_dtype in (fp32, fp64) and all(map(kernel.accum_dtype.holds, dtypes)):
            fmt = kernel.accum_dtype
        else:
            return []
        return self.in_torch(fmt)

    def total(self, terms: Terms, rng: Generator) -> Array:
        return emulation.reduce(terms, self.kernel, rng)

    def totals(
        self, operands: Operands, gpu: str | None, drop: bool, rng: Generator
    ) -> Iterator[Array]:
        """The sums, a piece at a time; with `drop`, without their last terms."""
        return (self.total(without_last(x) if drop else x, rng) for x in self.terms(operands))

    def emulated(self, gpu: str | None = None, fault: str | None = None) -> Runner:
        """The described kernel bit for bit, in a GPU's matrix unit if one is named."""
        kernel = self.kernel

        def run(batch: Batch, rng: Generator) -> Array:
            totals = np.concatenate(
                [*self.totals(batch.operands, gpu, fault == "dropped_term", rng)]
            )
            result = self.finish(totals, batch.operands, rng) * (GAIN if fault == "gain" else 1)
            return cast(result, kernel.out_dtype, kernel.rounding, rng)

        native = (
            kernel.accum_rounding == "nearest"
            and kernel.accum_dtype in ARITHMETIC
            and kernel.accum_dtype.precision >= self.term_precision
        )
        loop = STEP_SECONDS * (self.length / 4 if gpu else self._steps(native))
        term = (_NATIVE_SECONDS if native and not gpu else _EMULATED_SECONDS) + loop / BATCH_VALUES
        name = f"emulated {kernel.order} sum in {kernel.accum_dtype}"
        return Runner(name, run, term * self.terms_per_element, loop, emulated=True)

    def _steps(self, native: bool) -> float:
        """How many additions an emulation makes one after another, outside numpy's own loops."""
        run, order = self.length / self.kernel.split_k, self.kernel.order

        if native or order == "tree":
            return math.log2(2 * self.length)
        return min(2 * order.size, run) + run / order.size if isinstance(order, Blocked) else run

    def planted(self, fault: str | None = None) -> Runner:
        """The one emulation that faults are planted in."""
        return self.with_problem(kernel=self.kernel.in_order("tree")).emulated(fault=fault)

    def fault(self, name: str) -> Runner | None:
        kernel = self.kernel
        if name == "zeros":
            return Runner(name, lambda batch, _: np.zeros_like(self.exact(batch.operands)[0]))
        if name in ("gain", "dropped_term"):
            return self.planted(name)
        if name == "truncation":
            return self.with_kernel(rounding="truncate").planted()
        if name == "nearest":
            return self.with_problem(kernel=kernel.to_nearest()).planted()
        if name == "narrow_accumulator":
            return self.with_problem(kernel=kernel.narrow_accumulator(self.problem.dtype)).planted()
        return None


def without_last(terms: Terms) -> Terms:
    return np.concatenate([terms[:, :-1], np.zeros_like(terms[:, -1:])], -1)
