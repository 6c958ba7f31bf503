"""What a number format is: spacing, rounding and names."""

from tolmodel.formats.arrays import (
    along_modulus,
    array_format,
    as_bytes,
    as_float64,
    check_dense,
    gather,
    on_host,
    one_array,
)
from tolmodel.formats.catalogue import FORMATS, as_format, bf16, fp16, fp32, fp64, tf32
from tolmodel.formats.format import Array, Format, Rounding
from tolmodel.formats.spacing import ulp, ulp_distance
