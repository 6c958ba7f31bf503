"""What each device does when it rounds.

The matrix units are those of Microsoft's MMA-Sim and of Khattak and Mikaitis's MATLAB-tensor-core.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tolmodel.formats import Format, bf16, fp16, tf32
from tolmodel.platforms.units import TensorCore


@dataclass(frozen=True)
class Hardware:
    """`cpu` and `gpu` say whose kernels may run: "any" has both."""

    units: Mapping[str, TensorCore] = field(default_factory=dict)
    cpu: bool = False
    gpu: bool = True

    @property
    def function_ulps(self) -> int:
        """The most that exp, log, tanh or erf errs by.

        CUDA's programming guide gives 2 ULPs. torch's CPU kernels call SLEEF's 1-ULP functions.
        """
        return 2 if self.gpu else 1


_AMPERE = {"half": TensorCore(8, 24), "tf32": TensorCore(4, 24)}
_HOPPER = {"half": TensorCore(16, 25), "tf32": TensorCore(8, 25)}
GPUS = {
    "v100": Hardware({"float16": TensorCore(4, 23)}),
    "a100": Hardware(_AMPERE),
    "ada": Hardware(_AMPERE | {"fp8": TensorCore(16, 13)}),
    "h100": Hardware(_HOPPER | {"fp8": TensorCore(32, 13)}),
    "b200": Hardware(_HOPPER | {"fp8": TensorCore(32, 25)}),
    "mi300": Hardware({"half": TensorCore(8, 24, "nearest"), "fp8": TensorCore(16, 24, "nearest")}),
}
HARDWARE = {"any": Hardware(cpu=True), "cpu": Hardware(cpu=True, gpu=False), **GPUS}
NAMES = {name: name for name in HARDWARE} | {
    "volta": "v100",
    "ampere": "a100",
    **dict.fromkeys(("l4", "l40", "l40s", "rtx4090"), "ada"),
    **dict.fromkeys(("hopper", "h200"), "h100"),
    "blackwell": "b200",
    "mi300x": "mi300",
}


def tensor_core(hardware: str, operands: Format) -> TensorCore | None:
    """The unit that multiplies this format, or None where ordinary arithmetic does."""
    units = HARDWARE[hardware].units
    if operands in (bf16, fp16):
        return units.get(operands.name, units.get("half"))
    if operands == tf32:
        return units.get("tf32")
    # A GPU with no fp8 unit widens such operands to float16.
    return units.get("fp8", tensor_core(hardware, fp16)) if operands.precision < 8 else None


def has_tf32(hardware: str) -> bool:
    """Whether a float32 product can run as TF32 there."""
    return hardware == "any" or tensor_core(hardware, tf32) is not None
