"""softmax, log_softmax, logsumexp and the norms: torch's ops, and emulations of described ones."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional

from tolmodel.describe.kernel import Kernel
from tolmodel.empirical import emulation
from tolmodel.empirical.arithmetic import cast
from tolmodel.empirical.devices import ARITHMETIC
from tolmodel.empirical.families.ordered import STEP_SECONDS, Ordered, TorchOp
from tolmodel.empirical.family import Batch, Callback, Operands, Runner, in_turn
from tolmodel.formats import Array, fp32, fp64
from tolmodel.model.analysis import GAIN
from tolmodel.model.layers.outputs import along_last_axis

# Rough seconds for one term of an emulated layer.
_EMULATED_SECONDS = 8e-8


@dataclass(frozen=True)
class Machine:
    """The arithmetic that a layer's formula runs in. Without a kernel, it rounds nothing."""

    kernel: Kernel | None = None
    rng: Generator | None = None
    drops_a_term: bool = False

    def round(self, x: Array) -> Array:
        return x if self.kernel is None else cast(x, self.kernel.accum_dtype)

    def sum(self, terms: Array) -> Array:
        if self.drops_a_term:
            terms = terms * (np.arange(terms.shape[-1]) < terms.shape[-1] - 1)
        if self.kernel is None:
            return terms.sum(-1, keepdims=True)
        flat = terms.reshape(-1, terms.shape[-1])
        return emulation.reduce(flat, self.kernel, self.rng).reshape(*terms.shape[:-1], 1)


class Layer(Ordered):
    """A formula, run exactly or in a described kernel's arithmetic, and torch's ops for it."""

    @abstractmethod
    def formula(self, machine: Machine, *operands: Array) -> Array: ...

    def exact(self, operands: Operands) -> tuple[Array, Array]:
        # Where long double is only float64, the true result of a float64 layer is itself rounded.
        wide: Any = np.longdouble if self.needs_remainder else np.float64
        result = self.formula(Machine(), *(x.astype(wide) for x in operands)).reshape(-1)
        high = result.astype(np.float64)
        return high, (result - high).astype(np.float64)

    def other_kernels(self) -> list[Runner]:
        return self.with_kernel(torch_allowance=False).kernels()[::-1]

    def real_kernels(self) -> list[Runner]:
        """torch's ops, where they have this description: as they are, or on upcast inputs."""
        kernel, dtype = self.kernel, self.problem.dtype
        fmt = kernel.accum_dtype
        if fmt not in (fp32, fp64) or not fmt.holds(dtype):
            return []
        own = kernel.out_dtype == dtype and dtype in ARITHMETIC and kernel.rounding == "nearest"
        if own and kernel.torch_allowance:
            fmt = dtype
        return self.in_torch(fmt)

    def emulated(self) -> Runner:
        """The described kernel bit for bit, with correctly rounded exp, log and square root."""
        kernel = self.kernel

        def run(batch: Batch, rng: Generator) -> Array:
            return self.cast(self.formula(Machine(kernel, rng), *batch.operands), rng)

        native = kernel.accum_rounding == "nearest" and kernel.accum_dtype in ARITHMETIC
        loop = STEP_SECONDS * (20 if native or kernel.order == "tree" else 2 * self.length)
        name = f"emulated {kernel.order} {self.problem.op} in {kernel.accum_dtype}"
        return Runner(name, run, _EMULATED_SECONDS * self.terms_per_element, loop, emulated=True)

    def fault(self, name: str) -> Runner | None:
        kernel, dtype = self.kernel, self.problem.dtype
        if name == "narrow_accumulator":
            return self.with_problem(kernel=kernel.narrow_accumulator(dtype)).emulated()
        if name not in ("zeros", "gain", "dropped_term", "truncation"):
            return None
        gain = {"zeros": 0.0, "gain": GAIN}.get(name, 1.0)
        family = self.with_kernel(rounding="truncate") if name == "truncation" else self

        def run(batch: Batch, rng: Generator) -> Array:
            machine = Machine(drops_a_term=name == "dropped_term")
            return family.cast(self.formula(machine, *batch.operands) * gain, rng)

        return Runner(name, run, emulated=True)


