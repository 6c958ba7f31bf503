"""Where a kernel's roundings happen, and what its result is compared with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tolmodel.describe import values
from tolmodel.describe.orders import Order, as_order
from tolmodel.errors import suggestion
from tolmodel.formats import Format, Rounding, as_format, fp32, tf32
from tolmodel.platforms.hardware import HARDWARE, NAMES, Hardware

Parser = Callable[[Any, str], Any]


@dataclass(frozen=True)
class Kernel:
    """The terms are cut into `split_k` runs, and each is added in `order` in `accum_dtype`.

    The runs' sums are stored and added in `reduce_dtype`; the total is cast to `out_dtype`.
    None for `input_rounding` or `bias_after_cast` covers both ways.
    `torch_allowance` is set while the caller has not described the kernel: the op then also
    covers the extra roundings of torch's own op of that name.
    """

    out_dtype: Format
    accum_dtype: Format
    reduce_dtype: Format
    order: Order = "any"
    rounding: Rounding = "nearest"
    accum_rounding: Rounding = "nearest"
    split_k: int = 1
    input_precision: Format | None = None
    input_rounding: Rounding | None = None
    hardware: str = "any"
    fast_accum: bool = False
    bias_after_cast: bool | None = None
    torch_allowance: bool = False

    @property
    def device(self) -> Hardware:
        return HARDWARE[self.hardware]

    def in_order(self, order: Order = "sequential") -> "Kernel":
        """One kernel of this description: with `order`, unless its own is known."""
        return replace(self, order=order) if self.order == "any" else self

    def narrow_accumulator(self, dtype: Format) -> "Kernel":
        """The fault of adding in the inputs' format, or under fp8 in the output's."""
        fmt = dtype if dtype.precision >= 8 else self.out_dtype
        loop = replace(self.in_order(), hardware="cpu", torch_allowance=False)
        return replace(loop, accum_dtype=fmt, reduce_dtype=fmt)

    def to_nearest(self) -> "Kernel":
        """The fault of rounding to nearest where it should be stochastic."""
        modes: dict[str, Any] = {
            x: "nearest" for x, mode in vars(self).items() if mode == "stochastic"
        }
        return replace(self, **modes)


ReferenceKind = Literal["kernel", "exact", "rounded", "dtype", "other", "unquantized"]


@dataclass(frozen=True)
class Reference:
    """What `expected` is. `kernel` computes it, for the kinds "kernel", "dtype" and "other"."""

    kind: ReferenceKind
    kernel: Kernel | None = None
    # The format that `expected` was last rounded to; None where it is left unrounded.
    format: Format | None = None


def value_format(value: Any, argument: str) -> Format:
    fmt = as_format(value, argument)
    if fmt.name.endswith("fnu"):
        raise ValueError(f"{argument}={fmt} holds scales, with no sign; it cannot hold data")
    return fmt


def as_hardware(value: Any, argument: str) -> str:
    return values.choice(value, argument, NAMES)


_ROUNDINGS = {name: name for name in ("nearest", "stochastic", "truncate")} | {
    "rne": "nearest",
    "sr": "stochastic",
    "truncation": "truncate",
    "rtz": "truncate",
}


def _rounding(value: Any, argument: str) -> str:
    return values.choice(value, argument, _ROUNDINGS)


def _input_rounding(value: Any, argument: str) -> str:
    if (rounding := _rounding(value, argument)) == "stochastic":
        raise ValueError(f"{argument} must be 'nearest' or 'truncate'; got {value!r}")
    return rounding


def _input_precision(value: Any, argument: str) -> Format:
    """TF32, or float32 (Triton's "ieee") to say that inputs are left as they are."""
    fmt = fp32 if isinstance(value, str) and value.lower() == "ieee" else as_format(value, argument)
    if fmt not in (tf32, fp32):
        raise ValueError(f"{argument} must be 'tf32' or 'ieee'; got {value!r}")
    return fmt


REDUCTION_ARGUMENTS: dict[str, Parser] = {
    "out_dtype": value_format,
    "accum_dtype": value_format,
    "order": as_order,
    "rounding": _rounding,
    "accum_rounding": _rounding,
    "split_k": values.size,
    "reduce_dtype": value_format,
    "hardware": as_hardware,
}
PRODUCT_ARGUMENTS: dict[str, Parser] = REDUCTION_ARGUMENTS | {
    "input_precision": _input_precision,
    "input_rounding": _input_rounding,
    "fast_accum": values.flag,
    "bias_after_cast": values.flag,
}
# Stating any of these says how the kernel works inside, which ends the allowance for torch's.
_DESCRIBING = {"accum_dtype", "order", "split_k", "reduce_dtype", "input_precision"}
_KINDS = ("kernel", "exact", "rounded", "unquantized")


def as_reference(value: Any, argument: str) -> str | Format | dict[str, Any]:
    if isinstance(value, Mapping):
        for name in value.keys() - PRODUCT_ARGUMENTS.keys():
            raise TypeError(
                f"{argument} has no kernel argument {name!r}. {suggestion(name, PRODUCT_ARGUMENTS)}"
            )
        return {
            name: PRODUCT_ARGUMENTS[name](value[name], f"{argument}'s {name}") for name in value
        }
    if not isinstance(value, str):
        return value_format(value, argument)
    name = value.strip().lower().replace("unquantised", "unquantized")
    if name in _KINDS:
        return name
    try:
        return value_format(value, argument)
    except ValueError:
        choices = suggestion(name, [*_KINDS, "float32", "float64"])
        raise ValueError(
            f"{argument}={value!r} is not a kind of reference or a format. {choices} "
            "A dict describes another kernel."
        ) from None


def build_kernel(dtype: Format, stated: Mapping[str, Any], defaults: Mapping[str, Any]) -> Kernel:
    """The kernel from the caller's parsed arguments, then the op's defaults, then the general."""
    chosen = {
        name: value for name, value in {**defaults, **stated}.items() if name in PRODUCT_ARGUMENTS
    }
    chosen.setdefault("out_dtype", fp32 if dtype == tf32 else dtype)
    chosen.setdefault("accum_dtype", fp32 if fp32.holds(dtype) else dtype)
    chosen.setdefault("reduce_dtype", chosen["accum_dtype"])
    if chosen.get("input_precision") == fp32:
        del chosen["input_precision"]
    return Kernel(**chosen, torch_allowance=not _DESCRIBING & stated.keys())


def build_reference(
    dtype: Format, stated: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Reference:
    value = stated.get("reference", defaults.get("reference", "kernel"))
    kernel = build_kernel(dtype, stated, defaults)
    if isinstance(value, Format):
        other = build_kernel(value, {"hardware": kernel.hardware}, {})
        return Reference("dtype", other, other.out_dtype)
    if isinstance(value, dict):
        other = build_kernel(dtype, {**stated, **value}, defaults)
        return Reference("other", other, other.out_dtype)
    if value == "kernel":
        return Reference("kernel", replace(kernel, order="any"), kernel.out_dtype)
    return Reference(value, None, kernel.out_dtype if value == "rounded" else None)
