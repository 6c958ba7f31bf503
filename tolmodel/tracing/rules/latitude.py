"""What a well-made kernel may do, beyond the reference's own steps.

Without this, a verdict would depend on how the reference is spelled. A lone product or sum of exact
inputs gains nothing here but a GPU's split, so its truncating casts and 16-bit partial sums still
show.
"""

import math
from dataclasses import replace
from enum import IntEnum
from functools import partial, reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tolmodel.formats import Format, bf16, fp32
from tolmodel.model.errors.one_rounding import ROUNDING
from tolmodel.platforms.functions import GPU_TANH
from tolmodel.tracing.graph import Flow, Node, Rule, View, widened
from tolmodel.tracing.noise import pieces, unit
from tolmodel.tracing.rules.attention import recomputed
from tolmodel.tracing.rules.context import Arguments, Context, as_tensor_like
from tolmodel.tracing.rules.products import MATRIX_PRODUCTS, split_parts
from tolmodel.tracing.rules.reductions import row_error, terms_of


class Latitude(IntEnum):
    # The roundings of the reference as it is written.
    OWN = 0
    # Also: any intermediate in the inputs' format, sums in another grouping, flash attention's
    # backward pass, a GPU library's split of a long product, and bounded functions that are
    # accurate only beside 1.
    REGROUPED = 1
    # Also: a library's compound op as its separate steps, and a GPU's approximate tanh.
    REWRITTEN = 2


# A value that more additions than this have built up is a running sum, which a well-made kernel
# keeps in float32. A residual, a bias and a term or two take fewer.
SHORT_CHAIN = 4
ADDS = "add", "sub", "rsub"
_CASTS = "_to_copy", "copy"
# Autograd pads each slice's gradient with zeros and adds them up, which rounds nothing.
_PADDED = "slice_backward", "select_backward", "zeros", "zeros_like", "new_zeros"
# Kernels write these as 2 * sigmoid(2x) - 1 and log(1 + exp(x)).
_BESIDE_ONE = "tanh", "softplus"
_COMPOUND = (
    *("gelu", "gelu_backward", "silu", "silu_backward", "mish", "softplus", "addcmul", "lerp"),
    *("_log_softmax", "native_layer_norm", "native_layer_norm_backward"),
)


def steps_of(op: Any, name: str, latitude: Latitude) -> Any:
    """The function that spells a compound op out, where a kernel may do that."""
    compound = latitude >= Latitude.REWRITTEN and op.namespace == "aten" and name in _COMPOUND
    return decomposition_table.get(op) if compound and not op._schema.is_mutable else None


def is_kink(node: Node, latitude: Latitude) -> bool:
    """Whether it picks a slope by comparing an input with a threshold, where either one is
    right."""
    picks = node.rule.decides or node.name in ("lt", "le", "gt", "ge", "sgn", "sign")
    backward = torch._C._current_graph_task_id() != -1
    given = any(
        x.format and x.store.initial is not None for x in node.reads[bool(node.rule.decides) :]
    )
    return latitude >= Latitude.REWRITTEN and bool(picks) and backward and given


