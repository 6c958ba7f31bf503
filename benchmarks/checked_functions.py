"""check beside other rules on whole functions, forward and backward: false alarms and faults.

python -m benchmarks.checked_functions [--seeds 1] [--compile NAME:DTYPE ...] [--flake-rate 0.05]
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import product

import torch
from tqdm import tqdm

import tolmodel
from benchmarks.function_cases import CASES, draw
from benchmarks.functions import DTYPES, as_tuple, implementations, results, used
from benchmarks.scoreboard_table import table
from tolmodel.describe.problem import DEFAULT_FLAKE_RATE
from tolmodel.formats import as_format
from tolmodel.report.defaults import library_defaults


class Recorded(torch.autograd.Function):
    """A kernel whose outputs and gradients were computed beforehand, so all rules see the same."""

    @staticmethod
    def forward(ctx, found, count, *args):
        grads = iter(found[count:])
        ctx.grads = [next(grads) if x.is_floating_point() else None for x in args]
        outputs = tuple(x.clone() for x in found[:count])
        return outputs if count > 1 else outputs[0]

    @staticmethod
    def backward(ctx, *_):
        return None, None, *ctx.grads


def faults(fn, args, upstream):
    """Each keeps float32 inside, so that its fault is all that is wrong with it."""
    dtype, count = args[0].dtype, len(upstream)
    wide = results(fn, args, upstream, torch.float32)

    def changed(change, places=range(count)):
        return [change(x) if i in places else x for i, x in enumerate(wide)]

    def in_smallest_rows(x):
        rows = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1).clone()
        rows[rows.norm(dim=1).argsort()[: max(len(rows) // 8, 1)]] *= 1.1
        return rows.view(x.shape)

    def truncated(x):
        return torch.as_tensor(as_format(dtype).round(x.double().numpy(), "truncate"))

    found = [
        ("its own bug", results(partial(fn, bug=True), args, upstream, torch.float32)),
        ("gain 2%", changed(lambda x: x * 1.02)),
        ("smallest rows 10%", changed(in_smallest_rows)),
        *(("one gradient 10%", changed(lambda x: x * 1.1, [i])) for i in range(count, len(wide))),
    ]
    if dtype == torch.float32:
        halves = [x.half() if x.is_floating_point() else x for x in args]
        found.append(("fp16 operands", results(fn, halves, upstream, dtype)))
    else:
        found.append(("truncating cast", changed(truncated)))
    for fault, tensors in found:
        tensors = [x.to(dtype) for x in tensors]
        if not all(torch.equal(x, y.to(dtype)) for x, y in zip(tensors, wide, strict=True)):
            yield fault, tensors


def peers(fn, args, upstream, eager):
    """Each says whether a kernel's results fail."""
    exact = results(fn, args, upstream, torch.float64)
    found = tolmodel.recommend_for(fn, *args, grad_outputs=upstream)
    pairs = [tol for tol in (*as_tuple(found.outputs), *found.gradients) if tol]
    default = library_defaults(as_format(args[0].dtype))["torch"]

    def outside(pairs, kernel):
        return any(used(a, b, *pair) > 1 for a, b, pair in zip(kernel, eager, pairs, strict=True))

    def flash_attention(kernel):
        each = zip(kernel, eager, exact, strict=True)
        return any((x - true).abs().max() > 2 * (y - true).abs().max() for x, y, true in each)

    return {
        "tolmodel.recommend_for, defaults": partial(outside, pairs),
        "FlashAttention": flash_attention,
        "torch's defaults": partial(outside, [default] * len(eager)),
    }


def measure(name, dtype, seed, options, tally):
    fn, args = CASES[name][0], draw(name, DTYPES[dtype], seed)
    generator = torch.Generator().manual_seed(seed + 1)
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in as_tuple(fn(*args))]
    compiled = torch.compile(fn, dynamic=False) if f"{name}:{dtype}" in options.compile else None
    correct, reports = implementations(fn, args, upstream, compiled), []

    def check_fails(kernel):
        recorded = partial(Recorded.apply, kernel, len(upstream))
        start = time.process_time()
        try:
            rate = options.flake_rate
            reports.append(
                tolmodel.check(recorded, fn, *args, grad_outputs=upstream, flake_rate=rate)
            )
        except AssertionError:
            return True
        tally["seconds", len(reports) > 1].append(time.process_time() - start)
        return False

    rules = {"tolmodel.check": check_fails}
    if not options.alone:
        rules |= peers(fn, args, upstream, correct["eager"])
    for kernel, tensors in correct.items():
        for rule, fails in rules.items():
            tally["alarms", rule].append(alarm := fails(tensors))
            if alarm and fails is check_fails:
                tqdm.write(f"false alarm: {kernel} {name} {dtype}, seed {seed}")
    for each in zip(*(report.results for report in reports), strict=True):
        if largest := max(x.tests["element"] for x in each):
            tally["slack", dtype].append(1 / largest)
            tally["gain", dtype].append(each[0].smallest_gain)
    for fault, tensors in faults(fn, args, upstream):
        for rule, fails in rules.items():
            tally["caught", rule, fault].append(caught := fails(tensors))
            if not caught and fails is check_fails:
                tqdm.write(f"missed: {fault} in {name} {dtype}, seed {seed}")


def report(tally, dtypes):
    rules = [key[1] for key in tally if key[0] == "alarms"]
    kinds = list(dict.fromkeys(key[2] for key in tally if key[0] == "caught"))
    rows = []
    for rule in rules:
        each = [tally["caught", rule, fault] for fault in kinds]
        caught, planted, alarms = sum(map(sum, each)), sum(map(len, each)), tally["alarms", rule]
        shares = [100 * sum(x) // len(x) for x in each]
        rows.append([rule, sum(alarms), f"{caught} ({caught / planted:.1%})", *shares])
    table(["rule", f"false alarms of {len(alarms)}", f"faults caught of {planted}", *kinds], rows)
    rows = []
    for label, key in (("allowed / largest error", "slack"), ("smallest gain", "gain")):
        cells = [tally[key, dtype] for dtype in dtypes]
        cells.append([x for cell in cells for x in cell])
        rows.append([label, *(f"{statistics.median(x):.3g}" for x in cells)])
    table(["median", *dtypes, "all"], rows)
    first, again = (statistics.median(tally["seconds", x]) for x in (False, True))
    print(
        f"median check {first:.2f} s, repeated {again:.3f} s; {time.process_time():.0f} CPU seconds"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--compile", nargs="+", default=[], metavar="NAME:DTYPE")
    parser.add_argument("--flake-rate", type=float, default=DEFAULT_FLAKE_RATE)
    parser.add_argument("--alone", action="store_true", help="leave out the other rules")
    parser.add_argument("--in-turn", action="store_true", help="one dtype for each function")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tally = defaultdict(list)
    jobs = []
    for seed, (i, name) in product(seeds, enumerate(options.only)):
        turn = [options.dtypes[(i + seed) % len(options.dtypes)]]
        jobs += [(name, dtype, seed) for dtype in (turn if options.in_turn else options.dtypes)]
    for job in tqdm(jobs, disable=None):
        measure(*job, options, tally)
    report(tally, options.dtypes)


if __name__ == "__main__":
    main()
