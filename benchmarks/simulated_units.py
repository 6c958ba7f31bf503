"""MMA-Sim's matrix units, as the independent oracle of the tests and of the calibration.

Its instruction tables compile an extension on import, so the arithmetic is built here, with the
parameters that those tables give.
"""

from itertools import product

import numpy as np
import torch
from mmasim.arithmetic import fdpa, ftz_mul_add

from tolmodel import normal, uniform
from tolmodel.formats import as_format


def _nvidia(bits, width, result="RZ-FP32"):
    return fdpa.MMA_T_FDPA(bits, result, width, -108 - max(bits, 23), "", "")


_CDNA3 = {"F": 24, "F2": 31, "rho": "RNE-FP32"}
UNITS = {
    ("v100", "fp16"): _nvidia(23, 4),
    ("t4", "fp16"): _nvidia(24, 8),
    **{(gpu, x): _nvidia(24, 8) for gpu in ("a100", "ada") for x in ("fp16", "bf16")},
    **{(gpu, "tf32"): _nvidia(24, 4) for gpu in ("a100", "ada")},
    **{(gpu, x): _nvidia(25, 16) for gpu in ("h100", "b200") for x in ("fp16", "bf16")},
    **{(gpu, "tf32"): _nvidia(25, 8) for gpu in ("h100", "b200")},
    **{("ada", x): _nvidia(13, 16, "RZ-E8M13") for x in ("e4m3", "e5m2")},
    **{("h100", x): _nvidia(13, 32, "RZ-E8M13") for x in ("e4m3", "e5m2")},
    **{("b200", x): _nvidia(25, 32) for x in ("e4m3", "e5m2")},
    ("mi100", "fp16"): fdpa.MMA_E_FDPA(4),
    ("mi100", "bf16"): fdpa.MMA_E_FDPA(2),
    **{("mi200", x): ftz_mul_add.MMA_FTZ_MUL_ADD(4) for x in ("fp16", "bf16")},
    **{("mi300", x): fdpa.MMA_TR_FDPA(**_CDNA3, L_max=8) for x in ("fp16", "bf16")},
    ("mi300", "tf32"): fdpa.MMA_TR_FDPA(**_CDNA3, L_max=4),
    **{("mi300", x): fdpa.MMA_GTR_FDPA(**_CDNA3, L_max=16) for x in ("e4m3fnuz", "e5m2fnuz")},
}


def dot(gpu, dtype, a, b, c=None):
    """c + a . b along the last axis, on one running sum, for float64 arrays of `dtype`'s values."""
    stored = getattr(torch, as_format(dtype).name, torch.float32)
    a, b = (torch.from_numpy(x).to(stored) for x in (a, b))
    c = torch.zeros(a.shape[:-1]) if c is None else torch.from_numpy(c).float()
    return UNITS[gpu, dtype].dpa(a, b, c).double().numpy()


def cells():
    """Each distinct unit, on normal, one-signed and subnormal operands."""
    units = [
        ("v100", "fp16"),
        ("a100", "bf16"),
        ("a100", "fp16"),
        ("a100", "tf32"),
        ("h100", "fp16"),
    ]
    units += [
        ("ada", "e5m2"),
        ("h100", "e4m3"),
        ("b200", "e5m2"),
        ("mi100", "fp16"),
        ("mi200", "fp16"),
    ]
    units += [("mi300", "fp16"), ("mi300", "bf16"), ("mi300", "tf32"), ("mi300", "e5m2fnuz")]
    for (gpu, dtype), k in product(units, (32, 512)):
        least = as_format(dtype).smallest_normal
        sources = [normal(), uniform()] + [(normal(0, least / 4), normal())] * (least > 1e-30)
        for inputs in sources:
            kernel = {
                "hardware": gpu,
                "out_dtype": "fp32",
                "order": "sequential",
                "fast_accum": True,
            }
            yield (
                "matmul",
                dtype,
                {"k": k, "inputs": inputs, "reference": "exact", **kernel},
                _runner(gpu, dtype),
            )


def _runner(gpu, dtype):
    def run(problem, elements):
        rng, k, found = np.random.default_rng(0), problem["k"], []
        for _ in range(0, elements, rows := min(2**21 // k, elements)):
            a, b = (problem.dtype.round(x.sample((rows, k), rng)) for x in problem.inputs)
            expected = (a * b).sum(-1)
            found.append([expected, np.abs(dot(gpu, dtype, a, b) - expected)])
        return np.hstack(found)[:, :elements]

    return run
