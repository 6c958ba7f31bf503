"""Sums of products: what dot, matmul and conv share, and dot itself."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from numpy.random import Generator

from tolmodel.empirical import tensor_core as matrix_unit
from tolmodel.empirical.arithmetic import Terms, products
from tolmodel.empirical.families.accumulation import Accumulation, without_last
from tolmodel.empirical.families.ordered import TorchOp
from tolmodel.empirical.families.sums import Rows
from tolmodel.empirical.family import Operands, Runner
from tolmodel.formats import Array, Format, Rounding, fp32
from tolmodel.platforms.hardware import as_multiplied, tensor_core
from tolmodel.platforms.units import TensorCore


class Product(Accumulation):
    """The first two operands are the factors, which may be cut to TF32 and meet a matrix unit."""

    @abstractmethod
    def factors(self, operands: Operands) -> Iterator[Sequence[Array]]:
        """Both factors of the terms, as arrays of shape (elements, length), piece by piece."""

    def terms(self, operands: Operands) -> Iterator[Terms]:
        widest = max(self.problem.dtypes, key=lambda fmt: fmt.precision)
        return (products(a, b, widest) for a, b in self.factors(operands))

    def totals(
        self, operands: Operands, gpu: str | None, drop: bool, rng: Generator
    ) -> Iterator[Array]:
        if gpu is None or (core := tensor_core(gpu, self.factor_format)) is None:
            return super().totals(operands, None, drop, rng)
        # Each operand keeps its own format, unless both are cut, or are codes times scales.
        own = self.factor_format in self.problem.dtypes and self.formats[0] == self.problem.dtype
        formats = [
            as_multiplied(gpu, x if own else self.factor_format) for x in self.problem.dtypes
        ]
        return (
            matrix_unit.reduce(without_last(a) if drop else a, b, formats, self.kernel, core)
            for a, b in self.factors(operands)
        )

    @property
    def factor_format(self) -> Format:
        """The format that is multiplied."""
        widest = max(self.problem.dtypes, key=lambda fmt: fmt.precision)
        narrowed = self.kernel.input_precision
        return narrowed if narrowed is not None and widest.holds(narrowed) else widest

    @property
    def term_precision(self) -> int:
        return 2 * self.factor_format.precision

    @property
    def cores(self) -> dict[TensorCore, list[str]]:
        """The matrix units that this device emulates, and the GPUs that have each."""
        cores: dict[TensorCore, list[str]] = {}
        kernel = self.kernel
        if (kernel.accum_dtype, kernel.accum_rounding) == (fp32, "nearest"):
            for gpu in self.device.gpus:
                if core := tensor_core(gpu, self.factor_format):
                    cores.setdefault(core, []).append(gpu)
        return cores

    @property
    def emulates_gpus(self) -> bool:
        return bool(self.cores or self._cuts_by_default)

    @property
    def _cuts_by_default(self) -> Format | None:
        """The library's default precision, which an emulated GPU follows."""
        return self.kernel.default_precision if self.device.gpus else None

    def kernels(self) -> list[Runner]:
        if fmt := self._cuts_by_default:
            return self.with_kernel(input_precision=fmt, default_precision=None).kernels()
        runners = [
            replace(self.emulated(gpus[0]), name=f"emulated {'/'.join(gpus)} matrix unit")
            for gpus in self.cores.values()
        ] or super().kernels()
        if self.kernel.input_precision is None:
            return runners
        stated = self.kernel.input_rounding
        roundings: list[Rounding] = [stated] if stated else ["truncate", "nearest"]
        return [self._narrowed(runner, rounding) for runner in runners for rounding in roundings]

    def planted(self, fault: str | None = None) -> Runner:
        gpus = [*self.cores.values()]
        runner = self.emulated(gpus[-1][0], fault) if gpus else super().planted(fault)
        return self._narrowed(runner, self.kernel.input_rounding or "nearest")

    def _narrowed(self, runner: Runner, rounding: Rounding) -> Runner:
        if (fmt := self.kernel.input_precision) is None:
            return runner

        def narrow(operands: Operands, rng: Generator) -> Operands:
            return (*(fmt.round(x, rounding) for x in operands[:2]), *operands[2:])

        return runner.after(narrow, f", {fmt} inputs ({rounding})")


class Dot(Product, Rows):
    ops = ("dot",)

    def values(self, elements: int) -> int:
        # Exact float64 products take several arrays to find and two to hold.
        return super().values(elements) * (4 if self.term_precision > 53 else 1)

    def factors(self, operands: Operands) -> Iterator[Sequence[Array]]:
        yield operands

    def torch_ops(self) -> dict[str, TorchOp]:
        return {"torch.dot": lambda a, b: torch.stack(list(map(torch.dot, a, b)))}

    def torch_seconds(self, fmt: Format) -> float:
        # One call for each element.
        return super().torch_seconds(fmt) + 1e-5