def follow(node: Node, reads: list[View]) -> Flow:
    """How the node's results derive from the inputs. `reads` are those whose values it uses."""
    floats = [x for x in reads if x.format]
    flows = [_flow(x) for x in floats]
    result = next((x for x in node.results if x and x.format), None)
    computes, mixes = (
        node.rule.kind != "exact" and node.name not in (*_CASTS, "tensor"),
        node.rule.kind == "mixing",
    )
    # A broadcast operand, such as a weight, is not what a running sum is handed on in.
    whole = [f for f, x in zip(flows, floats, strict=True) if result and x.numel >= result.numel]
    whole = [] if mixes else whole if computes or torch.Tag.pointwise in node.op.tags else flows
    adds = node.name in (*ADDS, "addcmul", "lerp") and computes and len(floats) > 1
    chain = max((x.chain for x in whole), default=0) + (adds and not any(x.padded for x in flows))
    narrow_chain = max((x.narrow_chain for x in whole), default=0)
    # A step may also add in float32, and cast its sum.
    stepped = chain > _most(whole) or (node.name in _CASTS and bool(flows) and flows[-1].added)
    narrow = result is not None and result.dtype.itemsize == 2
    narrow_chain += stepped and narrow
    # A quotient and a complex product have several formulas, as a library function has.
    inexact = bool(
        node.rule.ulps or node.rule.divisor or (computes and result and result.dtype.is_complex)
    )
    source = min((x.source for x in flows if x.source), key=_precision, default=None)
    return Flow(
        source=source,
        state=max((x.state for x in whole if x.state), key=_precision, default=None),
        chain=chain,
        narrow_chain=narrow_chain,
        longest=max([narrow_chain, *(x.longest for x in flows)]),
        parts=max([split_parts(node), *(x.parts for x in flows)]),
        terms=node.arguments[MATRIX_PRODUCTS[node.name][0]].shape[-1]
        if node.name in MATRIX_PRODUCTS
        else max((x.terms for x in flows), default=0),
        depth=max((x.depth for x in flows), default=0)
        + computes
        + (node.name in (*_COMPOUND, "_softmax")),
        sums=max((x.sums for x in flows), default=0)
        + (mixes or chain > SHORT_CHAIN >= _most(whole))
        + (node.rule.layer == "attention"),
        functions=inexact or any(x.functions for x in flows),
        constants=any(x.constants for x in flows) or _scales_inexactly(node, source),
        approximate=any(x.approximate for x in flows),
        added=stepped and not narrow,
        padded=node.name in _PADDED or (not computes and bool(flows) and flows[0].padded),
        narrowed=not computes and bool(flows) and all(x.narrowed for x in flows),
    )


def widen(node: Node, flow: Flow, latitude: Latitude) -> Flow:
    """Give the node the roundings that a kernel may make in its place."""
    results = [x for x in node.formats if x]
    if latitude == Latitude.OWN or not results:
        return flow
    source = flow.source or results[0]
    if node.name in _CASTS:
        if _flow(node.reads[-1]).narrowed and results[0] == source:
            # What it casts has been given this very rounding already.
            node.rule, node.formats, node.notes.moves = Rule("exact"), [None], True
        return flow
    is_state = flow.state is not None and flow.state.precision > source.precision
    running = is_state or flow.chain > SHORT_CHAIN
    fmt = widened(source) if running else source
    if fmt.precision < node.narrow.precision and not node.reads[0].dtype.is_complex:
        node.narrow = fmt
        node.formats = [x and min(x, fmt, key=_precision) for x in node.formats]
    narrow = node.narrow != widened(node.narrow)
    if narrow and (node.rule.factors or node.name in ("sum", "mean")):
        # A product reads 16-bit operands, even from a running sum that is kept wider.
        names = node.rule.factors or ("self",)
        node.cuts = tuple(x for x in names if not _is_narrow(node.arguments[x], node.narrow))
        node.operands = node.operands or (node.narrow if node.rule.factors else None)
    node.allowances = tuple(_allowances(node, latitude, narrow))
    approximate = flow.approximate or _approximate_tanh in node.allowances
    return replace(flow, narrowed=node.narrow == source, approximate=approximate)


def store_flow(node: Node, flow: Flow) -> None:
    for view in filter(None, node.results):
        if node.writes and view.numel < view.store.size:
            # Additions to different parts of one tensor are not one running sum.
            view.store.parts[view.offset] = flow
            old = view.store.flow or flow
            flow = replace(flow, chain=max(old.chain, flow.chain), padded=False)
            view.store.parts.setdefault(None, old)
        else:
            view.store.parts.clear()
        view.store.flow = flow


