"""How a matrix unit adds products."""

from dataclasses import dataclass

from tolmodel.formats import Format, Rounding, fp32

# Without fast accumulation, fp8 kernels move a narrow running sum into float32 this often.
PROMOTION_INTERVAL = 128


@dataclass(frozen=True)
class TensorCore:
    """Products are exact. `width` of them and the running sum are aligned to the largest exponent,
    cut toward zero to `fraction_bits` and added; the result is then rounded.
    """

    width: int
    fraction_bits: int
    rounding: Rounding = "truncate"

    @property
    def aligned(self) -> Format:
        """The grid that the addends are cut to, seen from the largest of them."""
        name = f"{self.fraction_bits} fraction bits"
        return Format(name, self.fraction_bits + 1, fp32.min_exponent, fp32.max)

    @property
    def stored(self) -> Format:
        """The running sum keeps no more bits than the alignment does."""
        return fp32 if self.aligned.holds(fp32) else self.aligned
