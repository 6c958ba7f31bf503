"""Reductions and scans along one axis: sum, mean and cumsum."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.empirical import emulation
from tolmodel.empirical.arithmetic import Terms, cast, products, two_sum
from tolmodel.empirical.families.accumulation import Accumulation
from tolmodel.empirical.families.ordered import TorchOp
from tolmodel.empirical.family import Batch, Callback, Operands, Runner, in_turn
from tolmodel.formats import Array, fp64
from tolmodel.platforms.libraries import GRAIN_SIZE

_Indices = NDArray[np.int64]


class Rows(Accumulation):
    """Operands of shape (rows, length), each row reduced."""

    independent = True

    @property
    def length(self) -> int:
        return self.problem["n"]

    @cached_property
    def views(self) -> list[NDArray[Any]]:
        """The given tensors, with the reduced axis last."""
        return [np.moveaxis(np.atleast_1d(x), self.axis, -1) for x in self.arrays]

    @property
    def axis(self) -> int:
        return self.problem["dim"]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.views[0].shape[:-1]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.row_shape

    def given_rows(self, rows: _Indices) -> list[NDArray[Any]]:
        index = np.unravel_index(rows, (1, *self.row_shape))
        return [view[None][index] for view in self.views]

    def positions(self, rows: _Indices) -> _Indices:
        return rows

    def values(self, elements: int) -> int:
        return -(-elements // self.granule) * self.length * len(self.problem.dtypes)

    def batches(self, elements: int, rng: Generator) -> Iterator[Batch]:
        count = -(-elements // self.granule)
        if self.problem.has_tensors:
            groups = in_turn(self.outputs // self.granule, count, rng)
            return (self.batch(self.given_rows(rows), self.positions(rows)) for rows in groups)
        shapes = [(count, self.length)] * len(self.problem.dtypes)
        return (self.draw(shapes, rng) for _ in itertools.count())

    def terms(self, operands: Operands) -> Iterator[Terms]:
        yield operands[0]

    def shuffle(self, operands: Operands, rng: Generator) -> Operands:
        order = rng.permutation(self.length)
        return tuple(x.take(order, -1) for x in operands)

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        dtypes = self.problem.dtypes
        if self.problem.has_tensors:
            # As the caller laid them out, before several reduced axes were merged into one.
            return list(map(self.whole, self.problem.stated["inputs"], dtypes)), self.result_shape
        shape = batch.operands[0].shape
        tensors = list(map(self.device.tensor, batch.operands, dtypes))
        return tensors, shape[:1] if self.independent else shape


class Sum(Rows):
    ops: ClassVar[tuple[str, ...]] = ("sum",)

    def torch_ops(self) -> dict[str, TorchOp]:
        name, op = f"torch.{self.problem.op}", getattr(torch, self.problem.op)
        ops: dict[str, TorchOp] = {
            f"{name}(x, -1)": lambda x: op(x, -1),
            f"{name}(x, 0)": lambda x: op(x.T.contiguous(), 0),
        }
        # A shorter whole tensor takes the path of one row; a longer one may round partial sums.
        if self.kernel.torch_allowance and (self.length >= GRAIN_SIZE or self.outputs == 1):
            ops[f"{name}(x)"] = lambda x: torch.stack([op(row) for row in x])
        return ops


class Mean(Sum):
    ops = ("mean",)

    def finish(self, total: Array, operands: Operands, rng: Generator) -> Array:
        kernel = self.kernel
        return cast(
            total / self.length, kernel.reduce_dtype if kernel.split_k > 1 else kernel.accum_dtype
        )

    def exact(self, operands: Operands) -> tuple[Array, Array]:
        high, low = super().exact(operands)

        quotient = high / self.length
        back = products(quotient, np.full_like(quotient, self.length), fp64)
        return two_sum(quotient, (high - back.real - back.imag + low) / self.length)


class Cumsum(Rows):
    ops = ("cumsum",)
    independent = False

    @property
    def granule(self) -> int:
        return self.length

    @property
    def terms_per_element(self) -> int:
        # A tree scan makes about that many additions for each prefix.
        return self.length.bit_length() // 2 + 1 if self.kernel.order == "tree" else 2

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape or (1,)

    def values(self, elements: int) -> int:
        # A whole row of outputs is compared at once, which outweighs the inputs.
        return 4 * super().values(elements)

    def positions(self, rows: _Indices) -> _Indices:
        stride = math.prod(self.result_shape[self.axis % len(self.result_shape) + 1 :])
        starts = rows // stride * stride * self.length + rows % stride
        return (starts[:, None] + stride * np.arange(self.length)).reshape(-1)

    def torch_ops(self) -> dict[str, TorchOp]:
        return {"torch.cumsum": lambda x: x.cumsum(-1)}

    def total(self, terms: Terms, rng: Generator) -> Array:
        return emulation.scan(terms, self.kernel, rng).reshape(-1)

    def other_kernels(self) -> list[Runner]:
        """Prefixes cannot be shuffled, so the other orders are emulated."""
        kernels = self.with_kernel(torch_allowance=False).kernels()
        return [runner for runner in kernels if runner.emulated]

    def exact(self, operands: Operands) -> tuple[Array, Array]:
        running = operands[0].cumsum(-1)
        lost = np.zeros_like(running)
        lost[:, 1:] = two_sum(running[:, :-1], operands[0][:, 1:])[1].cumsum(-1)
        return two_sum(running.reshape(-1), lost.reshape(-1))
