"""What each device does when it rounds.

The matrix units are those of Microsoft's MMA-Sim 2.1 and of Khattak and Mikaitis's
MATLAB-tensor-core, which also recorded results on NVIDIA cards.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tolmodel.formats import Format, bf16, fp16, fp64, tf32
from tolmodel.platforms.units import TensorCore

RECORDED = "agree bit for bit with results recorded on real cards"
SIMULATED = "agree bit for bit with the MMA-Sim simulator, and were not run on a card"
UNPUBLISHED = "are not published, so the worst of all known units is assumed, with flushing"


@dataclass(frozen=True)
class Hardware:
    """`cpu` and `gpu` say whose kernels may run: "any" has both, and a TPU counts as a GPU.

    `like` lists the hardware whose units this may have, where it has no `units` of its own.
    `evidence` ends the sentence "its matrix units ...". `flushes` are the formats whose subnormals
    a product may take as zero. `float32_as` is the precision of float32 products by default.
    """

    units: Mapping[str, TensorCore] = field(default_factory=dict)
    evidence: str = RECORDED
    cpu: bool = False
    gpu: bool = True
    like: tuple[str, ...] = ()
    flushes: tuple[Format, ...] = ()
    float32_as: Format | None = None
    nvidia: bool = True

    @property
    def function_ulps(self) -> int:
        """The most that exp, log, tanh or erf errs by.

        CUDA's programming guide gives 2 ULPs. torch's CPU kernels call SLEEF's 1-ULP functions.
        """
        return 2 if self.gpu else 1


def _amd(units: Mapping[str, TensorCore], *flushes: Format) -> Hardware:
    return Hardware(units, SIMULATED, flushes=flushes, nvidia=False)


_AMPERE = {"half": TensorCore(8, 24), "tf32": TensorCore(4, 24)}
_HOPPER = {"half": TensorCore(16, 25), "tf32": TensorCore(8, 25)}
_CDNA1 = TensorCore(4, fp64.precision - 1, "nearest", "exact")
_CDNA3 = TensorCore(8, 24, "nearest", "products first")
GPUS = {
    "v100": Hardware({"float16": TensorCore(4, 23)}),
    "t4": Hardware({"float16": _AMPERE["half"]}, SIMULATED),
    "a100": Hardware(_AMPERE),
    "ada": Hardware(_AMPERE | {"fp8": TensorCore(16, 13)}),
    "h100": Hardware(_HOPPER | {"fp8": TensorCore(32, 13)}),
    "b200": Hardware(_HOPPER | {"fp8": TensorCore(32, 25)}),
    "mi100": _amd({"float16": _CDNA1, "bfloat16": replace(_CDNA1, width=2)}),
    "mi200": _amd({"half": TensorCore(4, 23, "nearest", "pairs")}, fp16, bf16),
    "mi300": _amd(
        {
            "half": _CDNA3,
            "tf32": replace(_CDNA3, width=4),
            "fp8": replace(_CDNA3, width=16, lanes=2),
        }
    ),
}
USUAL_GPUS = ("v100", "a100", "ada", "h100", "b200", "mi300")
_UNKNOWN = Hardware({}, UNPUBLISHED, like=tuple(GPUS), flushes=(fp16, bf16), nvidia=False)
_USUAL = Hardware({}, "agree bit for bit with recorded results or a simulator", like=USUAL_GPUS)
HARDWARE = {
    # A CPU's bf16 instructions flush subnormals (measured with AVX512-BF16).
    "cpu": Hardware(cpu=True, gpu=False, flushes=(bf16,), nvidia=False),
    "any": replace(_USUAL, cpu=True, flushes=(bf16,)),
    "gpu": _USUAL,
    **GPUS,
    **dict.fromkeys(("mi350", "mps", "xpu"), _UNKNOWN),
    # JAX's guide "Matmul precision", and torch_xla.backends.
    "tpu": replace(_UNKNOWN, float32_as=bf16),
}


def tensor_core(hardware: str, operands: Format) -> TensorCore | None:
    """The one unit that multiplies this format, or None where there is no such unit."""
    units = HARDWARE[hardware].units
    if operands in (bf16, fp16):
        return units.get(operands.name, units.get("half"))
    if operands == tf32:
        return units.get("tf32")
    # A GPU with no fp8 unit widens such operands to float16.
    return units.get("fp8", tensor_core(hardware, fp16)) if operands.precision < 8 else None


def tensor_cores(hardware: str, operands: Format) -> list[TensorCore]:
    """Every unit that may multiply this format there."""
    found = (tensor_core(one, operands) for one in HARDWARE[hardware].like or [hardware])
    return list(dict.fromkeys(filter(None, found)))


def as_multiplied(hardware: str, operand: Format) -> Format:
    """The format in which the unit is given an operand: float16 for fp8, without an fp8 unit."""
    widened = operand.precision < bf16.precision and "fp8" not in HARDWARE[hardware].units
    return fp16 if widened else operand


def has_tf32(hardware: str) -> bool:
    """Whether a float32 product can run as TF32 there."""
    return bool(tensor_cores(hardware, tf32))
