"""How a matrix unit adds products."""

from dataclasses import dataclass, replace
from typing import Literal

from tolmodel.formats import Format, Rounding, fp32

# Without fast accumulation, fp8 kernels move a narrow running sum into float32 this often.
PROMOTION_INTERVAL = 128
# What the design "products first" keeps beyond float32's last bit, before it rounds.
GUARD_BITS = 8


@dataclass(frozen=True)
class TensorCore:
    """One step adds `width` exact products to the running sum. The designs:

    fused: all are cut toward zero, to `fraction_bits` below the largest exponent among them, and
        added; the total is rounded. A product counts with exponent(a) + exponent(b), a subnormal
        operand with its format's least exponent, and a zero not at all.
    products first: the products alone are cut so and added, in `lanes` interleaved groups. Their
        sum meets the running one with `GUARD_BITS` more, rounded down, and the total is rounded.
    pairs: ordinary float32 additions, as a tree within the step. Subnormals are flushed to zero.
    exact: nothing is lost before the total is rounded.
    """

    width: int
    fraction_bits: int
    rounding: Rounding = "truncate"
    design: Literal["fused", "products first", "pairs", "exact"] = "fused"
    lanes: int = 1

    @property
    def aligned(self) -> Format:
        """The grid that the addends are cut to, seen from the largest of them."""
        name = f"{self.fraction_bits} fraction bits"
        return Format(name, self.fraction_bits + 1, 2 * fp32.min_exponent, fp32.max)

    @property
    def stored(self) -> Format:
        """The running sum keeps no more bits than the alignment does."""
        narrow = replace(self.aligned, min_exponent=fp32.min_exponent)
        return fp32 if narrow.holds(fp32) else narrow
