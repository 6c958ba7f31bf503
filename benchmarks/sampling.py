"""Whether a few thousand scenarios are enough at the default rate, which no simulation can reach.

    python -m benchmarks.sampling [--held-out]

Each default pair is judged by the same model with 32 times as many scenarios.
"""

import sys
import warnings
from unittest import mock

import numpy as np

import tolmodel
from tolmodel import blocked, lognormal, normal, uniform
from tolmodel.model.sums import running_sums
from tolmodel.ops import OPS, reduction

NARROW = {"accum_dtype": "bf16", "reference": "exact"}
CELLS = [
    ("sum", "bf16", {"n": n, "order": order, **NARROW})
    for n in (4, 16, 1000)
    for order in ("sequential", "tree", blocked(n // 4))
] + [
    ("sum", "bf16", {"n": 4096}),
    ("sum", "fp32", {"n": 4096}),
    ("sum", "bf16", {"n": 70_000, "reference": "exact"}),
    ("sum", "bf16", {"n": 300, "inputs": normal(0.3, 1)}),
    ("sum", "fp32", {"n": 30, "inputs": uniform(-1, 1)}),
    ("sum", "bf16", {"n": 30, "inputs": lognormal(0, 1), "order": "sequential", **NARROW}),
    ("all_reduce", "bf16", {"world_size": 8}),
    ("matmul", "bf16", {"k": 512}),
    ("matmul", "fp32", {"k": 16}),
    ("matmul", "bf16", {"k": 512, "bias": True}),
    ("matmul", "fp16", {"k": 512, "split_k": 4, "reduce_dtype": "fp16", "reference": "exact"}),
    ("matmul", "fp32", {"k": 64, "input_precision": "tf32", "reference": "exact"}),
]


HELD_OUT = [
    (op, dtype, {size: n, **more})
    for n in (9, 150, 777, 2500)
    for op, dtype, size, more in (
        ("sum", "fp16", "n", {"inputs": normal(0, 0.6)}),
        ("sum", "fp16", "n", {"accum_dtype": "fp16", "order": blocked(5), "reference": "rounded"}),
        ("matmul", "fp16", "k", {"inputs": uniform(-1, 1)}),
        ("matmul", "bf16", "k", {"hardware": "a100", "out_dtype": "fp32", "reference": "exact"}),
    )
]


def main():
    cells = HELD_OUT if "--held-out" in sys.argv else CELLS
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    tols = [tolmodel.recommend(op, dtype, **description) for op, dtype, description in cells]
    reduction._random_sums.cache_clear()
    many, shares = 32 * running_sums.SCENARIOS, []
    with mock.patch.object(running_sums, "SCENARIOS", many):
        for tol, cell in zip(tols, cells, strict=True):
            dist = OPS[tol.problem.op].analyse(tol.problem).distribution
            shares.append(dist.failure_rate(*tol) / tol.problem.element_rate)
            print(f"{shares[-1]:6.2f}", *cell)
    print(f"rate over the promised one: median {np.median(shares):.2f}, worst {max(shares):.2f}")


if __name__ == "__main__":
    main()