def _flow(view: View) -> Flow:
    """An input's own format is the source, and so is that of any narrower tensor on the way."""
    fmt, store = view.format, view.store
    assert fmt is not None
    own = fmt if fmt.precision >= bf16.precision else None
    if (flow := store.flow) is None:
        return Flow(source=own, state=own, narrowed=True)
    if store.parts and view.numel < store.size:
        part = store.parts.get(view.offset, store.parts[None])
        flow = replace(flow, chain=part.chain, narrow_chain=part.narrow_chain, padded=part.padded)
    if own and (
        own.precision < fp32.precision
        if flow.source is None
        else own.precision < flow.source.precision
    ):
        return replace(flow, source=own, narrowed=True)
    return flow


def _scales_inexactly(node: Node, source: Format | None) -> bool:
    factor = node.arguments.get("other") if node.name in ("mul", "div") else None
    if source is None or not isinstance(factor, int | float):
        return node.rule.layer == "attention"
    used = factor if node.name == "mul" or not factor else 1 / factor
    return bool(source.round(used) != used)


def _most(flows: list[Flow]) -> int:
    return max((x.chain for x in flows), default=0)


def _precision(fmt: Format) -> int:
    return fmt.precision


def _is_narrow(view: View, fmt: Format) -> bool:
    flow = _flow(view) if view.format else None
    held = view.format is None or view.format.precision <= fmt.precision
    return held or bool(flow and flow.narrowed and flow.source == fmt)


def _allowances(node: Node, latitude: Latitude, narrow: bool) -> list[Any]:
    found: list[Any] = []
    if node.name in ADDS and not node.reads[0].dtype.is_complex:
        found.append(partial(_regrouped, latitude))
    # In 16 bits that error shows only in results under 1e-5, which no single pair can see.
    if node.name in _BESIDE_ONE and (not narrow or latitude >= Latitude.REWRITTEN):
        found.append(_beside_one)
    if node.name == "_softmax_backward_data":
        found.append(_from_the_rounded_output)
    # In 16 bits this shows only where scores in the thousands make a row's weights 0 and 1.
    if node.rule.layer == "softmax" and (not narrow or latitude >= Latitude.REWRITTEN):
        found.append(_from_the_logsumexp)
    if latitude >= Latitude.REWRITTEN:
        if node.name == "pow" and isinstance(node.arguments["exponent"], View):
            found.append(_by_logarithm)
        if node.name == "tanh" and (narrow or node.kernel.device.gpu):
            found.append(_approximate_tanh)
        if node.name == "_softmax_backward_data" and not narrow:
            found.append(_through_the_maximum)
        if node.name == "sigmoid" and narrow:
            found.append(_approximate_sigmoid)
        node.in_steps = node.rule.layer in ("softmax", "attention")
    return found


def _regrouped(latitude: Latitude, at: Context, a: Arguments, out: Tensor) -> None:
    """Another grouping cancels elsewhere, so its error is small only beside the operands."""
    node, notes = at.node, at.node.notes
    last, exact = bool(notes.last or notes.reused), not node.before.roundings
    if last and exact:
        return
    # A difference of two given values is exact where it cancels. No other order can be, if it is
    # part of a longer sum.
    kept = exact and node.name != "add" and not notes.added and latitude < Latitude.REWRITTEN
    size = ROUNDING * unit(node.wide if kept else node.narrow)
    operands = node.arguments["self"], node.arguments["other"]
    # Welford's running mean of n values has been rounded n times.
    running = [
        ROUNDING * unit(node.wide) * math.sqrt(out.numel() / max(x.numel, 1) / 3)
        if isinstance(x, View) and x.store.flow and x.store.flow.sums
        else 0
        for x in operands
    ]
    # An operand that is a sum covers nothing: in another grouping that sum may be twice as large.
    coarsest = [
        x.store.history.unit if isinstance(x, View) and not (x.store.flow or Flow()).chain else 0
        for x in operands
    ]
    # Nor does one of a difference, which may be taken of other terms: p - y as (1 - y) - (1 - p).
    other_terms = latitude >= Latitude.REWRITTEN and node.name != "add"
    rounded = [x >= node.narrow.unit_roundoff and not (exact or other_terms) for x in coarsest]

    def deviation(result: Tensor, *sides: Tensor) -> Tensor:
        sizes = [x.abs() for x in sides]
        wanted = torch.maximum(*(x * max(size, n) for x, n in zip(sizes, running, strict=True)))
        # A rounding of an operand, or of a result that is not the last, is simulated already.
        covered = [*compress(sizes, rounded), *[result.abs()] * (not last)]
        return (wanted - reduce(torch.maximum, covered) * size).relu_() if covered else wanted

    at.noise.add(out, deviation, *(as_tensor_like(a[name], out) for name in ("self", "other")))


