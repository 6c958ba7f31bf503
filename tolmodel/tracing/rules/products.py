"""Matrix products and convolutions, on the matrix units that `recommend` models."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tolmodel.formats import Format, bf16, fp32, tf32
from tolmodel.model.errors.one_rounding import BINADE_MEAN, split_bias
from tolmodel.model.layers.attention import TWO_TF32, splits_into_tf32
from tolmodel.model.sums.closed_form import SumTerms
from tolmodel.platforms import splits
from tolmodel.platforms.hardware import tensor_cores
from tolmodel.tracing.graph import Node
from tolmodel.tracing.rules.context import Arguments, Context
from tolmodel.tracing.rules.reductions import (
    add_sum_error,
    kept_if_small,
    some_rows,
    square,
    terms_of,
)

# Each product's factors, and what is added to it.
MATRIX_PRODUCTS = {
    "mm": ("self", "mat2", None),
    "bmm": ("self", "mat2", None),
    "mv": ("self", "vec", None),
    "dot": ("self", "tensor", None),
    "vdot": ("self", "other", None),
    "addmm": ("mat1", "mat2", "self"),
    "addmv": ("mat", "vec", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
}
# Truncation shrinks a value by 1 / (4 ln 2) of eps on average. About that mean it errs a little
# more than rounding does: by this factor.
_TRUNCATED = math.sqrt(4 - 12 / (4 * math.log(2)) ** 2 / BINADE_MEAN)
# bf16's subnormals are under 2^-126. Beside a value this large that is 2^-26: under float32's u.
_FAR_FROM_SUBNORMAL = 2.0**-100

# The product of the operands, after a function has been applied to each.
Product = Callable[[Callable[[Tensor], Tensor]], Tensor]


def _operands(node: Node) -> Format | None:
    return node.operands or node.reads[0].format


def _split(node: Node) -> bool:
    return node.rule.layer == "attention" and splits_into_tf32(node.kernel, node.narrow, "flash")


def cut_to(node: Node) -> Format | None:
    """What this product may cut its float32 operands to."""
    if not node.rule.layer or _operands(node) != fp32:
        return None
    return (
        TWO_TF32 if _split(node) else node.kernel.input_precision or node.kernel.default_precision
    )


def as_read(at: Context, x: Tensor, name: str) -> Tensor:
    """A factor as the unit reads it: a copy that is cut or flushed, or else x itself."""
    node, stored = at.node, _operands(at.node)
    if cut := cut_to(node):
        ulps = 1.0 if node.kernel.input_rounding == "nearest" else _TRUNCATED
        at.noise.round(x := x.clone(), cut, ulps)
    elif stored and stored in node.kernel.device.flushes:
        if (key := f"flushes {name}") not in node.notes.kept:
            node.notes.kept[key] = stored != bf16 or _is_tiny(x)
        if node.notes.kept[key]:
            x = x + x * (x.abs() < stored.smallest_normal) * at.noise.bias()
    return x


def _is_tiny(x: Tensor) -> bool:
    """One large value rules it out, and the first element is quickest to read."""
    if not x.numel() or abs(x[(0,) * x.ndim].item()) >= _FAR_FROM_SUBNORMAL:
        return False
    return bool(some_rows(x, [-1]).abs().amax() < _FAR_FROM_SUBNORMAL)


def product_terms(at: Context, n: int, rows: Callable[[], Tensor] | None = None) -> SumTerms:
    """The error of adding n products, and the shrinking of their truncated factors."""
    node, cut = at.node, cut_to(at.node)
    terms = terms_of(at, n, operands=_operands(node), rows=rows)
    if not cut:
        return terms
    # Three TF32 products make three times the unit's steps.
    unit, steps = (tf32, 3) if _split(node) else (cut, 1)
    on_unit = [steps * x for x in terms_of(at, n, operands=unit, rows=rows)]
    total, squares, drift = map(max, terms, on_unit)
    return SumTerms(total, squares, drift + cut.eps * (node.kernel.input_rounding != "nearest"))


def _add_subnormal_error(at: Context, out: Tensor, of: Product, fmt: Format, name: str) -> None:
    """A subnormal factor counts as the least normal one, so its unit cuts products more coarsely.

    Each cut is under a step of the largest product, and those of one sign add up.
    """
    node = at.node
    cores = [x for x in tensor_cores(node.kernel.hardware, fmt) if x.design != "pairs"]

    def deviation() -> Tensor:
        plain = of(square)
        extra = of(lambda x: square(x).clamp_min_(fmt.smallest_normal**2).mul_(x != 0)) - plain
        # A cut is uniform over one step, so its mean square is 1 / 3, and its mean is 1 / 2.
        share = max(x.width for x in cores) / 3 + (square(out) / plain).nan_to_num_(0, 0, 0) / 4
        return (extra.clamp_min_(0) * share).sqrt_() * max(x.aligned.eps for x in cores)

    if cores:
        at.noise.add(out, kept_if_small(at, f"subnormal {name}", deviation))


def _product(
    at: Context,
    out: Tensor,
    n: int,
    of: Product,
    factors: list[Tensor],
    *,
    bias: Tensor | None = None,
    rows: Callable[[], Tensor] | None = None,
    name: str = "product",
    parts: int = 1,
) -> None:
    """`parts` partial sums may be stored, and then added, in the narrow format."""
    node, fmt = at.node, _operands(at.node)
    if bias is not None:
        bias = bias.nan_to_num(0, 0, 0)
        out -= bias
    # A quantiser's errors are part of the function, and dwarf nothing.
    quantized = fmt is not None and fmt.precision < bf16.precision
    if quantized or cut_to(node) or not at.negligible(n):
        terms = product_terms(at, n, rows) if factors else terms_of(at, n)
        add_sum_error(at, out, terms, lambda: of(square), name)
    if fmt and fmt.min_exponent > fp32.min_exponent and factors:
        if "subnormal" not in node.notes.kept:
            # With an RMS of 4 times the least normal value, counting each subnormal as that value
            # adds under 1 / 16 to the factor's mean square, and so 3% to the deviation.
            sizes = [float(torch.linalg.vector_norm(x)) / x.numel() ** 0.5 for x in factors]
            node.notes.kept["subnormal"] = min(sizes) < 4 * fmt.smallest_normal
        if node.notes.kept["subnormal"]:
            _add_subnormal_error(at, out, of, fmt, name)
    if parts > 1 and node.narrow != node.wide:
        terms = terms_of(at, parts, accum=node.narrow)
        terms = terms._replace(squares=terms.squares + node.narrow.unit_roundoff**2 / 3)
        if rows:
            terms = terms._replace(drift=max(terms.drift, _split_drift(node, rows, parts)))
        add_sum_error(at, out, terms, lambda: of(square), f"{name} in parts")
    if bias is not None:
        # Some kernels round the product before they add the bias.
        at.noise.round(out, node.narrow)
        out += bias


def _split_drift(node: Node, rows: Callable[[], Tensor], parts: int) -> float:
    """The relative bias of adding like parts, on a few results whose terms do not cancel."""
    if "split drift" not in node.notes.kept:
        terms = rows().cpu().double().nan_to_num(0, 0, 0).numpy()
        total, squares = terms.sum(axis=1), (terms * terms).sum(axis=1)
        bias = split_bias(total, squares, terms.shape[1], parts, node.narrow)
        node.notes.kept["split drift"] = float((bias / (abs(total) + squares**0.5 + 1e-300)).max())
    return node.notes.kept["split drift"]


def split_parts(node: Node) -> int:
    """The most parts in which a GPU's library may split this matrix product, in 16 bits."""
    if not node.kernel.chooses_split or node.name not in MATRIX_PRODUCTS:
        return 1
    left, right = (node.arguments[name].shape for name in MATRIX_PRODUCTS[node.name][:2])
    if len(left) < 2:  # A dot product keeps float32.
        return 1
    columns = right[-1] if len(right) > 1 else 1
    return splits.most_parts(math.prod(left[:-2]), left[-2], left[-1], columns)


