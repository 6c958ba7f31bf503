"""What a rule is given while its op is replayed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tolmodel.formats import fp32
from tolmodel.tracing.graph import Node, View
from tolmodel.tracing.noise import unit

Arguments = dict[str, Any]
# Up to this length even a biased float32 sum errs by n * 2^-24 = 2^-12, half of fp16's roundoff.
SHORT = 2**12


@dataclass(slots=True)
class Context:
    """`noise` is None where the op is to be exact. `stalls` collects the ops whose sums can.

    `decided` gives the true run's choice in place of the op's own. A `stressed` run keeps its own.
    """

    node: Node
    noise: Any
    zeros: Callable[[View | None], Tensor]
    stalls: dict[str, None]
    decided: Callable[[Tensor], Tensor]
    stressed: bool

    @property
    def on_cpu(self) -> bool:
        """Whether a CPU's kernel may run. Only then are its own extra roundings allowed for."""
        return self.node.kernel.device.cpu

    @property
    def on_torch_gpu(self) -> bool:
        """Whether only torch's own GPU kernels may run."""
        return not self.on_cpu and self.node.kernel.library == "torch"

    @property
    def one_rounding(self) -> float:
        """The relative deviation of a rounding in the format that the op computes in, at most."""
        return unit(self.node.wide) / math.sqrt(3)

    @property
    def one_function(self) -> float:
        """The same for exp, log and their like. An ULP is at most 2u; 16 bits only round."""
        ulps = self.node.kernel.device.function_ulps
        return self.one_rounding * (2 * ulps if self.node.wide.holds(fp32) else 1)

    def negligible(self, terms: int = 1) -> bool:
        """Whether the inputs' 16-bit errors dwarf those of a float32 sum of so many terms."""
        return self.node.before.unit > SHORT * self.node.wide.unit_roundoff and terms <= SHORT

    def stored(self, name: str, x: Tensor) -> Tensor:
        """Round x in place, if the kernel stores this intermediate in the narrow format."""
        if self.noise and name in self.node.stored:
            self.noise.round(x, self.node.narrow)
        return x


def as_tensor_like(value: Any, like: Tensor) -> Tensor:
    """An argument that may be a number, a list or a tensor, beside `like` and in its dtype."""
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)
