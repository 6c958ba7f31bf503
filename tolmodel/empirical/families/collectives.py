"""all_reduce and reduce_scatter, through torch.distributed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tolmodel.empirical import ranks
from tolmodel.empirical.families.ordered import TorchOp
from tolmodel.empirical.families.sums import Rows
from tolmodel.empirical.family import Batch, Callback, CannotRun, Runner, requires


class Collective(Rows):
    """A row holds one element's value on each rank."""

    ops = tuple(ranks.COLLECTIVES)
    narrow_in_torch = True

    @property
    def length(self) -> int:
        return self.problem["world_size"]

    @property
    def term_precision(self) -> int:
        return self.problem.dtype.precision

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    def values(self, elements: int) -> int:
        return elements * self.length

    def given_rows(self, rows: NDArray[np.int64]) -> list[NDArray[Any]]:
        return [np.stack([array.flat[rows] for array in self.arrays], -1)]

    @cached_property
    def _local(self) -> ranks.LocalRanks:
        return self.resources.enter_context(ranks.LocalRanks())

    @property
    def _in_group(self) -> bool:
        return (
            dist.is_initialized()
            and dist.get_world_size() == self.length
            and f"{self.device.target.type}:" in dist.get_backend_config()
        )

    def torch_ops(self) -> dict[str, TorchOp]:
        op = self.problem.op
        if dist.is_available() and self._in_group:
            return {f"{op} in the current process group": lambda x: ranks.in_group(op, x)}
        if not self.device.is_cpu:
            raise CannotRun(f"a collective there needs a process group of {self.length} ranks")
        if not dist.is_available() or self.length > ranks.MAX_LOCAL_RANKS:
            return {}
        return {f"gloo {op} on {self.length} processes": lambda x: self._local.run(op, x)}

    def real_kernels(self) -> list[Runner]:
        seconds = ranks.RANK_SECONDS * self.length
        return [replace(runner, batch_seconds=seconds) for runner in super().real_kernels()]

    def other_kernels(self) -> list[Runner]:
        """Emulated, so that one set of ranks serves the whole run."""
        kernels = super(Collective, self.with_kernel(torch_allowance=False)).other_kernels()
        return [runner for runner in kernels if runner.emulated]

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        """One tensor for each rank; a kernel of one argument gets them stacked on a last axis."""
        if self.problem.has_tensors:
            stated = self.problem.stated["inputs"]
            if len(stated) == 1 and not requires(kernel, self.length):
                return [self.whole(stated[0], self.problem.dtype)], self.row_shape
            parts = [self.whole(given, self.problem.dtype) for given in self.problem.inputs]
        else:
            parts = list(self.device.tensor(batch.operands[0].T.copy(), self.problem.dtype))
        return parts if requires(kernel, self.length) else [torch.stack(parts, -1)], parts[0].shape
