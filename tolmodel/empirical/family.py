"""What `verify` needs to know about a family of ops."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.describe.inputs import Distribution, Given, Input
from tolmodel.describe.problem import Problem
from tolmodel.empirical.arithmetic import cast, round_pair
from tolmodel.empirical.devices import CPU, Device, as_device, borrowed_rng, host_array
from tolmodel.empirical.devices import CannotRun as CannotRun
from tolmodel.formats import Array, Format, as_float64, fp64

# Values in one batch: 32 MiB in float64, and an emulation holds about eight such arrays.
BATCH_VALUES = 2**22
# Values in a batch that cannot be cut smaller, such as one long sum: the most that fits in 1 GiB.
MAX_VALUES = 2**24
# Rough costs in seconds on a 2-core Xeon. They size a run without a clock, so a seed repeats it.
DRAW_SECONDS = 5e-8
BATCH_SECONDS = 5e-4
_PIECE = 2**16

Operands = tuple[Array, ...]
Callback = Callable[..., Any]
# By the name of an op.
FAMILIES: dict[str, type["Family"]] = {}


@dataclass(frozen=True)
class Batch:
    """The inputs of some output elements.

    `unrounded` is kept only for an unquantized reference. Where the operands were cut from whole
    arrays, drawn (`source`) or given, `positions` says where they lie in the flattened result.
    """

    operands: Operands
    unrounded: Operands = ()
    positions: NDArray[np.int64] | None = None
    source: Operands = ()
    trial: int = 0


@dataclass(frozen=True)
class Runner:
    """One kernel: from a batch to its flattened output, and what that roughly costs."""

    name: str
    run: Callable[[Batch, Generator], Array]
    element_seconds: float = 0.0
    batch_seconds: float = 0.0
    emulated: bool = False

    def after(self, change: Callable[[Operands, Generator], Operands], name: str = "") -> "Runner":
        def run(batch: Batch, rng: Generator) -> Array:
            return self.run(replace(batch, operands=change(batch.operands, rng)), rng)

        return replace(self, name=self.name + name, run=run)


class Family(ABC):
    """Ops that share their inputs, kernels and faults, for one problem on one device.

    `resources` outlives the run: enter there whatever must be closed.
    """

    ops: ClassVar[tuple[str, ...]]
    # Whether elements share no inputs, so that one batch can hold many trials.
    independent = False

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("ops", ()), cls))

    def __init__(self, problem: Problem, device: Device, resources: ExitStack) -> None:
        self.problem, self.kernel = problem, problem.kernel
        self.device, self.resources = device, resources

    @property
    def library(self) -> str:
        """Whose arrays `callers` hands to a kernel."""
        return "torch"

    @property
    def outputs(self) -> int:
        """The elements of one whole trial."""
        return math.prod(self.result_shape) if self.problem.has_tensors else self.problem.numel

    @property
    def result_shape(self) -> tuple[int, ...]:
        """On the test's own tensors."""
        return self.arrays[0].shape

    @property
    def granule(self) -> int:
        """The fewest elements that a batch can hold."""
        return 1

    @property
    def emulates_gpus(self) -> bool:
        """Whether this device's `gpus` would compute the op in their matrix units."""
        return False

    @abstractmethod
    def values(self, elements: int) -> int:
        """How many numbers a batch of that many elements holds."""

    def seconds(self, elements: int) -> float:
        """The cost of such a batch and of its exact result."""
        return BATCH_SECONDS + DRAW_SECONDS * self.values(elements)

    @abstractmethod
    def batches(self, elements: int, rng: Generator) -> Iterator[Batch]:
        """Batches of about that size: fresh draws without end, or the given tensors once over."""

    @abstractmethod
    def exact(self, operands: Operands) -> tuple[Array, Array]:
        """The true result, flattened, as the nearest float64 and its remainder."""

    @abstractmethod
    def kernels(self) -> list[Runner]:
        """Correct kernels that have the problem's description. Trials take them in turn."""

    @abstractmethod
    def fault(self, name: str) -> Runner | None:
        """The kernel with a planted fault, or None if this family does not know that fault."""

    @abstractmethod
    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        """What a caller's kernel is given, and the shape that it must return."""

    def other_kernels(self) -> list[Runner]:
        """Kernels of the same description, arranged to add in another order."""
        return self.kernels()

    def with_problem(self, **changes: Any) -> Any:
        return type(self)(replace(self.problem, **changes), self.device, self.resources)

    def with_kernel(self, **changes: Any) -> Any:
        return self.with_problem(kernel=replace(self.kernel, **changes))

    def references(self) -> list[Runner]:
        """The kernels that compute `expected`; none where it is the true result."""
        reference, dtypes = self.problem.reference, self.problem.dtypes
        if reference.kernel is None:
            return []
        if reference.kind == "dtype":
            dtypes = (self.problem.stated["reference"],) * len(dtypes)
        problem = replace(self.problem, kernel=reference.kernel, dtypes=dtypes)
        families = [
            type(self)(problem, device, self.resources)
            for device in self._reference_devices(reference.kernel.hardware)
        ]
        if reference.kind != "dtype":
            return [runner for family in families for runner in family.other_kernels()]
        return [
            runner.after(lambda operands, _: tuple(cast(x, dtypes[0]) for x in operands))
            for family in families
            for runner in family.kernels()
        ]

    def _reference_devices(self, hardware: str) -> list[Device]:
        """A GPU's bias cancels against its own, so where the description allows, add the CPU."""
        if hardware == "any":
            return (
                [self.device] if self.device.is_cpu and not self.device.gpus else [CPU, self.device]
            )
        if hardware == self.kernel.hardware:
            return [self.device]
        return [CPU if hardware == "cpu" else as_device(hardware)]

    def true_result(self, batch: Batch) -> tuple[Array, Array | float]:
        """`expected` and its remainder, for a reference that no kernel computes."""
        high, low = self.exact(batch.unrounded or batch.operands)
        if (fmt := self.problem.reference.format) is None:
            return high, low
        return round_pair(high, low, fmt, "nearest", None), 0.0

    def callers(self, kernel: Callback) -> Runner:
        """The caller's own kernel. It costs about what torch's does."""

        latest: dict[int, Any] = {}

        def run(batch: Batch, rng: Generator) -> Array:
            # On given tensors, one call serves all the batches of a trial.
            if batch.trial not in latest or not self.problem.has_tensors:
                latest.clear()
                latest[batch.trial] = self.call(
                    kernel, *self.arguments(batch, kernel), rng
                ).reshape(-1)
            result = latest[batch.trial]
            return as_float64(result if batch.positions is None else result[batch.positions])

        return Runner("the caller's kernel", run, self.kernels()[0].element_seconds)

    def call(
        self, kernel: Callback, tensors: list[torch.Tensor], shape: Sequence[int], rng: Generator
    ) -> Any:
        with borrowed_rng(self.device, rng):
            result = kernel(*tensors)
        if not hasattr(result, "shape"):
            raise TypeError(f"kernel must return a tensor; got {result!r:.60}")
        if [size for size in result.shape if size != 1] != [size for size in shape if size != 1]:
            given = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(
                f"kernel returned shape {tuple(result.shape)} for inputs of shape {given}; "
                f"op {self.problem.op!r} must return {tuple(shape)}"
            )
        return result

    @property
    def needs_remainder(self) -> bool:
        """Whether float64 itself is too coarse to serve as the true result."""
        return fp64 in (self.kernel.accum_dtype, self.kernel.out_dtype)

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Where each operand comes from."""
        return self.problem.inputs

    @property
    def formats(self) -> tuple[Format, ...]:
        """What each operand is rounded to."""
        return self.problem.dtypes

    @cached_property
    def arrays(self) -> list[NDArray[Any]]:
        """The caller's own tensors, on the host."""
        return [host_array(given) for given in self.inputs if isinstance(given, Given)]

    def whole(self, given: Input, fmt: Format) -> torch.Tensor:
        """A copy of one of the caller's tensors, for the caller's kernel."""
        assert isinstance(given, Given)
        if isinstance(given.array, torch.Tensor) and given.format == fmt:
            return given.array.to(self.device.target, copy=True)
        return self.device.tensor(rounded(host_array(given), fmt), fmt)

    def draw(self, shapes: Sequence[tuple[int, ...]], rng: Generator) -> Batch:
        """A batch with one operand of each shape, from the problem's distributions."""
        inputs = zip(self.inputs, shapes, strict=True)
        return self.batch([sample(source, shape, rng) for source, shape in inputs])

    def batch(
        self, unrounded: Sequence[NDArray[Any]], positions: NDArray[np.int64] | None = None
    ) -> Batch:
        operands = tuple(map(rounded, unrounded, self.formats))
        kept = unrounded if self.problem.reference.kind == "unquantized" else ()
        return Batch(operands, tuple(np.asarray(x, np.float64) for x in kept), positions)


