"""The errors of single operations, and one side of a layer's comparison."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Array, Format, fp32
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.one_rounding import within
from tolmodel.model.sampling import REACH
from tolmodel.platforms.intermediates import LOG2_E_ERROR


@dataclass(frozen=True)
class Run:
    """A kernel on inputs of `dtype`, and the chance `rate` that one element may fail with.

    `rounded_to` is set where this side rounds inputs that the other side sees unrounded.
    `stored` names the intermediates that it may keep in the output's format.
    """

    kernel: Kernel
    dtype: Format
    rate: float
    rounded_to: Format | None = None
    stored: tuple[str, ...] = ()

    @property
    def accum(self) -> Format:
        return self.kernel.accum_dtype

    @property
    def narrow_allowance(self) -> bool:
        """Whether torch's op may store intermediates in a format narrower than it computes in."""
        return self.kernel.torch_allowance and not self.kernel.out_dtype.holds(self.accum)

    @property
    def deviations(self) -> float:
        """How many deviations out a failure lies."""
        return max(-float(ndtri(self.rate / 2)), 3.0)

    def reach(self, error: Error) -> Array:
        """About the largest size of this error that the rate lets happen."""
        noise = np.minimum(self.deviations * np.sqrt(error.variance), error.cap)
        return np.abs(error.bias) + error.bias_radius + noise

    def last(self, size: Any) -> Error:
        """The last operation's rounding, unless it is the cast itself."""
        return Error() if self.accum == self.kernel.out_dtype else rounding(size, self.accum)

    def function(self, size: Any) -> Error:
        """A library function's error: even over its budget. Narrow types round a wide result."""
        if not self.accum.holds(fp32):
            return rounding(size, self.accum)
        return within(self.kernel.device.function_ulps * self.accum.spacing(np.abs(size) * 1.0))

    def exp(self, gap: Array, exact: Any = False) -> Error:
        """The relative error of exp(-gap), where gap comes from a subtraction, `exact` or not."""
        error = within(np.where(exact, 0, half_step(gap, self.accum))) + self.function(gap > 0)
        if not self.kernel.device.gpu or not self.accum.holds(fp32):
            return error
        # GPU kernels take exp2(gap * log2(e)), which rounds the constant and the product.
        return error + rounding(gap, self.accum) + rounding(LOG2_E_ERROR * gap, self.accum)


def rounding(size: Any, fmt: Format, times: int = 1) -> Error:
    """Roundings of values whose place in their binade is not known: each is within u of itself."""
    error = within(fmt.unit_roundoff * np.maximum(np.abs(size), fmt.smallest_normal))
    return error.repeated(times) if times > 1 else error


def half_step(value: Any, fmt: Format, moved: Any = 0.0) -> Array:
    """The most that rounding moves a value that earlier errors have `moved` by up to so much."""
    size = np.abs(value) + moved
    return np.minimum(fmt.spacing(size) / 2, size)


def averaged(error: Error, share: Array, count: Any) -> Error:
    """The sum along each row of `count` independent errors, each times its `share`."""
    weight = share * count
    return Error(
        variance=np.sum(error.variance * share * weight, axis=-1, keepdims=True),
        cap=np.sum(error.cap * weight, axis=-1, keepdims=True),
    )


def trimmed(error: Error) -> Error:
    """With the cap brought in to as far as the model looks, and the mean of unknown sign.

    A long sum's hard bound is so far out that it would undo the caps of the errors beside it.
    The second term is the quantile of the exponential tail that a fourth cumulant gives.
    """
    heavy = np.sqrt(np.maximum(error.fourth, 0) / (6 * error.variance + 1e-300))
    far = REACH * np.sqrt(error.variance) + REACH**2 / 2 * heavy
    radius = np.abs(error.bias) + error.bias_radius
    return Error(0.0, radius, error.variance, 0.0, error.fourth, np.minimum(error.cap, far))
