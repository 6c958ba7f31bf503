"""How each GPU's matrix unit adds products.

Products are exact. `width` of them and the running sum are aligned to the largest exponent, cut
toward zero to `fraction_bits` and added; the result is then rounded. The parameters are those of
Microsoft's MMA-Sim and of Khattak and Mikaitis's MATLAB-tensor-core, not measured here.
"""

from dataclasses import dataclass
from typing import Any

from tolmodel.describe import values
from tolmodel.formats import Format, Rounding, bf16, fp16, fp32, tf32

# Without fast accumulation, fp8 kernels move a narrow running sum into float32 this often.
PROMOTION_INTERVAL = 128


@dataclass(frozen=True)
class TensorCore:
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


_AMPERE = {"half": TensorCore(8, 24), "tf32": TensorCore(4, 24)}
_HOPPER = {"half": TensorCore(16, 25), "tf32": TensorCore(8, 25)}
GPUS: dict[str, dict[str, TensorCore]] = {
    "v100": {"float16": TensorCore(4, 23)},
    "a100": _AMPERE,
    "ada": _AMPERE | {"fp8": TensorCore(16, 13)},
    "h100": _HOPPER | {"fp8": TensorCore(32, 13)},
    "b200": _HOPPER | {"fp8": TensorCore(32, 25)},
    "mi300": {"half": TensorCore(8, 24, "nearest"), "fp8": TensorCore(16, 24, "nearest")},
}

_NAMES = {name: name for name in ("any", "cpu", *GPUS)} | {
    "volta": "v100",
    "ampere": "a100",
    "l4": "ada",
    "l40": "ada",
    "l40s": "ada",
    "rtx4090": "ada",
    "hopper": "h100",
    "h200": "h100",
    "blackwell": "b200",
    "mi300x": "mi300",
}


def as_hardware(value: Any, argument: str) -> str:
    return values.choice(value, argument, _NAMES)


def tensor_core(gpu: str, operands: Format) -> TensorCore | None:
    """The unit that multiplies this format, or None where ordinary arithmetic does."""
    units = GPUS.get(gpu, {})
    if operands in (bf16, fp16):
        return units.get(operands.name, units.get("half"))
    if operands == tf32:
        return units.get("tf32")
    # A GPU with no fp8 unit widens such operands to float16.
    return units.get("fp8", tensor_core(gpu, fp16)) if operands.precision < 8 else None
