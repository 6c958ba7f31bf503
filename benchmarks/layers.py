"""The layers' pairs against real and emulated kernels: `python -m benchmarks.layers [OP ...]`.

For each cell: the most of its pair that any error used at the default flake rate (over 1 is a
false alarm), and the failing elements at a loose rate over the count that the rate allows.
"""

import itertools
import sys
import time
import warnings
from contextlib import ExitStack

import numpy as np

import tolmodel
from tolmodel import constant, lognormal, normal, uniform
from tolmodel.empirical.devices import CPU
from tolmodel.empirical.families import FAMILIES
from tolmodel.empirical.family import Runner
from tolmodel.formats import fp32

ROW_OPS = ("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm")
INPUTS = (normal(), normal(0, 1e-3), normal(0, 5), normal(0, 1e3), normal(100, 1), uniform())
INPUTS += (lognormal(), constant(0.1))
LOOSE = 1e-3


def jax_kernel(problem):
    import jax

    def run(batch, _):
        x, *others = (operand.astype(np.float32) for operand in batch.operands)
        if problem.op == "attention":
            q, k, v = (operand[:, :, None] for operand in (x, *others))
            result = jax.nn.dot_product_attention(q, k, v, is_causal=problem["causal"])
        else:
            result = getattr(jax.nn, problem.op)(x, axis=-1)
        return np.asarray(result, np.float64).reshape(-1)

    return Runner("JAX", run)


def measure(op, dtype, *, values=2**18, seed=0, jax=False, **description):
    """(the most used of the default pair, failures over those allowed at the loose rate)."""
    rng = np.random.default_rng(seed)
    loose = tolmodel.recommend(op, dtype, **description, numel=1, flake_rate=LOOSE)
    problem = loose.problem
    family = FAMILIES[problem.op](problem, CPU, ExitStack())
    elements = max(values // (problem["n"] if op == "logsumexp" else 1), 16 * family.granule)
    if op == "attention":
        elements = max(4 * values // problem["seq_len"], 32 * problem["head_dim"], family.granule)
    tol = tolmodel.recommend(op, dtype, **description, numel=elements)
    batch, references = next(family.batches(elements, rng)), family.references()
    kernels = family.kernels()
    if jax and problem.dtype == fp32 and not op.endswith("norm"):
        kernels.append(jax_kernel(problem))
    with np.errstate(all="ignore"):
        expected, rest = family.true_result(batch)
        if references:
            expected, rest = references[0].run(batch, rng), 0.0
        errors = np.abs([kernel.run(batch, rng) - expected - rest for kernel in kernels])
        used = np.where(errors == 0, 0, errors / (tol.atol + tol.rtol * np.abs(expected)))
    failing = ~(errors <= loose.atol + loose.rtol * np.abs(expected))
    return float(used.max()), float(failing.mean(axis=1).max() / LOOSE)


def cells(op):
    """Every input with every size; formats, kernels and references take turns."""
    sizes = [{"n": n} for n in (2, 13, 1000, 32768)]
    if op == "attention":
        shapes = ((16, 64, False), (32, 16, True), (96, 32, True), (1024, 32, False))
        sizes = [dict(zip(("seq_len", "head_dim", "causal"), x, strict=True)) for x in shapes]
    kinds = [
        ("bf16", {"reference": "exact"}),
        ("fp32", {"reference": "exact", "jax": True}),
        ("fp16", {}),
        ("fp32", {"order": "sequential", "reference": "exact"}),
        ("fp32", {"order": "tree", "reference": "exact"}),
        ("fp64", {"reference": "exact"}),
        ("fp16", {"order": "tree", "reference": "fp32"}),
    ]
    for i, (inputs, size, (dtype, kernel)) in enumerate(itertools.product(INPUTS, sizes, kinds)):
        affine = {"layer_norm": 2, "rms_norm": 1}.get(op, 0) * (i % 2)
        yield dtype, {"inputs": (inputs, *[normal()] * affine), **size, **kernel}


def speed():
    sizes = {op: {"n": 262_144} for op in ROW_OPS}
    sizes["attention"] = {"seq_len": 32_768, "head_dim": 128, "causal": True}
    for op, size in {"sum": {"n": 262_144}, **sizes}.items():
        start = time.process_time()
        tolmodel.recommend(op, "bf16", **size, flake_rate=2e-6)
        print(f"{op:12} {time.process_time() - start:.2f} s at {size}")


def main(words):
    warnings.simplefilter("ignore")
    # A number keeps one cell in that many.
    every = next((int(word) for word in words if word.isdigit()), 1)
    for op in [word for word in words if not word.isdigit()] or (*ROW_OPS, "attention"):
        found = {"torch and JAX": [], "described": []}
        for dtype, description in itertools.islice(cells(op), 0, None, every):
            try:
                used, loose = measure(op, dtype, **description)
            except tolmodel.NoUsefulTolerance:
                continue
            found["described" if "order" in description else "torch and JAX"].append((used, loose))
            if not (0.2 < used <= 1 or not used) or loose > 0.5:
                print(f"  {op} {dtype} {description}: used {used:.2f}, loose {loose:.2f}")
        for kind, results in found.items():
            used, loose = np.array(results).T
            ratio = np.percentile(1 / used[used > 0], [50, 90])
            print(
                f"{op:12} {kind:14} {len(used)} cells: most used {used.max():.2f}, loose rate "
                f"{loose.max():.2f} of promised, "
                f"allowed / observed {ratio[0]:.1f} (90%: {ratio[1]:.1f})"
            )
    speed()


if __name__ == "__main__":
    main(sys.argv[1:])
