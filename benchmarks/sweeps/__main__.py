"""What `sweep` finds that one `check` does not, and whether it accuses correct kernels.

python -m benchmarks.sweeps faults [--half design] [--only softmax] [-v]
python -m benchmarks.sweeps correct [--cases 20] [--seed 0] [--only fla/] [-v]
python -m benchmarks.sweeps speed
"""

import argparse
import time
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import tolmodel
from benchmarks.scoreboard_table import table
from benchmarks.third_party.cases import BF16, DESIGN, FP16, FP32, HELD_OUT
from tolmodel.checks.sweeps import hostile, planning, searching, trials
from tolmodel.checks.sweeps.inputs import Subject
from tolmodel.checks.sweeps.report import Failure
from tolmodel.checks.sweeps.variations import HISTORY, SIZES, VARIATIONS
from tolmodel.tracing.record.copies import Copies

RULES = "sweep", "one friendly assert_close", "assert_close on the sweep's cases"


def judged(call, *args, **options):
    try:
        return call(*args, **options)
    except tolmodel.CheckFailed as failure:
        return failure.report


def fails(report):
    return report.verdict in ("suspect", "inaccurate")


def as_found(subject, sizes, first, *_):
    return Failure(
        str(first.case),
        first.case.sizes,
        (),
        {},
        None,
        ("as found",),
        first.reason,
        first.checked,
        "",
    )


def is_close(kernel, fn, args, gradients, upstream=None):
    """torch's default tolerances, on copies. An error of the kernel's is a failure."""

    def results(function):
        copies = Copies()
        own = [copies(x).requires_grad_(gradients and x.is_floating_point()) for x in args]
        found = tree_leaves(function(*own))
        if not gradients:
            return found
        rng = torch.Generator().manual_seed(0)
        drawn = [torch.randn(x.shape, generator=rng).to(x.dtype) for x in found]
        arriving = [copies(x) for x in upstream or drawn]
        kept = [x.detach().clone() for x in found]
        return [*kept, *torch.autograd.grad(found, [x for x in own if x.requires_grad], arriving)]

    with suppress(Exception):
        torch.testing.assert_close(results(kernel), results(fn), equal_nan=True)
        return True
    return False


def is_close_throughout(kernel, target, seed):
    """On the cases of the default sweep that the reference survives."""
    subject = Subject(kernel, target.fn, target.make, target.keep, target.options)
    vary = {SIZES, *VARIATIONS} - {"propagation"}
    for planned in planning.plan(target.sizes, vary, 60, seed):
        case = subject.case_for(planned)
        try:
            inputs, _ = trials.prepared(subject, case)
        except trials.Unfit:
            continue
        own = inputs.with_history(case, kernel) if case.kind == HISTORY else kernel
        if not is_close(own, target.fn, inputs.given.args, subject.gradients, inputs.grad_outputs):
            return False
    return True


def put_to_each_rule(target, fault, options):
    """Whether each rule fails it. None for a fault that the friendly check catches."""

    def kernel():
        return fault.wrap(target.kernel) if fault else target.kernel

    def planted():
        """A fault that keeps state starts afresh for each rule."""
        if fault and "_cache" in fault.new:
            vars(__import__(fault.where.split(":")[0], fromlist=["*"])).pop("_cache", None)
        return fault.planted() if fault else nullcontext()

    name = f"{target.name}: {fault.name if fault else 'as published'}"
    args, start = hostile.draw(target.make, 0, **target.friendly), time.process_time()
    with planted():
        if fails(judged(tolmodel.check, kernel(), target.fn, *args, **target.options)):
            print(f"left out, as one check sees it: {name}", flush=True)
            return None
    with planted():
        own = {"sizes": target.sizes, "keep": target.keep, "seed": options.seed, **target.options}
        report = judged(tolmodel.sweep, kernel(), target.fn, target.make, **own)
    with planted():
        friendly = is_close(kernel(), target.fn, args, "gradients" in target.options)
    with planted():
        throughout = is_close_throughout(kernel(), target, options.seed)
    if options.verbose or fails(report) != bool(fault):
        found = report.failure and "; ".join([report.failure.case, *report.failure.conditions])
        name += f" (assert_close fails: {not friendly}, {not throughout})"
        seconds = time.process_time() - start
        print(
            f"{report.verdict:10} {seconds:4.1f} s  {name}  [{found or report.cases}]", flush=True
        )
    if fails(report) and not fault:
        print(report.explain())
    return dict(zip(RULES, (fails(report), not friendly, not throughout), strict=True))


def faults(options):
    from benchmarks.sweeps.planted import TARGETS

    rows = []
    for half in options.half:
        found = [
            put_to_each_rule(target, fault, options)
            for target in TARGETS
            for fault in ([None] if half == "published" else target.half(half))
            if any(x in f"{target.name}: {fault and fault.name}" for x in options.only)
        ]
        found = [x for x in found if x]
        rows.append([half, len(found), *(sum(x[rule] for x in found) for rule in RULES)])
    table(["kernels", "that pass one friendly check", *(f"fail {x}" for x in RULES)], rows)


def correct(options):
    from benchmarks.sweeps.correct import subjects

    counts = {}
    for name, arguments, more in subjects(options.only):
        start = time.process_time()
        report = judged(tolmodel.sweep, *arguments, cases=options.cases, seed=options.seed, **more)
        seconds, count = (
            time.process_time() - start,
            counts.setdefault(name.split("/")[0], Counter()),
        )
        count.update(sweeps=1, failed=int(fails(report)), passed=report.cases)
        count.update({x: len(getattr(report, x)) for x in ("unclear", "rough", "skipped")})
        if options.verbose or fails(report):
            print(f"{report.verdict:10} {seconds:4.1f} s  {name}", flush=True)
        if fails(report):
            print(report.explain().partition("To reproduce")[0], flush=True)
    columns = "sweeps", "failed", "passed", "unclear", "rough", "skipped"
    header = ["source", "sweeps", "that fail", "cases passed", "unclear", "rough", "skipped"]
    table(header, [[name, *(x[column] for column in columns)] for name, x in counts.items()])


def speed(_):
    def softmax(x):
        return x.float().softmax(-1).to(x.dtype)

    def long_rows_wrong(x):
        return softmax(x) * (1.05 if x.shape[1] > 2500 else 1)

    def without_maximum(x):
        return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)

    def make(m, n, dtype):
        return torch.randn(m, n, dtype=dtype)

    sizes, rows = {"m": range(1, 65), "n": range(1, 3001), "dtype": [BF16, FP16, FP32]}, []
    for kernel in (softmax, long_rows_wrong, without_maximum):
        start = time.process_time()
        report = judged(tolmodel.sweep, kernel, lambda x: x.softmax(-1), make, sizes=sizes)
        found = "; ".join(report.failure.conditions) if report.failure else "passes"
        rows.append([kernel.__name__, f"{time.process_time() - start:.1f}", found])
    table(["kernel", "CPU seconds, with shrinking", "result"], rows)


if __name__ == "__main__":
    parts = {x.__name__: x for x in (faults, correct, speed)}
    halves = [DESIGN, HELD_OUT, "published"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--half", nargs="+", choices=halves, default=halves)
    parser.add_argument("--only", nargs="+", default=[""], help="names that contain any of these")
    parser.add_argument("--cases", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    chosen = parser.parse_args()
    # Shrinking changes no verdict, and takes most of the time.
    unshrunk = mock.patch.object(searching, "_shrunk", as_found)
    with nullcontext() if chosen.shrink or chosen.part == "speed" else unshrunk:
        parts[chosen.part](chosen)
