"""recommend_for on torch's own samples of every operator (OpInfo), in float32 and bf16.

python -m benchmarks.operators [--samples 1] [--gradients] [--complex] [--only NAME ...]

Eager torch is compared with the same call in float64. It needs the package expecttest.
"""

import argparse
import itertools
import json
import statistics
import sys
import warnings
from collections import Counter

import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

import tolmodel
from tolmodel.errors import UnknownOp

# Samples are chosen among an operator's first few, and none is larger than this.
FIRST, LARGEST = 24, 20_000


def inexact(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def widened(x):
    if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
        return torch.complex128 if x.is_complex else torch.float64
    return x.to(widened(x.dtype)) if inexact(x) else x


def results(op, args, kwargs, upstream=None):
    """The outputs, then the gradients if any arrive. The arguments are left as they were."""
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs)
    )
    outputs = pytree.tree_leaves(op(*args, **kwargs))
    if upstream is None:
        return outputs
    pairs = [(y, g.to(y)) for y, g in zip(outputs, upstream, strict=True) if g is not None]
    inputs = [x for x in pytree.tree_leaves(args) if inexact(x) and x.requires_grad]
    ys, gs = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(ys, inputs, gs, allow_unused=True)]


def samples(op, dtype, count, gradients):
    """The largest samples with a floating-point result that is not NaN and does not overflow."""
    torch.manual_seed(0)
    found = []
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=gradients), FIRST):
        args = (sample.input, *sample.args)
        size = sum(x.numel() for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor))
        found.append((size if size <= LARGEST else -size, args, sample.kwargs))
    for _, args, kwargs in sorted(found, key=lambda one: -one[0]):
        if gradients and op.name == "linalg.eig":
            return  # torch refuses a gradient that depends on the vectors' phases.
        outputs = [x for x in results(op, args, kwargs) if inexact(x) and x.numel()]
        if gradients and not any(x.requires_grad for x in outputs):
            continue
        dense = [x if x.layout == torch.strided else x.to_dense() for x in outputs]
        if dense and ("empty" in op.name or not any(x.isnan().any() for x in dense)):
            yield args, kwargs
            if not (count := count - 1):
                return


def used(actual, expected, tol):
    """The largest error over its allowance."""
    actual, expected = widened(actual.detach()), widened(expected.detach())
    error = (actual - expected).abs()
    share = error / (tol.atol + tol.rtol * expected.abs())
    return float(share.masked_fill(actual == expected, 0).nan_to_num(torch.inf).max())


def tried(op, args, kwargs, gradients):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = tolmodel.recommend_for(
                op, *args, kwargs=kwargs, reference="exact", gradients=gradients
            )
        except (UnknownOp, tolmodel.NoUsefulTolerance) as error:
            return {"outcome": "refused", "why": str(error)[:90]}
        except Exception as error:
            refused = isinstance(error, TypeError) and "follows dense tensors" in str(error)
            return {"outcome": "refused" if refused else "crash", "why": f"{error!r:.200}"}
    upstream, tols = None, pytree.tree_leaves(found.outputs if gradients else found)
    if gradients:
        upstream = pytree.tree_leaves(found.grad_outputs)
        each = zip(pytree.tree_leaves(args), pytree.tree_leaves(list(found.gradients)), strict=True)
        tols += [tol for x, tol in each if inexact(x) and x.requires_grad]
    # Draws and uninitialized memory differ in float64.
    if "empty" in op.name or any("random draws" in str(one.message) for one in caught):
        return {"outcome": "pair"}
    eager = results(op, args, kwargs, upstream)
    exact = results(op, *pytree.tree_map(widened, (args, kwargs)), upstream)
    compared = [one for one in zip(eager, exact, tols, strict=True) if inexact(one[0])]
    if any(tol is None for *_, tol in compared):
        return {"outcome": "crash", "why": "a floating-point result has no pair"}
    share = max(used(*one) for one in compared if one[0].numel())
    stretched = any("Eager torch errs" in tol.explain() for *_, tol in compared)
    return {"outcome": "false alarm" if share > 1 else "pair", "used": share, "widened": stretched}


def report(rows):
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        own = [row for row in rows if row["dtype"] == dtype]
        names = {row["name"] for row in own}
        failed = {row["name"] for row in own if row["outcome"] in ("refused", "crash")}
        slack = [(1 / row["used"], row["name"]) for row in own if row.get("used")]
        print(f"\n{dtype}: {len(names)} operators, {1 - len(failed) / len(names):.1%} get a pair")
        print(f"  samples: {dict(Counter(row['outcome'] for row in own))}")
        if slack:
            median = statistics.median(x for x, _ in slack)
            print(f"  allowed / largest error: median {median:.2f} of the {len(slack)} that err")
        print("  over 100:", ", ".join(f"{name} {x:.0f}" for x, name in slack if x > 100))
        print("  widened to cover eager:", ", ".join(r["name"] for r in own if r.get("widened")))
        for row in own:
            if row["outcome"] != "pair":
                print(f"  {row['outcome']}: {row['name']}: {row.get('why') or row['used']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--complex", action="store_true", help="complex64 inputs instead")
    parser.add_argument("--only", nargs="+", help="names, or their beginnings followed by *")
    parser.add_argument("--log", type=argparse.FileType("w", 1), help="a JSON line for each sample")
    options = parser.parse_args()
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    rows, starts = [], tuple(x[:-1] for x in options.only or () if x.endswith("*"))
    dtypes = [torch.complex64] if options.complex else [torch.float32, torch.bfloat16]
    # The jiterator compiles for CUDA only.
    ops = [op for op in op_db if not op.name.startswith("jiterator")]
    for op, dtype in tqdm(list(itertools.product(ops, dtypes)), disable=not sys.stderr.isatty()):
        name = ".".join(filter(None, (op.name, op.variant_test_name)))
        chosen = not options.only or name in options.only or name.startswith(starts)
        supported = op.supported_backward_dtypes if options.gradients else op.supported_dtypes
        if chosen and dtype in supported("cpu") and (op.supports_autograd or not options.gradients):
            for args, kwargs in samples(op, dtype, options.samples, options.gradients):
                found = tried(op, args, kwargs, options.gradients)
                rows.append({"name": name, "dtype": str(dtype).removeprefix("torch.")} | found)
                if options.log:
                    print(json.dumps(rows[-1]), file=options.log)
    report(rows)


if __name__ == "__main__":
    main()
