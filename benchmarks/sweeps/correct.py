"""Correct kernels to sweep: torch's own ops, and those of benchmarks/third_party."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.third_party.cases import BF16, FP16, FP32, Case, in_float32
from tolmodel.checks.sweeps.variations import VARIATIONS

SIZES = {"m": range(1, 18), "n": range(1, 200), "dtype": [BF16, FP16, FP32]}


def normal(shapes):
    return lambda m, n, dtype: [torch.randn(x).to(dtype) for x in shapes(m, n)]


def labelled(m, n, dtype):
    return torch.randn(m, n).to(dtype), torch.randint(n, (m,))


ONE, TWO = normal(lambda m, n: [(m, n)]), normal(lambda m, n: [(m, n)] * 2)
AFFINE = normal(lambda m, n: [(m, n), n, n])
ALONG_ROWS = "softmax", "log_softmax", "logsumexp", "sum", "var", "norm", "cumsum", "amax"
OPS = {
    **{name: (partial(getattr(torch, name), dim=-1), ONE) for name in ALONG_ROWS},
    **{x.__name__: (x, ONE) for x in (F.gelu, F.softplus, torch.tanh, F.normalize)},
    **{x.__name__: (x, TWO) for x in (F.cosine_similarity, F.mse_loss)},
    "swiglu": (lambda a, b: F.silu(a) * b, TWO),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), AFFINE),
    "rms_norm": (lambda x, w, _: F.rms_norm(x, w.shape, w, 1e-6), AFFINE),
    "cross_entropy": (F.cross_entropy, labelled),
    "mm": (torch.mm, normal(lambda m, n: [(m, n), (n, 9)])),
    "conv1d": (partial(F.conv1d, padding=1), normal(lambda m, n: [(2, m, n), (3, m, 3)])),
    "attention": (
        F.scaled_dot_product_attention,
        normal(lambda m, n: [(2, 2, m, 16), *[(2, 2, n // 4 + 1, 16)] * 2]),
    ),
}
# The arguments that have a domain: probabilities, gates and unit keys. The first match counts.
KEPT = {
    "fla/parallel_forgetting": (3,),
    "gated_delta_rule": (1, 3, 4),
    "delta_attention": (3, 4),
    "delta_rule": (1, 3),
    "gla": (3,),
    "hgrn": (1,),
    "mamba": (1, 2),
    "gated_scan": (1,),
    "rope": (2, 3),
    "jsd": (0, 1),
    "kl_div": (0, 1),
    "tvd": (0, 1),
    "binary_cross_entropy": (1,),
}
# Real faults that a sweep finds in these kernels, and the variations that are left out for them.
FOUND = {
    # They multiply an ignored token's log-probability by zero, which keeps its NaN.
    **{f"liger/{x}": {"nonfinite"} for x in ("cpo", "dpo", "orpo", "simpo")},
    # The gradient is written as though the logits' last stride were 1.
    "liger/cross_entropy": {"transposed", "strided"},
    # It takes the variance from the mean of squares.
    "liger/group_norm": {"mean"},
}


def subjects(only):
    """Each is a name, and the positional and keyword arguments of `sweep`."""
    for name, (op, make) in OPS.items():
        if any(x in f"torch/{name}" for x in only):
            yield f"torch/{name}", (in_float32(op), op, make), {"sizes": SIZES, "gradients": True}
    if all(x.startswith("torch/") for x in only):
        return
    from benchmarks.third_party.__main__ import HALVES

    families = sorted((x for half in HALVES.values() for x in half), key=lambda x: x.name)
    for i, family in enumerate(families):
        if any(x in family.name for x in only):
            # They take their dtypes in turn, at the sizes of their own benchmark.
            dtypes = [x for x in family.dtypes if x not in family.found]
            case = Case(family, dtypes[i % len(dtypes)])
            keep = next((x for name, x in KEPT.items() if name in family.name), ())
            arguments = case.kernel, case.reference, tuple(case.arguments(0))
            vary = [x for x in VARIATIONS if x not in {"propagation", *FOUND.get(family.name, ())}]
            yield case.name, arguments, {"keep": keep, "gradients": case.gradients, "vary": vary}
