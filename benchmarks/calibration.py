"""Safety and slack of the reductions and products, against bit-exact runs and real kernels.

    python -m benchmarks.calibration [GROUP ...] [--terms 4e7] [--verbose]

Each cell asks for `numel=1` at the lowest rate that its runs can show, 1e-4 or lower where the
budget of terms allows. It is unsafe if that rate is rejected at a level of 0.1%. Slack is our mean
band over the narrowest that would have met the same rate on the same runs.
"""

import argparse
import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
from scipy.stats import binom
from tqdm import tqdm

import tolmodel
from benchmarks import real_kernels, simulated_units
from benchmarks.simulation import failures, least_atol, narrowest_band, simulate
from tolmodel import blocked, constant, lognormal, normal, uniform
from tolmodel.model.fit import rtol_floor

ORDERS = ("sequential", "tree", blocked(32))
# (inputs, accumulator, output)
FORMATS = (
    ("bf16", "bf16", "bf16"),
    ("fp16", "fp16", "fp16"),
    ("fp32", "fp32", "fp32"),
    ("bf16", "fp32", "fp32"),
    ("bf16", "fp32", "bf16"),
)
_FAILURES, _TERMS = 30, 4e7


def _sum(formats, n, order, reference="exact", op="sum", **more):
    dtype, accum, out = formats
    arguments = {"accum_dtype": accum, "out_dtype": out, "order": order, "reference": reference}
    return op, dtype, {"n": n, **arguments, **more}


def normal_cells():
    for formats, n, order in product(FORMATS, (2, 4, 16, 100, 1024, 2**14), ORDERS):
        yield _sum(formats, n, order)
    for formats, order in product(FORMATS[2:4], ORDERS):
        yield _sum(formats, 2**20, order)
    for formats, n in product(FORMATS[:3], (6, 64, 1000)):
        yield _sum(formats, n, "tree", {"order": "sequential"})
        yield _sum(formats, n, "sequential", "rounded")
        yield _sum(formats, n, "tree", op="mean")
        yield _sum(formats, n, "tree", inputs=normal(0, 3e-3))
        yield _sum(formats, n, "sequential", inputs=normal(0, 170))
    for rounding, n, order in product(("stochastic", "truncate"), (6, 300), ORDERS[:2]):
        yield _sum(FORMATS[0], n, order, accum_rounding=rounding)
    for n in (6, 300):
        yield _sum(("fp64",) * 3, n, "tree")
        yield _sum(("e4m3", "fp16", "fp16"), n, "sequential")
        yield _sum(FORMATS[4], n, "tree", split_k=3, reduce_dtype="bf16")


def biased_cells():
    inputs = (uniform(0, 1), uniform(10, 30), normal(0.3, 1), normal(5, 1), constant(0.1))
    for source, formats, n, order in product(inputs, FORMATS[:3:2], (7, 300, 2**14), ORDERS):
        yield _sum(formats, n, order, inputs=source)
    for source in inputs[:2]:
        yield _sum(FORMATS[2], 2**20, "sequential", inputs=source)
        yield _sum(FORMATS[0], 1000, "sequential", inputs=source, accum_rounding="stochastic")
        yield _sum(FORMATS[0], 100, "any", {"order": "tree"}, inputs=source)


def heavy_cells():
    for std, formats, n, order in product((1, 2, 3), FORMATS[:3:2], (7, 300, 2**14), ORDERS):
        yield _sum(formats, n, order, inputs=lognormal(0, std))


def product_cells():
    kernels = (
        ("fp32", {"hardware": "cpu"}),
        ("bf16", {"hardware": "cpu", "out_dtype": "fp32"}),
        ("bf16", {"hardware": "cpu", "reference": "unquantized"}),
        ("bf16", {"hardware": "cpu", "bias": normal(), "bias_after_cast": True}),
        ("fp16", {"hardware": "cpu", "split_k": 4, "reduce_dtype": "fp16"}),
        ("fp16", {"hardware": "v100", "out_dtype": "fp32"}),
        ("fp16", {"hardware": "a100", "out_dtype": "fp32"}),
        ("bf16", {"hardware": "h100", "out_dtype": "fp32"}),
        ("fp16", {"hardware": "mi300", "out_dtype": "fp32"}),
        ("e4m3", {"hardware": "b200", "out_dtype": "bf16"}),
        ("e4m3", {"hardware": "ada", "out_dtype": "fp32"}),
        ("e4m3", {"hardware": "h100", "out_dtype": "fp32", "fast_accum": True}),
        ("fp32", {"hardware": "h100", "input_precision": "tf32", "input_rounding": "nearest"}),
        ("fp32", {"hardware": "a100", "input_precision": "tf32", "input_rounding": "truncate"}),
    )
    for (dtype, kernel), k, inputs in product(kernels, (16, 200, 4096), (normal(), uniform())):
        described = {"order": "sequential", "reference": "exact", **kernel}
        yield "matmul", dtype, {"k": k, "inputs": inputs, **described}


