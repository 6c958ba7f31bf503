"""The scoreboard's tests, and the correct and faulty kernels that every rule judges.

Values travel as float64 arrays on the grid of their format.
"""

from dataclasses import dataclass, field
from functools import cached_property

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch

import tolmodel
from benchmarks.rules import TORCH_DTYPES
from tolmodel import bf16, fp16, fp32, tf32
from tolmodel.describe.kernel import Kernel
from tolmodel.empirical import emulation
from tolmodel.empirical import tensor_core as matrix_unit
from tolmodel.formats import Format
from tolmodel.platforms.hardware import tensor_core

SIDE = 32  # Every result has SIDE x SIDE elements.
NUMPY_DTYPES = {bf16: ml_dtypes.bfloat16, fp16: np.float16, fp32: np.float32}
ON_CPU = {"hardware": "cpu", "accum_dtype": fp32}


@dataclass(frozen=True)
class Cell:
    op: str
    dtype: Format
    signs: str
    k: int
    scale: float

    @property
    def inputs(self):
        return (tolmodel.normal if self.signs == "zero-mean" else tolmodel.uniform)(0, self.scale)

    def recommend(self, **description):
        size = {"k" if self.op == "matmul" else "n": self.k}
        return tolmodel.recommend(self.op, self.dtype, inputs=self.inputs, **size, **description)

    def draw(self, rng):
        """Both operands of a matmul are (rows, k)."""
        shapes = [(SIDE, self.k)] * 2 if self.op == "matmul" else [(SIDE, SIDE, self.k)]
        drawn = (self.inputs.sample(shape, rng) for shape in shapes)
        return [x.astype(NUMPY_DTYPES[self.dtype]).astype(np.float64) for x in drawn]

    def exact(self, a, b=None):
        return a.sum(-1) if b is None else a @ b.T

    def torch(self, *operands):
        tensors = [torch.from_numpy(x).to(TORCH_DTYPES[self.dtype]) for x in operands]
        return self.exact(*tensors).double().numpy()

    def emulated(self):
        """Descriptions of GPU kernels. Faults are planted in the first."""
        if self.op == "sum":
            return {"tree": {"order": "tree"}, "blocked": {"order": tolmodel.blocked(32)}}
        if self.dtype == fp32:
            return {
                "split-K": {"order": "sequential", "split_k": 4},
                "sequential": {"order": "sequential"},
            }
        return {gpu: {"hardware": gpu, "order": "sequential"} for gpu in ("h100", "a100", "mi300")}


@dataclass
class Run:
    """One draw of a cell's inputs, and every kernel's output on it."""

    cell: Cell
    operands: list
    flake_rate: float | None = None
    others: list = field(default_factory=list)

    @cached_property
    def exact(self):
        return self.cell.exact(*self.operands)

    @cached_property
    def rounded(self):
        return self.cell.dtype.round(self.exact)

    @cached_property
    def largest_errors(self):
        return [np.abs(actual - self.exact).max() for actual in self.correct.values()]

    @cached_property
    def correct(self):
        cell, narrow = self.cell, NUMPY_DTYPES[self.cell.dtype]
        arrays = [x.astype(narrow) for x in self.operands]
        wide = [x.astype(np.float32) for x in arrays]
        found = {
            "torch": cell.torch(*self.operands),
            "torch, transposed": cell.torch(*map(_reduced_axis_first, self.operands)),
            # numpy adds 16-bit types narrowly or slowly, so its users widen them.
            "numpy": cell.exact(*wide).astype(narrow),
            "numpy, transposed": cell.exact(*map(_reduced_axis_first, wide)).astype(narrow),
            "JAX": cell.exact(*map(jnp.asarray, arrays)),
        } | {name: cell.dtype.round(total) for name, total in self._totals.items()}
        return {name: np.asarray(actual).astype(np.float64) for name, actual in found.items()}

    @cached_property
    def faulty(self):
        """Without the faults that change no bit of this run's output."""
        dtype, terms = self.cell.dtype, self._terms
        name, description = next(iter(self.cell.emulated().items()))
        total, last = self._totals[name], terms[..., -1]
        norms = np.linalg.norm(total, axis=1, keepdims=True)
        totals = {
            "zeros": 0 * total,
            "gain 2%": total * 1.02,
            "gain 1%": total * 1.01,
            "gain 0.1%": total * 1.001,
            "dropped term": total - last,
            "dropped term in one row": total - last * (np.arange(SIDE) == SIDE - 1)[:, None],
            "smallest rows 10%": total * np.where(norms < np.quantile(norms, 1 / 8), 1.1, 1),
        }
        if dtype == fp32:
            cut = [tf32.round(x) for x in self.operands]
            totals["TF32 inputs"] = self._emulate(cut, description)
            totals["fp16 inputs"] = self._emulate([*map(fp16.round, self.operands)], description)
        else:
            totals["truncating cast"] = dtype.round(total, "truncate")
            halves = description | {"split_k": 2, "reduce_dtype": dtype}
            totals["16-bit split-K"] = self._emulate(self.operands, halves)
            totals["16-bit accumulator"] = self._emulate(
                self.operands, description | {"accum_dtype": dtype}
            )
        outputs = {fault: dtype.round(wrong) for fault, wrong in totals.items()}
        return {fault: x for fault, x in outputs.items() if (x != self.correct[name]).any()}

    @cached_property
    def _terms(self):
        return _terms(*self.operands)

    @cached_property
    def _totals(self):
        return {
            name: self._emulate(self.operands, how) for name, how in self.cell.emulated().items()
        }

    def _emulate(self, operands, description):
        dtype = self.cell.dtype
        wide = {"out_dtype": dtype, "accum_dtype": fp32, "reduce_dtype": fp32}
        kernel = Kernel(**wide | description)
        if core := tensor_core(kernel.hardware, dtype):
            return matrix_unit.reduce(
                operands[0][:, None], operands[1], (dtype, dtype), kernel, core
            )
        return emulation.reduce(_terms(*operands), kernel)


def _terms(a, b=None):
    return a if b is None else a[:, None] * b


def _reduced_axis_first(x):
    """The same values, with the reduced axis outermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, -1, 0)), 0, -1)
