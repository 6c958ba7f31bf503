"""Test tolerances for low-precision kernels, derived from a model of rounding."""

from tolmodel._version import __version__
from tolmodel.describe.inputs import constant, lognormal, normal, uniform
from tolmodel.describe.orders import blocked
from tolmodel.errors import NoUsefulTolerance, ToleranceWarning
from tolmodel.formats import bf16, fp16, fp32, fp64, tf32, ulp, ulp_distance

__all__ = [
    "NoUsefulTolerance",
    "ToleranceWarning",
    "__version__",
    "bf16",
    "blocked",
    "constant",
    "fp16",
    "fp32",
    "fp64",
    "lognormal",
    "normal",
    "tf32",
    "ulp",
    "ulp_distance",
    "uniform",
]
