"""What a library's 16-bit layers store in 16 bits on the way, though they compute in float32."""

import math
from typing import NamedTuple

from tolmodel.platforms.hardware import Hardware

# The softmax family: x - max, its exp before or only after it is summed, the sum, and its log.
DIFFERENCES, EXPONENTIALS, NUMERATORS = "x - max", "each term of the total", "exp(x - max)"
TOTAL, LOGARITHM = "the total", "its logarithm"
# A norm before its weight; attention's exp(score - max); gradient * p in softmax's backward.
NORMALISED, WEIGHTS, PRODUCTS = "the normalised value", "the weights", "the products"


class Row(NamedTuple):
    """`on` is "cpu", "gpu" or None for both; `last_axis` is None where the axis does not matter."""

    library: str
    op: str
    values: tuple[str, ...]
    source: str
    on: str | None = None
    last_axis: bool | None = None


_CPU_SOFTMAX = "ATen/native/cpu/SoftMaxKernel.cpp"
ROWS = (
    Row("torch", "softmax", (NUMERATORS,), _CPU_SOFTMAX, "cpu", last_axis=False),
    Row("torch", "log_softmax", (TOTAL, LOGARITHM), _CPU_SOFTMAX, "cpu", last_axis=True),
    Row(
        "torch",
        "logsumexp",
        (DIFFERENCES, EXPONENTIALS, TOTAL, LOGARITHM),
        "ATen/native/ReduceOps.cpp, where it is one op after another",
    ),
    Row("torch", "softmax_backward", (PRODUCTS,), "ATen/native/cuda/SoftMax.cu", "gpu"),
    Row("torch", "rms_norm", (NORMALISED,), "F.rms_norm(x) * weight, as models write it"),
    Row("torch", "attention", (WEIGHTS,), "ATen/native/cpu/FlashAttentionKernel.cpp"),
)

# That attention kernel takes this many keys at a time. With fewer queries than each limit, it takes
# the block of queries beside it.
KEY_BLOCK, QUERY_BLOCKS = 512, ((192, 32), (768, 64), (math.inf, 256))
# In 16 bits on x86 its exp is a cubic (Vectorized::fexp_u20), off by 1.1e-4 in the exponent of 2.
FAST_EXP = 1.1e-4 * math.log(2)
# GPU kernels take exp(x) as exp2(x * log2(e)). In float32 that constant is off by this many u.
LOG2_E_ERROR = 0.224


def stored_narrow(
    library: str, op: str, device: Hardware, last_axis: bool | None = None
) -> tuple[str, ...]:
    """The values that any kernel which may run stores. An unknown axis may be any."""
    return tuple(
        value
        for row in ROWS
        if (row.library, row.op) == (library, op)
        and (row.on is None or getattr(device, row.on))
        and (None in (last_axis, row.last_axis) or last_axis == row.last_axis)
        for value in row.values
    )