def matrix_product(at: Context, a: Arguments, out: Tensor) -> None:
    first, second, added = MATRIX_PRODUCTS[at.node.name]
    left, right, scale = a[first], a[second], abs(a.get("alpha", 1)) ** 2

    def rows() -> Tensor:
        terms = some_rows(left, [-1])[:, None] * some_rows(right, [max(right.ndim - 2, 0)])
        return terms.flatten(0, 1)[::3]  # 6 of the 4 x 4 pairs, with every row and column.

    def of(each: Callable[[Tensor], Tensor]) -> Tensor:
        return each(left) @ each(right) * scale

    if out.numel() and (n := left.shape[-1]):
        bias = a[added] * a["beta"] if added and a["beta"] else None
        _product(at, out, n, of, [left, right], bias=bias, rows=rows, parts=split_parts(at.node))
    if added and a["beta"] not in (0, 1):
        # The factor is rounded, and so is its product.
        at.noise.add(out, (a[added] * a["beta"]).abs() * (at.one_rounding * math.sqrt(2)))


def convolution(at: Context, a: Arguments, out: Tensor) -> None:
    x, weight, bias = a["input"], a["weight"], a["bias"]
    n = weight[0].numel() * (len(weight) // a["groups"] / weight.shape[1] if a["transposed"] else 1)
    if out.numel():
        _product(
            at,
            out,
            max(round(n), 1),
            lambda each: at.node.op(**a | {"input": each(x), "weight": each(weight), "bias": None}),
            [x, weight],
            bias=None if bias is None else bias.view(-1, *[1] * (out.ndim - 2)),
            parts=_overlap(a) if a["transposed"] and at.on_cpu else 1,
        )


def _overlap(a: Arguments) -> int:
    """Without oneDNN, torch adds the windows that cover an element one by one."""
    sizes, strides = a["weight"].shape[2:], a["stride"]
    return math.prod(-(-size // strides[i % len(strides)]) for i, size in enumerate(sizes))


def convolution_backward(at: Context, a: Arguments, *grads: Tensor | None) -> None:
    grad, weight, names = a["grad_output"], a["weight"], at.node.rule.factors
    places = grad.numel() // grad.shape[1]
    lengths = (grad.shape[1] // a["groups"] * weight[0, 0].numel(), places, places)
    # It also adds the weight's gradient over the batch, one sample at a time, and the bias's too
    # in a transposed or dilated convolution.
    by_sample = a["transposed"] or max(a["dilation"]) > 1
    parts = (1 if a["transposed"] else _overlap(a), len(grad), len(grad) if by_sample else 1)
    for i, (out, n) in enumerate(zip(grads, lengths, strict=True)):

        def of(each: Callable[[Tensor], Tensor], i: int = i) -> Tensor:
            mask = {"output_mask": [i == j for j in range(3)]}
            return at.node.op(**a | {name: each(a[name]) for name in names} | mask)[i]

        if out is not None and a["output_mask"][i] and grad.numel():
            if i == 2:  # A plain sum, whose terms no unit has cut.
                out.copy_(grad.sum([0, *range(2, grad.ndim)]))
            factors = [a[name] for name in names] * (i < 2)
            _product(
                at, out, n, of, factors, name=f"gradient {i}", parts=parts[i] if at.on_cpu else 1
            )
