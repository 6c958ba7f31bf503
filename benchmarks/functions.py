"""recommend_for on whole functions, forward and backward: false alarms, slack and faults.

python -m benchmarks.functions [--seeds 2] [--compile bf16] [--only NAME ...] [--held-out]
"""

import argparse
import multiprocessing
import statistics
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from tqdm import tqdm

import tolmodel
from benchmarks.function_cases import CASES, HELD_OUT, draw
from tolmodel.formats import as_format
from tolmodel.model.fit import fit
from tolmodel.report.defaults import library_defaults

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LOOSE = 0.05
# Each pair is also tried on this many sets of inputs that it was not derived from.
OTHER_INPUTS = 4


def results(fn, args, upstream, dtype=None):
    """The outputs and then the gradients, with the floats first cast to `dtype`."""
    floats = [x.is_floating_point() for x in args]
    args = [
        x.detach().to(dtype).requires_grad_() if f else x for x, f in zip(args, floats, strict=True)
    ]
    outputs = as_tuple(fn(*args))
    upstream = [g.to(y) for g, y in zip(upstream, outputs, strict=True)]
    grads = torch.autograd.grad(outputs, [x for x in args if x.requires_grad], upstream)
    return [x.detach() for x in (*outputs, *grads)]


def as_tuple(x):
    return x if isinstance(x, tuple) else (x,)


def implementations(fn, args, upstream, compiled=None):
    found = {"eager": results(fn, args, upstream)}
    # In float32, eager torch is already that kernel, so the next wider type stands in.
    inside = torch.float64 if args[0].dtype == torch.float32 else torch.float32
    wide = results(fn, args, upstream, inside)
    found["wide inside"] = [x.to(args[0].dtype) for x in wide]
    if compiled:
        found["compiled"] = results(compiled, args, upstream)
    return found


def used(actual, expected, atol, rtol):
    """The largest error over its allowance."""
    error = (actual.double() - expected.double()).abs()
    return float(torch.where(error == 0, 0, error / (atol + rtol * expected.double().abs())).max())


def loosened(tol):
    pair = fit(replace(tol.problem, flake_rate=LOOSE), tol.analysis)
    return pair.atol, pair.rtol


def comparisons(correct, exact, reference):
    if reference == "exact":
        return [(x, exact) for x in correct.values()]
    kernels = list(correct.values())
    return [(a, b) for a in kernels for b in kernels if a is not b]


def measure(name, dtype, seed, compiled, hardware, tally):
    fn, args = CASES[name][0], draw(name, DTYPES[dtype], seed)
    for reference in ("kernel", "exact"):
        found = tolmodel.recommend_for(
            fn, *args, gradients=True, reference=reference, hardware=hardware
        )
        tols = [tol for tol in (*as_tuple(found.outputs), *found.gradients) if tol]
        upstream, loose = as_tuple(found.grad_outputs), [loosened(tol) for tol in tols]
        tally["widened", reference, dtype] += [
            any("Eager" in step.title for step in tol.steps) for tol in tols
        ]
        largest = [0.0] * len(tols)
        for other in range(OTHER_INPUTS, -1, -1):
            inputs = draw(name, DTYPES[dtype], seed + 1000 * other)
            correct = implementations(fn, inputs, upstream, compiled)
            exact = results(fn, inputs, upstream, torch.float64)
            pairs, where = comparisons(correct, exact, reference), "other" if other else "own"
            for i, tol in enumerate(tols):
                shares = [used(a[i], b[i], *tol) for a, b in pairs]
                # The pair is widened to cover its own eager run, which therefore proves nothing.
                fair = [x for x in pairs if other or not any(y is correct["eager"] for y in x)]
                tally[where, reference, dtype] += [used(a[i], b[i], *tol) > 1 for a, b in fair]
                tally["loose", where, reference, dtype] += [
                    used(a[i], b[i], *loose[i]) > 1 for a, b in fair
                ]
                if max(shares) > 1:
                    tqdm.write(
                        f"alarm on {where} inputs: {name} {dtype} {reference}, result {i}: "
                        f"{max(shares):.2f}"
                    )
                largest[i] = max(largest[i], *shares)
                if largest[i] and not other:
                    tally["slack, all inputs", reference, dtype].append(1 / largest[i])
                    if i < len(upstream):
                        tally["slack, forward", reference, dtype].append(1 / largest[i])
                if max(shares) and not other:
                    tally["slack", reference, dtype].append(1 / max(shares))
                    tally["by name", name, reference, dtype].append(1 / max(shares))
        # The faulty kernel keeps float32 inside, so that its fault is all that is wrong with it.
        faulty = [
            x.to(DTYPES[dtype])
            for x in results(partial(fn, bug=True), args, upstream, torch.float32)
        ]
        expected = exact if reference == "exact" else correct["eager"]
        caught = any(used(a, b, *tol) > 1 for a, b, tol in zip(faulty, expected, tols, strict=True))
        tally["caught", f"tolmodel, reference={reference}", dtype].append(caught)
    judge_rules(correct, faulty, exact, dtype, tally)