def _beside_one(at: Context, a: Arguments, out: Tensor) -> None:
    in_float32 = min(fp32.unit_roundoff / at.node.wide.unit_roundoff, 1)
    at.noise.add(out, out.new_tensor(at.one_function * in_float32))


def _by_logarithm(at: Context, a: Arguments, out: Tensor) -> None:
    """As exp(b * log(a)), whose logarithm and product are rounded."""
    size = math.sqrt(2) * at.one_rounding
    at.noise.add(out, lambda y: y.abs() * y.abs().log().abs_() * size)


def _approximate_tanh(at: Context, a: Arguments, out: Tensor) -> None:
    """Its bound is all that is known, so the error may scatter, or lean one way."""
    at.noise.add(out, lambda y: y.abs() * (GPU_TANH / math.sqrt(3)))
    out.mul_(1 + GPU_TANH * at.noise.bias())


def _approximate_sigmoid(at: Context, a: Arguments, out: Tensor) -> None:
    """As (1 + tanh(x / 2)) / 2."""
    _approximate_tanh(at, a, out.sub_(0.5))
    out.add_(0.5)


def _from_the_logsumexp(at: Context, a: Arguments, out: Tensor) -> None:
    """Flash attention's backward pass does not normalise its weights again."""
    if at.node.notes.averaged and out.numel() and out.ndim:
        terms = _flow(at.node.reads[0]).terms * at.node.in_steps
        out.mul_(recomputed(at, a["self"].amax(a["dim"], keepdim=True), terms))


def _through_the_maximum(at: Context, a: Arguments, out: Tensor) -> None:
    """Autograd of x - x.amax() gives the largest x minus the row's total, which should be 0.

    That total has its own sum's error, and that of the sum of g * p.
    """
    if out.numel() > 1:
        p, axis = a["output"], a["dim"] % out.ndim
        error = row_error(at, terms_of(at, out.shape[axis]), a["grad_output"] * p, [axis])
        out.scatter_add_(axis, p.argmax(axis, keepdim=True), error.mul_(math.sqrt(2)).to(out.dtype))


def _from_the_rounded_output(at: Context, a: Arguments, out: Tensor) -> None:
    """Flash attention takes sum(g * p) from its rounded output, so a whole row shares that error.

    It is that of rounding each term of dO . O, whose sum is g's mean. By chance that sum may be
    small in a row, so no row gets less than the usual one's.
    """
    if not at.node.notes.averaged or not out.numel():
        return
    g, p = a["grad_output"], a["output"]
    axis = a["dim"] % out.ndim
    squares = (g.square() * p).sum(axis, keepdim=True).nan_to_num_(0, 0, 0)
    # The output holds two roundings: the weights' and its own.
    size = squares.clamp_min_(squares.median()).mul_(2).sqrt_() * (ROUNDING * unit(at.node.narrow))
    error = size * at.noise.normal(size)
    for dx, weights, shared in pieces(out, p, error):
        dx.addcmul_(weights, shared)