def sample(source: Input, shape: tuple[int, ...], rng: Generator) -> Array:
    assert isinstance(source, Distribution)
    return source.sample(shape, rng)


def rounded(values: NDArray[Any], fmt: Format) -> Array:
    """A float64 copy on the grid of `fmt`, rounded in pieces that stay in the cache."""
    result = np.array(values, np.float64, order="C")
    flat = result.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        flat[start : start + _PIECE] = cast(flat[start : start + _PIECE], fmt)
    return result


def in_turn(count: int, size: int, rng: Generator) -> Iterator[NDArray[np.int64]]:
    """All of range(count) in random groups of `size`, each in its own order.

    Steps that share no factor with `count` visit it all, with no permutation held in memory.
    """
    first, step = int(rng.integers(count)), int(rng.integers(min(count, 2**20))) + 1
    while math.gcd(step, count) > 1:
        step += 1
    for start in range(0, count, size):
        yield np.sort((first + step * np.arange(start, min(start + size, count))) % count)


def requires(kernel: Callback, count: int) -> bool:
    """Whether a function cannot do without several arguments, or takes any number of them."""
    try:
        parameters = inspect.signature(kernel).parameters.values()
    except ValueError:
        return False
    needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    return needed == count or any(p.kind == p.VAR_POSITIONAL for p in parameters)
