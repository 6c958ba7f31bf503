"""The known formats, and every ordinary way to spell them.

The parameters are written out because importing ml_dtypes costs more than a recommendation.
The tests hold them against ml_dtypes on every code point.
"""

import sys

import numpy as np

from tolmodel.errors import suggestion
from tolmodel.formats.format import Format

bf16 = Format("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127)
fp16 = Format("float16", 11, -14, 65504.0)
tf32 = Format("tf32", 11, -126, (2 - 2.0**-10) * 2.0**127)
fp32 = Format("float32", 24, -126, (2 - 2.0**-23) * 2.0**127)
fp64 = Format("float64", 53, -1022, sys.float_info.max)
# Powers of two alone, with no sign and no zero: a format for scales.
e8m0 = Format("float8_e8m0fnu", 1, -127, 2.0**127)

FORMATS = {
    fmt.name: fmt
    for fmt in (
        bf16,
        fp16,
        tf32,
        fp32,
        fp64,
        Format("float8_e4m3fn", 4, -6, 448.0),
        Format("float8_e5m2", 3, -14, 57344.0),
        Format("float8_e4m3fnuz", 4, -7, 240.0),
        Format("float8_e5m2fnuz", 3, -15, 57344.0),
        Format("float8_e4m3", 4, -6, 240.0),
        Format("float8_e4m3b11fnuz", 4, -10, 30.0),
        Format("float8_e3m4", 5, -2, 15.5),
        e8m0,
        Format("float8_e5m3fnu", 4, -14, 114688.0),
        Format("float6_e2m3fn", 4, 0, 7.5),
        Format("float6_e3m2fn", 3, -2, 28.0),
        Format("float4_e2m1fn", 2, 0, 6.0),
    )
}

_SPELLINGS = {
    **FORMATS,
    **dict.fromkeys(("bf16", "bfloat"), bf16),
    **dict.fromkeys(("fp16", "f16", "half"), fp16),
    **dict.fromkeys(("tfloat32", "tensorfloat32"), tf32),
    **dict.fromkeys(("fp32", "f32", "single"), fp32),
    **dict.fromkeys(("fp64", "f64", "double"), fp64),
}
_SMALL = {name: fmt for name, fmt in FORMATS.items() if "_" in name}
_LAYOUTS = {name.partition("_")[2]: fmt for name, fmt in _SMALL.items()}
# Kernel authors mean the OCP formats by these. ml_dtypes' "float8_e4m3" needs its full name.
_LAYOUTS |= {layout: _LAYOUTS[layout + "fn"] for layout in ("e4m3", "e2m3", "e3m2", "e2m1")}
_LAYOUTS["e8m0"] = e8m0
for _layout, _fmt in _LAYOUTS.items():
    _bits = _fmt.name[len("float")]
    for _prefix in ("", f"fp{_bits}_", f"fp{_bits}", f"f{_bits}", f"f{_bits}_", f"float{_bits}_"):
        _SPELLINGS.setdefault(_prefix + _layout, _fmt)

_AMBIGUOUS = {
    prefix + bits: [name for name in _SMALL if name.startswith(f"float{bits}")]
    for prefix in ("fp", "f", "float")
    for bits in "864"
} | {"float": ["float32 (torch's float)", "float64 (Python's and numpy's)"]}


def as_format(dtype: object, argument: str = "dtype") -> Format:
    """The format of a torch, numpy, ml_dtypes or JAX dtype, or of a name."""
    if isinstance(dtype, Format):
        return dtype
    spelt = _spelling(dtype, argument).strip().lower()
    name = "float32" if spelt == "torch.float" else spelt.rpartition(".")[2].replace("-", "_")
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in _AMBIGUOUS:
        choices = ", ".join(_AMBIGUOUS[name])
        raise ValueError(f"{argument}={dtype!r} is ambiguous. Name the format: {choices}.")
    if name.startswith(("int", "uint", "bool", "long", "short")):
        raise ValueError(
            f"{argument}={name} is an integer type, not a floating-point format. "
            "Integer arithmetic does not round: compare for equality."
        )
    if name.startswith("complex"):
        raise ValueError(f"{argument}={name} is complex. Compare real and imaginary parts apart.")
    choices = suggestion(name, ["bf16", "fp16", "fp32", "fp64", *FORMATS])
    raise ValueError(f"{argument}={dtype!r} is not a known format. {choices}")


def _spelling(dtype: object, argument: str) -> str:
    if isinstance(dtype, str) or (type(dtype).__module__, type(dtype).__name__) == _TORCH_DTYPE:
        return str(dtype)
    if isinstance(dtype, np.dtype | type):
        return np.dtype(dtype).name
    raise TypeError(f"{argument} must be a dtype or its name, such as 'bf16'; got {dtype!r:.60}")


_TORCH_DTYPE = ("torch", "dtype")
