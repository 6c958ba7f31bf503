"""Test tolerances for low-precision kernels, derived from a model of rounding."""

from tolmodel._version import __version__
from tolmodel.api import audit, probe, recommend, verify
from tolmodel.describe.inputs import constant, lognormal, normal, uniform
from tolmodel.describe.orders import blocked
from tolmodel.errors import NoUsefulTolerance, ToleranceWarning
from tolmodel.formats import bf16, fp16, fp32, fp64, tf32, ulp, ulp_distance
from tolmodel.ops.sr_mean import draws_needed
from tolmodel.report.judgement import Audit
from tolmodel.report.tolerance import Tolerance

__all__ = [
    "Audit",
    "NoUsefulTolerance",
    "Tolerance",
    "ToleranceWarning",
    "__version__",
    "audit",
    "bf16",
    "blocked",
    "constant",
    "draws_needed",
    "fp16",
    "fp32",
    "fp64",
    "lognormal",
    "normal",
    "probe",
    "recommend",
    "tf32",
    "ulp",
    "ulp_distance",
    "uniform",
    "verify",
]
