"""The whole description of one comparison."""

from dataclasses import dataclass, field
from typing import Any

from tolmodel.describe.inputs import Given, Input
from tolmodel.describe.kernel import Kernel, Reference
from tolmodel.formats import Format

DEFAULT_NUMEL = 2**20
DEFAULT_FLAKE_RATE = 1e-6


@dataclass(frozen=True)
class Problem:
    """What is computed, from which inputs, and how it is compared.

    `dtypes` and `inputs` have one entry for each operand; no `inputs` means any input.
    `parameters` holds the op's own sizes and options, defaults filled in: read `problem["n"]`.
    `stated` is what the caller wrote, parsed: it reproduces the call and marks the defaults.
    """

    op: str
    dtypes: tuple[Format, ...]
    inputs: tuple[Input, ...]
    kernel: Kernel
    reference: Reference
    parameters: tuple[tuple[str, Any], ...]
    numel: int
    flake_rate: float
    stated: dict[str, Any] = field(hash=False)

    def __getitem__(self, name: str) -> Any:
        return dict(self.parameters)[name]

    @property
    def dtype(self) -> Format:
        return self.dtypes[0]

    @property
    def has_tensors(self) -> bool:
        return any(isinstance(operand, Given) for operand in self.inputs)

    @property
    def element_rate(self) -> float:
        """Each element's share of the flake rate. The union bound needs no independence."""
        return self.flake_rate / max(self.numel, 1)
