"""index_add and scatter_add: each destination sums the sources that point at it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.empirical.families.ordered import TorchOp
from tolmodel.empirical.families.sums import Rows
from tolmodel.empirical.family import Batch, Callback, Runner, requires


class IndexAdd(Rows):
    """A row holds one destination's sources in index order, then zeros up to the largest fan-in."""

    ops = ("index_add",)
    narrow_in_torch = True
    # Whether one index entry places a whole slice.
    _by_slices = True

    @cached_property
    def index(self) -> NDArray[np.int64] | None:
        if (given := self.problem["index"]) is None:
            return None
        array = given.array
        return np.asarray(array.cpu() if isinstance(array, torch.Tensor) else array, np.int64)

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.index is None:
            return super().result_shape
        shape = list(self.arrays[0].shape if self._by_slices else self.index.shape)
        shape[self.axis] = int(self.index.max(initial=-1)) + 1
        return tuple(shape)

    @cached_property
    def _destinations(self) -> NDArray[np.int64]:
        """Those that receive something: along the axis for index_add, else in the whole result."""
        return np.unique(self._sorted_index[0])

    @property
    def _filled_shape(self) -> tuple[int, ...]:
        if not self._by_slices:
            return self._destinations.shape
        shape = list(self.result_shape)
        shape[self.axis] = len(self._destinations)
        return tuple(shape)

    @property
    def outputs(self) -> int:
        return super().outputs if self.index is None else math.prod(self._filled_shape)

    def positions(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.index is None:
            return rows
        if not self._by_slices:
            return self._destinations[rows]
        place = list(np.unravel_index(rows, self._filled_shape))
        place[self.axis] = self._destinations[place[self.axis]]
        return np.ravel_multi_index(tuple(place), self.result_shape)

    def given_rows(self, rows: NDArray[np.int64]) -> list[NDArray[Any]]:
        if self.index is None:
            return super().given_rows(rows)
        source, axis, rows = self.arrays[0], self.axis, self.positions(rows)
        place = list(np.unravel_index(rows, self.result_shape))
        keys, order = self._sorted_index
        wanted = place[axis] if self._by_slices else rows
        slots = np.searchsorted(keys, wanted)[:, None] + np.arange(self.length)
        present = slots < np.searchsorted(keys, wanted, "right")[:, None]
        place = [along[:, None] for along in place]
        place[axis] = order[np.minimum(slots, len(keys) - 1)]
        return [np.where(present, source[tuple(place)].astype(np.float64), 0.0)]

    @cached_property
    def _sorted_index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The destination of each index entry in rising order, and its place along the axis."""
        assert self.index is not None
        if self._by_slices:
            keys, along = self.index, np.arange(self.index.size)
        else:
            place: list[Any] = list(np.indices(self.index.shape, sparse=True))
            along = np.broadcast_to(place[self.axis], self.index.shape).reshape(-1)
            place[self.axis] = self.index
            keys = np.ravel_multi_index(tuple(place), self.result_shape).reshape(-1)
        order = np.argsort(keys, kind="stable")
        return keys[order], along[order]

    def torch_ops(self) -> dict[str, TorchOp]:
        def scatter(rows: torch.Tensor) -> torch.Tensor:
            index, source = _flattened(rows)
            return getattr(rows.new_zeros(len(rows)), self.problem.op)(0, index, source)

        return {f"torch.{self.problem.op}": scatter}

    def kernels(self) -> list[Runner]:
        """With emulated orders beside torch's op: on a CPU that may add wider than atomics do."""
        return super(IndexAdd, self.with_kernel(torch_allowance=False)).kernels()

    def call(
        self, kernel: Callback, tensors: list[torch.Tensor], shape: Sequence[int], rng: Generator
    ) -> Any:
        """The caller's destination may reach beyond the last index."""

        def trimmed(*arguments: torch.Tensor) -> Any:
            result = kernel(*arguments)
            fits = self.index is not None and getattr(result, "ndim", None) == len(shape)
            return result[tuple(map(slice, shape))] if fits else result

        return super().call(trimmed, tensors, shape, rng)

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        """A kernel of two arguments gets (index, source); a kernel of one, the source alone."""
        (source,), shape = super().arguments(batch, kernel)
        if not requires(kernel, 2):
            return [source], shape
        if self.index is not None:
            return [torch.tensor(self.index, device=source.device), source], shape
        rows = source.movedim(self.axis, -1) if self.problem.has_tensors else source
        return list(_flattened(rows.reshape(-1, self.length))), (math.prod(shape),)


class ScatterAdd(IndexAdd):
    ops, _by_slices = ("scatter_add",), False


def _flattened(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A one-dimensional index and source, in which the destinations take turns."""
    index = torch.arange(len(rows), device=rows.device).repeat(rows.shape[1])
    return index, rows.T.reshape(-1)
