"""Test tolerances for low-precision kernels, derived from a model of rounding.

PYTEST_DONT_REWRITE: else pytest warns when the package was imported before it started.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tolmodel._version import __version__ as __version__

# pytest imports this package in every run, for its plugin, so each name loads on first use.
# A public name takes two lines: its module here, and its import for editors below.
_HOMES = {
    "Audit": "tolmodel.report.judgement",
    "Diagnosis": "tolmodel.checks.diagnosis",
    "NoUsefulTolerance": "tolmodel.errors",
    "Tolerance": "tolmodel.report.tolerance",
    "ToleranceWarning": "tolmodel.errors",
    "assert_close": "tolmodel.checks.assertion",
    "audit": "tolmodel.api",
    "bf16": "tolmodel.formats",
    "blocked": "tolmodel.describe.orders",
    "constant": "tolmodel.describe.inputs",
    "diagnose": "tolmodel.checks.diagnosis",
    "draws_needed": "tolmodel.ops.sr_mean",
    "fp16": "tolmodel.formats",
    "fp32": "tolmodel.formats",
    "fp64": "tolmodel.formats",
    "lognormal": "tolmodel.describe.inputs",
    "normal": "tolmodel.describe.inputs",
    "probe": "tolmodel.api",
    "recommend": "tolmodel.api",
    "recommend_for": "tolmodel.tracing.api",
    "register_rule": "tolmodel.tracing.api",
    "tf32": "tolmodel.formats",
    "ulp": "tolmodel.formats",
    "ulp_distance": "tolmodel.formats",
    "uniform": "tolmodel.describe.inputs",
    "verify": "tolmodel.api",
}

if TYPE_CHECKING:
    from tolmodel import plot as plot
    from tolmodel.api import audit as audit
    from tolmodel.api import probe as probe
    from tolmodel.api import recommend as recommend
    from tolmodel.api import verify as verify
    from tolmodel.checks.assertion import assert_close as assert_close
    from tolmodel.checks.diagnosis import Diagnosis as Diagnosis
    from tolmodel.checks.diagnosis import diagnose as diagnose
    from tolmodel.describe.inputs import constant as constant
    from tolmodel.describe.inputs import lognormal as lognormal
    from tolmodel.describe.inputs import normal as normal
    from tolmodel.describe.inputs import uniform as uniform
    from tolmodel.describe.orders import blocked as blocked
    from tolmodel.errors import NoUsefulTolerance as NoUsefulTolerance
    from tolmodel.errors import ToleranceWarning as ToleranceWarning
    from tolmodel.formats import bf16 as bf16
    from tolmodel.formats import fp16 as fp16
    from tolmodel.formats import fp32 as fp32
    from tolmodel.formats import fp64 as fp64
    from tolmodel.formats import tf32 as tf32
    from tolmodel.formats import ulp as ulp
    from tolmodel.formats import ulp_distance as ulp_distance
    from tolmodel.ops.sr_mean import draws_needed as draws_needed
    from tolmodel.report.judgement import Audit as Audit
    from tolmodel.report.tolerance import Tolerance as Tolerance
    from tolmodel.tracing.api import recommend_for as recommend_for
    from tolmodel.tracing.api import register_rule as register_rule
else:
    __all__ = ["__version__", "plot", *_HOMES]

    def __getattr__(name: str) -> object:
        if name == "plot":
            return _import_module("tolmodel.plot")
        if name not in _HOMES:
            raise AttributeError(f"module 'tolmodel' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