def deep_cells():
    """1e8 results each, to test a rate of 1e-6."""
    yield _sum(FORMATS[0], 8, "sequential")
    yield _sum(FORMATS[0], 4, "tree", {"order": "sequential"}, inputs=normal(0, 32))
    yield _sum(FORMATS[2], 16, "tree")
    yield _sum(FORMATS[3], 16, "sequential")
    yield _sum(FORMATS[0], 8, "sequential", inputs=lognormal(0, 1))


def held_out_cells():
    """Sizes, scales and distributions that no constant of the model was fitted to."""
    inputs = (normal(0, 0.7), normal(-2, 0.3), uniform(-1, 3), uniform(5, 5.2), lognormal(1, 0.5))
    orders = ("sequential", "tree", blocked(7))
    cells = product(inputs, (3, 11, 57, 700, 5000), orders)
    for i, (source, n, order) in enumerate(cells):
        yield _sum(FORMATS[i % 4], n, order, inputs=source)


GROUPS = {
    "normal": normal_cells,
    "biased": biased_cells,
    "heavy": heavy_cells,
    "products": product_cells,
    "real-described": partial(real_kernels.cells, described=True),
    "real-defaults": partial(real_kernels.cells, described=False),
    "units": simulated_units.cells,
    "jax": partial(real_kernels.library_cells, "jax"),
    "numpy": partial(real_kernels.library_cells, "numpy"),
    "deep": deep_cells,
    "held-out": held_out_cells,
}


def plan(arguments, terms=_TERMS, deep=False):
    """How many results a cell runs, and the lowest rate that they can show."""
    n = arguments.get("k") or arguments.get("n") or 4 * arguments["in_channels"]
    elements = 10**8 if deep else int(np.clip(terms / n, 200, 10**6))
    return elements, 1e-6 if deep else min(max(_FAILURES / elements, 1e-4), 0.05)


def measure(op, dtype, arguments, run=simulate, *, terms, deep):
    """(failures over those promised, unsafe, slack, band over the largest error, atol's slack)."""
    elements, rate = plan(arguments, terms, deep)
    tol = tolmodel.recommend(op, dtype, numel=1, flake_rate=rate, **arguments)
    expected, error = run(tol.problem, elements)
    failed, mean = failures(tol, expected, error), np.abs(expected).mean()
    band, floor = tol.atol + tol.rtol * mean, rtol_floor(tol.problem)[0]
    slack = band / narrowest_band(expected, error, rate, floor)
    unsafe = binom.sf(failed - 1, elements, rate) < 1e-3
    needed = least_atol(expected, error, rate, tol.rtol)
    narrow = tol.problem.kernel.out_dtype in (tolmodel.bf16, tolmodel.fp16)
    # Under a 16-bit output the mean band is mostly rtol's, which would hide a loose atol.
    own = tol.atol / needed if narrow and needed and tol.atol else np.nan
    # The floor is a rule, so an error below it counts as that large.
    over = band / max(error.max(), floor * mean)
    return failed / (rate * elements), unsafe, slack, over, own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--terms", type=float, default=_TERMS, help="terms added in each cell")
    parser.add_argument("--verbose", action="store_true", help="print every cell")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    print("| group | cells | unsafe | failures / promised, worst | slack, median | slack, worst "
          "| band / largest error, worst | atol's slack, median |\n"
          + "|---" * 8 + "|")  # fmt: skip
    unsafe_cells = 0
    for name in options.groups:
        rows = []
        for cell in tqdm(list(GROUPS[name]()), name, disable=None, leave=False):
            rows.append(row := measure(*cell, terms=options.terms, deep=name == "deep"))
            if options.verbose or row[1]:
                figures = f"{row[0]:.2f} {row[2]:.2f} {row[3]:.2f} {row[4]:.2f}"
                print(f"{'UNSAFE' * int(row[1]):6} {figures}", *cell[:3])
        share, unsafe, slack, over, own = np.array(rows).T
        unsafe_cells += int(unsafe.sum())
        figures = (
            share.max(),
            np.median(slack),
            slack.max(),
            over.max(),
            np.ma.median(np.ma.masked_invalid(own)),
        )
        print(
            f"| {name} | {len(rows)} | {unsafe.sum():.0f} |",
            *("|" if x is np.ma.masked else f"{x:.2f} |" for x in figures),
        )
        sys.stdout.flush()
    return 1 if unsafe_cells else 0


if __name__ == "__main__":
    sys.exit(main())
