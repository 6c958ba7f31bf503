"""Matrix products, with or without a bias."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.describe.inputs import Given, Input
from tolmodel.empirical.arithmetic import add, cast, two_sum
from tolmodel.empirical.devices import unit_product
from tolmodel.empirical.families.ordered import TorchOp
from tolmodel.empirical.families.products import Product
from tolmodel.empirical.family import BATCH_VALUES, Batch, Callback, Operands, Runner, in_turn
from tolmodel.formats import Array, Format, as_float64, bf16, fp32
from tolmodel.ops.matmul import as_rows

Indices = NDArray[np.int64]
Grid = tuple[int, int, int]
# Rough seconds for one multiply-add: in BLAS, and in 16 bits on a CPU without such instructions.
_BLAS_SECONDS, _HALF_SECONDS = 6e-11, 1.5e-9


class Matmul(Product):
    """A batch is a tile: factors of shape (matrices, rows, k) and (matrices, columns, k).

    A bias broadcasts to (matrices, rows, columns).
    """

    @property
    def length(self) -> int:
        return self.problem["k"]

    @property
    def has_bias(self) -> bool:
        return self.problem["bias"] is not None

    @property
    def after_cast(self) -> bool | None:
        return self.kernel.bias_after_cast if self.has_bias else False

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.problem.inputs + (self.problem["bias"],) * self.has_bias

    @property
    def formats(self) -> tuple[Format, ...]:
        return self.problem.dtypes + (self.kernel.out_dtype,) * self.has_bias

    @property
    def is_linear(self) -> bool:
        return self.problem.stated["op"] == "linear"

    @cached_property
    def _views(self) -> list[NDArray[Any]]:
        """The given factors as (..., m, k) and (..., n, k)."""
        a, b, _ = as_rows(self.problem.stated["op"], *map(Given, self.arrays[:2]))
        if self.arrays[1].ndim <= 2 and a.flags.c_contiguous:
            a, b = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b[(0,) * (b.ndim - 2)]
        return [a, b] if a.ndim > 2 else [a[None], b[None]]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return as_rows(self.problem.stated["op"], *map(Given, self.arrays[:2]))[2]

    @property
    def grid(self) -> Grid:
        """The matrices, rows and columns of the whole result."""
        if self.problem.has_tensors:
            a, b = self._views
            return math.prod(a.shape[:-2]), a.shape[-2], b.shape[-2]
        batch, m, n = (self.problem[name] for name in ("batch", "m", "n"))
        batch, m, n = batch or 1, m or self.problem.numel, n or self.problem.numel
        return (1, batch * m, n) if self.is_linear else (batch, m, n)

    def tile(self, elements: int) -> Grid:
        """At least that many elements, as square as the whole result allows."""
        matrices, m, n = self.grid
        rows = min(m, 1 << (elements.bit_length() - 1) // 2)
        columns = min(n, -(-elements // rows))
        rows = min(m, -(-elements // columns))
        return min(matrices, -(-elements // (rows * columns))), rows, columns

    def values(self, elements: int) -> int:
        matrices, rows, columns = self.tile(elements)
        # Exact float64 products take several arrays to find and two to hold.
        factors = (rows + columns) * self.length * (4 if self.term_precision > 53 else 1)
        return matrices * (factors + 2 * rows * columns)

    def seconds(self, elements: int) -> float:
        exact = 1e-7 if self.needs_remainder else _BLAS_SECONDS
        return super().seconds(elements) + exact * elements * self.length

    def torch_seconds(self, fmt: Format) -> float:
        return self.length * (_BLAS_SECONDS if fmt.precision > 11 else _HALF_SECONDS)

    def batches(self, elements: int, rng: Generator) -> Iterator[Batch]:
        tile = self.tile(elements)
        if not self.problem.has_tensors:
            return (self.draw_tile(tile, rng) for _ in itertools.count())
        groups = (in_turn(count, size, rng) for count, size in zip(self.grid, tile, strict=True))
        return (self.cut(self.arrays, *place) for place in itertools.product(*groups))

    def draw_tile(self, tile: Grid, rng: Generator) -> Batch:
        matrices, rows, columns = tile
        factors = [(matrices, rows, self.length), (matrices, columns, self.length)]
        return self.draw(factors + [(1, 1, columns)] * self.has_bias, rng)

    def cut(
        self, arrays: Sequence[NDArray[Any]], matrices: Indices, rows: Indices, columns: Indices
    ) -> Batch:
        """One tile of whole arrays."""
        a, b = self._views
        lead = np.unravel_index(matrices[:, None], a.shape[:-2])
        positions = np.ravel_multi_index(np.ix_(matrices, rows, columns), self.grid)
        biases = [np.broadcast_to(x, self.result_shape).flat[positions] for x in arrays[2:]]
        in_a, in_b = (*lead, rows), (*lead, columns)
        return self.batch([a[in_a], b[in_b], *biases], positions.reshape(-1))

    def factors(self, operands: Operands) -> Iterator[Sequence[Array]]:
        a, b = operands[:2]
        tile = (*a.shape[:2], b.shape[1])
        step = max(BATCH_VALUES // self.length // (4 if self.term_precision > 53 else 2), 1)
        for start in range(0, count := math.prod(tile), step):
            matrix, row, column = np.unravel_index(np.arange(start, min(start + step, count)), tile)
            yield a[matrix, row], b[matrix, column]

    def shuffle(self, operands: Operands, rng: Generator) -> Operands:
        order = rng.permutation(self.length)
        return (*(x.take(order, -1) for x in operands[:2]), *operands[2:])

    def exact(self, operands: Operands) -> tuple[Array, Array]:
        if self.needs_remainder:
            high, low = super().exact(operands)
        else:
            high = (operands[0] @ operands[1].swapaxes(1, 2)).reshape(-1)
            low = np.zeros_like(high)
        if not self.has_bias:
            return high, low
        high, lost = two_sum(high, _bias(operands))
        return two_sum(high, low + lost)

    def finish(self, total: Array, operands: Operands, rng: Generator) -> Array:
        kernel = self.kernel
        if self.after_cast:
            return cast(total, kernel.out_dtype, kernel.rounding, rng) + _bias(operands)
        if self.has_bias:
            return add(total, _bias(operands), kernel.accum_dtype, "nearest", None)
        return total

    def product(self, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        """torch's own op on a tile."""
        if len(a) > 1:
            return torch.baddbmm(bias[0], a, b.mT.contiguous()) if bias else a @ b.mT.contiguous()
        right = b[0].T if self.is_linear else b[0].T.contiguous()
        return torch.addmm(bias[0][0], a[0], right) if bias else a[0] @ right

    def torch_ops(self) -> dict[str, TorchOp]:
        name = f"torch's {self.problem.stated['op']}"
        if not self.after_cast:
            return {name: self.product}

        def unfused(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            product = self.product(a, b).reshape(*a.shape[:2], -1)
            stored = cast(as_float64(product), self.kernel.out_dtype)
            return self.device.tensor(stored, self.kernel.out_dtype).to(bias.dtype) + bias

        return {name: unfused} if self.kernel.rounding == "nearest" else {}

    def real_kernels(self) -> list[Runner]:
        """On a device, operands that were widened first would never reach its matrix unit."""
        runners, kernel, formats = super().real_kernels(), self.kernel, self.formats[:2]
        mixed = {*formats} != {kernel.out_dtype} and all(
            x.precision < fp32.precision for x in formats
        )
        if self.device.is_cpu or not runners or not (mixed or kernel.input_precision):
            return runners
        if kernel.input_precision == bf16:
            formats = (bf16, bf16)

        def run(batch: Batch, rng: Generator) -> Array:
            a, b = map(self.device.tensor, batch.operands, formats)
            sums = [
                as_float64(unit_product(x, y, kernel.fast_accum)) for x, y in zip(a, b, strict=True)
            ]
            return self.cast(self.finish(np.ravel(sums), batch.operands, rng), rng)

        return [
            replace(runners[0], name=f"torch's product of {self.factor_format} operands", run=run)
        ]

    def kernels(self) -> list[Runner]:
        if self.after_cast is None:
            both = (self.with_kernel(bias_after_cast=value).kernels() for value in (False, True))
            return [runner for pair in itertools.zip_longest(*both) for runner in pair if runner]
        suffix = ", then the bias" if self.after_cast else ""
        return [replace(runner, name=runner.name + suffix) for runner in super().kernels()]

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        if self.problem.has_tensors:
            return list(map(self.whole, self.inputs, self.formats)), self.result_shape
        a, b, *bias = map(self.device.tensor, batch.operands, self.formats)
        shape = (*a.shape[:2], b.shape[1])
        if not self.is_linear:
            b = b.mT.contiguous()
        if self.is_linear or not (self.problem.stated["op"] == "bmm" or self.problem["batch"]):
            a, b = a[0], b[0]
        return [a, b, *(x.reshape(-1) for x in bias)], shape[-a.ndim :]


def _bias(operands: Operands) -> Array:
    """The bias of each element."""
    a, b, bias = operands
    return np.broadcast_to(bias, (*a.shape[:2], b.shape[1])).reshape(-1)