def judge_rules(correct, faulty, exact, dtype, tally):
    default = library_defaults(as_format(dtype))["torch"]

    def flash_attention(kernel):
        errors = [
            [(x - e).abs().max() for x, e in zip(k, exact, strict=True)]
            for k in (kernel, correct["eager"])
        ]
        return any(mine > 2 * baseline for mine, baseline in zip(*errors, strict=True))

    def torch_defaults(kernel):
        return any(used(a, b, *default) > 1 for a, b in zip(kernel, correct["eager"], strict=True))

    for label, fails in (
        ("FlashAttention's rule", flash_attention),
        ("torch's defaults", torch_defaults),
    ):
        tally["caught", label, dtype].append(fails(faulty))
        tally["alarms", label, dtype] += [
            fails(x) for name, x in correct.items() if name != "eager"
        ]


def report(tally, names, dtypes):
    def row(label, key, show):
        cells = [tally[(*key, dtype)] for dtype in dtypes]
        print(
            f"| {label} | "
            + " | ".join(
                show(x) if x else "" for x in [*cells, [x for cell in cells for x in cell]]
            )
            + " |"
        )

    count = lambda x: f"{sum(x)} of {len(x):,}"  # noqa: E731
    share = lambda x: f"{sum(x) / len(x):.1%}"  # noqa: E731
    median = lambda x: f"{statistics.median(x):.2f}"  # noqa: E731
    print(f"| | {' | '.join(dtypes)} | all |\n{'|---' * (len(dtypes) + 2)}|")
    for name in names:
        row(f"{name}: allowed / largest error", ("by name", name, "kernel"), median)
    for reference in ("kernel", "exact"):
        row(f"reference={reference}: allowed / largest error, median", ("slack", reference), median)
        row("the same over own and other inputs", ("slack, all inputs", reference), median)
        row("the same, outputs alone", ("slack, forward", reference), median)
        row("pairs widened to cover the eager run", ("widened", reference), count)
        for where in ("own", "other"):
            row(f"false alarms on {where} inputs", (where, reference), count)
            row(f"the same at flake_rate={LOOSE}", ("loose", where, reference), share)
    for label in dict.fromkeys(key[1] for key in list(tally) if key[0] == "caught"):
        row(f"faults caught: {label}", ("caught", label), share)
        if not label.startswith("tolmodel"):
            row(f"false alarms: {label}", ("alarms", label), share)


def run(options, job):
    (name, dtype), tally = job, defaultdict(list)
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    compiled = torch.compile(CASES[name][0], dynamic=False) if dtype in options.compile else None
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        measure(name, dtype, seed, compiled, options.hardware, tally)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument(
        "--held-out", action="store_true", help="functions that nothing was fitted to"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--compile",
        nargs="+",
        choices=DTYPES,
        default=[],
        help="also run torch.compile in these; slow until inductor has cached them",
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--hardware", default="any")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    options.only = options.only or [x for x in CASES if (x in HELD_OUT) == options.held_out]
    tally, jobs = defaultdict(list), [(n, d) for n in options.only for d in options.dtypes]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for found in tqdm(pool.imap(partial(run, options), jobs), total=len(jobs), disable=None):
            for key, values in found.items():
                tally[key] += values
    report(tally, options.only, options.dtypes)


if __name__ == "__main__":
    main()