class RowLayer(Layer):
    """x of shape (rows, n), and then any weight and bias of shape (n,)."""

    # Whether a row has one result.
    reduces = False

    @property
    def length(self) -> int:
        return self.problem["n"]

    @property
    def granule(self) -> int:
        return 1 if self.reduces else self.length

    @property
    def terms_per_element(self) -> int:
        return self.length // self.granule

    @property
    def outputs(self) -> int:
        return math.prod(self.result_shape) if self.problem.has_tensors else self.problem.numel

    @cached_property
    def axes(self) -> list[int]:
        dims = np.atleast_1d(self.problem["dim"]).tolist()
        return sorted({dim % self.arrays[0].ndim for dim in dims})

    @property
    def result_shape(self) -> tuple[int, ...]:
        reduced = self.axes if self.reduces else []
        return tuple(size for i, size in enumerate(self.arrays[0].shape) if i not in reduced)

    def values(self, elements: int) -> int:
        # The formula holds a few arrays of the input's size.
        return 2 * -(-elements // self.granule) * self.length

    def batches(self, elements: int, rng: Generator) -> Iterator[Batch]:
        count = -(-elements // self.granule)
        if self.problem.has_tensors:
            return map(self._given, in_turn(self.outputs // self.granule, count, rng))
        shapes = [(count, self.length), *[(self.length,)] * (len(self.inputs) - 1)]
        return (self.draw(shapes, rng) for _ in itertools.count())

    def _given(self, rows: Any) -> Batch:
        x, *affine = self.arrays
        last = range(-len(self.axes), 0)
        moved = np.moveaxis(x, self.axes, last)
        index = np.unravel_index(rows, (1, *moved.shape[: -len(self.axes)]))
        positions = rows
        if not self.reduces:
            offsets = (
                np.arange(size) * math.prod(x.shape[i + 1 :]) for i, size in enumerate(x.shape)
            )
            grids = (np.broadcast_to(grid, x.shape) for grid in np.ix_(*offsets))
            picked = (np.moveaxis(grid, self.axes, last)[None][index] for grid in grids)
            positions = np.ravel(sum(picked))
        operands = [moved[None][index].reshape(len(rows), -1), *(a.reshape(-1) for a in affine)]
        return self.batch(operands, positions)

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        if self.problem.has_tensors:
            return list(map(self.whole, self.inputs, self.formats)), self.result_shape
        shape = batch.operands[0].shape
        tensors = list(map(self.device.tensor, batch.operands, self.formats))
        return tensors, shape[:1] if self.reduces else shape


class Softmax(RowLayer):
    ops = ("softmax",)

    def finish(
        self, r: Callable[[Array], Array], top: Array, shifted: Array, total: Array
    ) -> Array:
        return r(r(np.exp(shifted)) * r(1 / total))

    def formula(self, machine: Machine, *operands: Array) -> Array:
        x, r = operands[0], machine.round
        top = x.max(-1, keepdims=True)
        shifted = r(x - np.where(np.isfinite(top), top, 0))
        return _unmasked(self.finish(r, top, shifted, machine.sum(r(np.exp(shifted)))))

    def torch_ops(self) -> dict[str, TorchOp]:
        name, op = f"torch.{self.problem.op}", getattr(torch, self.problem.op)
        last = {f"{name}(x, -1)": lambda x: _unmasked(op(x, -1))}
        inner = {f"{name}(x, 0)": lambda x: _unmasked(op(x.T.contiguous(), 0).movedim(0, -1))}
        return {True: last, False: inner, None: last | inner}[along_last_axis(self.problem)]

    def callers(self, kernel: Callback) -> Runner:
        return super().callers(_masks_as_zero(kernel))


class LogSoftmax(Softmax):
    ops = ("log_softmax",)

    def finish(
        self, r: Callable[[Array], Array], top: Array, shifted: Array, total: Array
    ) -> Array:
        return r(shifted - r(np.log(total)))


class LogSumExp(Softmax):
    ops, reduces = ("logsumexp",), True

    def finish(
        self, r: Callable[[Array], Array], top: Array, shifted: Array, total: Array
    ) -> Array:
        return r(top + r(np.log(total)))


def _unmasked(result: Any) -> Any:
    """A mask's -inf as zero, on both sides: assertions take equal infinities as close."""
    result[result == -math.inf] = 0
    return result


def _masks_as_zero(kernel: Callback) -> Callable[..., Any]:
    def run(x: torch.Tensor) -> Any:
        result = kernel(x)
        return _unmasked(result.clone()) if isinstance(result, torch.Tensor) else result

    return run


class LayerNorm(RowLayer):
    ops, centred = ("layer_norm",), True

    def formula(self, machine: Machine, *operands: Array) -> Array:
        (x, *affine), r, n = operands, machine.round, self.length
        mean = r(machine.sum(x) / n) if self.centred else 0 * x[:, :1]
        y = r(x - mean)
        if self.centred and self.problem["variance"] == "one_pass":
            variance = np.maximum(r(r(machine.sum(r(x * x)) / n) - r(mean * mean)), 0)
        else:
            variance = r(machine.sum(r(y * y)) / n)
        y = r(y * r(1 / r(np.sqrt(r(variance + self.problem["eps"])))))
        for operation, operand in zip((np.multiply, np.add), affine, strict=False):
            y = r(operation(y, operand))
        return y

    def torch_ops(self) -> dict[str, TorchOp]:
        op, shape, eps = getattr(functional, self.problem.op), (self.length,), self.problem["eps"]
        ops: dict[str, TorchOp] = {
            f"F.{self.problem.op}": lambda x, *affine: op(x, shape, *affine, eps=eps)
        }
        if not self.centred and len(self.inputs) > 1:
            ops["F.rms_norm(x) * weight"] = lambda x, weight: op(x, shape, eps=eps) * weight
        return ops


class RmsNorm(LayerNorm):
    ops, centred = ("rms_norm",), False
