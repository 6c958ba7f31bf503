"""One tensor of the model with its simulated errors, in as many runs as a comparison needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from tolmodel.formats import Format
from tolmodel.tracing.noise import Noise


@dataclass(frozen=True)
class Simulated:
    """The true values, and the errors of each noisy run.

    The rest says what lies between it and the recorded tensors that it was computed from.
    """

    exact: Tensor
    errors: Tensor
    format: Format
    # The coarsest unit roundoff on the way.
    unit: float
    # Ops that decide on rounded values, and ops that draw random values.
    decisions: tuple[str, ...] = ()
    random: tuple[str, ...] = ()
    # As in the judge's `Facts`.
    terms: int = 0
    float32_product: bool = False
    # Whether the errors hold the last rounding. Those of a lone product of exact inputs do not.
    rounded: bool = True


@dataclass
class Simulation:
    """`eager` is the tensor as eager torch has it, and `run` simulates it in so many runs."""

    eager: Tensor
    run: Callable[[int], Simulated]
    _latest: Simulated | None = None

    def at_least(self, runs: int) -> Simulated:
        if self._latest is None or len(self._latest.errors) < runs:
            self._latest = None  # Frees it first.
            self._latest = self.run(runs)
        return self._latest

    @property
    def latest(self) -> Simulated:
        return self.at_least(1)

    def with_rounded(self, sizes: Tensor) -> "Simulation":
        """The same, if values of these sizes were also rounded and then added into it."""

        def run(runs: int) -> Simulated:
            one, noise = self.run(runs), Noise(0)
            for x in one.errors:
                noise.round(rounded := sizes.to(one.exact, copy=True), one.format)
                x += rounded.sub_(sizes.to(one.exact))
            return one

        return replace(self, run=run, _latest=None)
