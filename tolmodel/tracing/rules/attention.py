"""Flash attention on any device, a block of queries at a time, with the roundings that it makes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tolmodel.errors import UnknownOp
from tolmodel.formats import Format, fp16
from tolmodel.model.errors.one_rounding import ROUNDING
from tolmodel.platforms.intermediates import FAST_EXP, KEY_BLOCK, QUERY_BLOCKS, WEIGHTS
from tolmodel.tracing.graph import Rule
from tolmodel.tracing.noise import unit
from tolmodel.tracing.rules.context import Arguments, Context
from tolmodel.tracing.rules.products import as_read, product_terms
from tolmodel.tracing.rules.reductions import add_sum_error, kept_if_small, terms_of

# The GPU kernels with FlashAttention 2's conventions: the causal mask ends at the last key, not at
# the key with the query's own index, and a row that is masked throughout has a logsumexp of +inf.
_FLASH = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
    "_flash_attention_forward",
    "_flash_attention_backward",
)
# The efficient kernel's custom_mask_type for such a mask. 1 is the usual causal mask, and 0 none.
_FROM_LAST_KEY = 2
# These take and return batch x length x heads; the others have the heads before the length.
_LENGTH_FIRST = ("_flash_attention", "_efficient_attention")
_NOT_FOLLOWED = """cum_seq_q cu_seqlens_q seqused_k seqlen_k block_table alibi_slopes window_size
    window_size_left window_size_right q_descale k_descale v_descale"""
# A score below this is masked out: the usual masks go from -1e4 down.
MASKED = -9e3
# A band is some 6 deviations wide. An exponent that errs by 2 for each then makes a weight of
# e^12, which is past fp16's range.
_DEVIATIONS, _LOST = 6, 2


def check_followed(op: Any, a: Arguments) -> None:
    if a.get("dropout_p"):
        raise UnknownOp(f"{op} draws its dropout inside the kernel; use dropout_p=0")
    for name in _NOT_FOLLOWED.split():
        # An empty tensor and a negative window both mean "none". So do a backward op's offsets,
        # unless its sequences are packed along one axis.
        value = a.get(name)
        given = value.numel() if isinstance(value, Tensor) else value is not None and value >= 0
        if given and (name != "cum_seq_q" or a["query"].ndim == 3):
            raise UnknownOp(
                f"{op} is not followed with {name}. In the reference, call "
                "F.scaled_dot_product_attention on each sequence, with an attn_mask for any "
                "window or bias."
            )


def forward(at: Context, a: Arguments) -> list[Tensor]:
    """(weights @ v) / total, with each weight stored before the product; and each logsumexp."""
    a, results = _heads_first(at, a), at.node.results
    out, values = _transposed(at, at.zeros(results[0])), _per_head(a, "value")
    found = [_transposed(at, out)]
    if results[1] and results[1].numel:
        found.append(at.zeros(results[1]))
    for rows, keys, weights, top in _blocks(at, a):
        total = weights.sum(-1, keepdim=True)
        for whole in found[1:]:
            _rows_of(whole, rows).copy_(_logsumexp(at, a, rows, top, total))
        # The weights are rounded for the second product, but their sum is taken before that.
        if at.noise and WEIGHTS in at.node.stored:
            largest = weights.floor()  # 1 is stored exactly.
            at.stored(WEIGHTS, weights.sub_(largest)).add_(largest)
        elif at.noise:
            at.noise.round(weights, at.node.wide)
        summed = _product(at, weights, values[..., keys, :], f"out {rows}")
        out[..., rows, :] = summed / total.clamp_min_(1)
    return found


def _logsumexp(at: Context, a: Arguments, rows: slice, top: Tensor, total: Tensor) -> Tensor:
    """It is float32 even for 16-bit inputs, so no narrow rounding hides the errors inside."""
    node, log = at.node, total.log()
    found = top + log
    if at.noise:
        # A relative error of the total is an absolute one of its logarithm.
        summed = terms_of(at, a["key"].shape[-2])
        relative = summed.total + summed.squares + summed.drift**2 + at.one_function**2
        variance = relative + (log * at.one_function).square()
        if node.narrow != node.wide:
            # The scores got no error here. Theirs is averaged, so at most that of the largest.
            product = product_terms(at, a["query"].shape[-1])
            keys = _per_head(a, "key").square().mean(-2, keepdim=True)
            squares = (a["query"][..., rows, :] * _scale(a)).square() @ keys.mT
            variance += (product.total + product.drift**2 + 3 * at.one_rounding**2) * top.square()
            variance += product.squares * squares + FAST_EXP**2 * at.on_cpu
        at.noise.add(found, variance.sqrt())
    return found.masked_fill_(total == 0, math.inf if node.name in _FLASH else 0)


def backward(at: Context, a: Arguments) -> list[Tensor | None]:
    a = _heads_first(at, a)
    node, grad, query = at.node, next(iter(a.values())), a["query"]
    key, value = _per_head(a, "key"), _per_head(a, "value")
    dq, dk, dv = (torch.zeros_like(x) for x in (query, key, value))
    dbias = at.zeros(node.results[3]) if len(node.results) > 3 and node.results[3] else None
    # torch's CPU kernel keeps the gradients' running sums in the narrow format.
    running = node.narrow if at.on_cpu else node.wide
    # This uses the output as it was stored, which is the main error of the gradients.
    delta = (grad * a["out"]).sum(-1, keepdim=True)
    for rows, keys, p, top in _blocks(at, a):
        p /= _whole_total(at, a, rows, top, p.sum(-1, keepdim=True))
        if at.noise and node.in_steps:
            p *= recomputed(at, top, query.shape[-1])
        g = grad[..., rows, :]
        ds = _product(at, g, value[..., keys, :].mT, f"dp {rows}").sub_(delta[..., rows, :]).mul_(p)
        if dbias is not None:
            dbias[..., rows, keys] = ds
        ds = _rounded(at, ds, node.narrow).mul_(_scale(a))
        dq[..., rows, :] = _product(at, ds, key[..., keys, :], f"dq {rows}")
        for name, total, left, right in (
            ("dk", dk, ds, query[..., rows, :]),
            ("dv", dv, _rounded(at, p, node.narrow), g),
        ):
            part = total[..., keys, :]
            _rounded(at, part, running).add_(_product(at, left.mT, right, f"{name} {rows}"))
    if at.noise and (stored := (key.shape[-2] - 1) // KEY_BLOCK):
        at.noise.round(dq, running, math.sqrt(stored))
    heads = a["key"].shape[-3]
    if heads != query.shape[-3]:
        # Each query head's gradient is stored before those of a group are added.
        dk, dv = (_rounded(at, x, node.narrow).unflatten(-3, (heads, -1)).sum(-3) for x in (dk, dv))
    return [*(_transposed(at, x) for x in (dq, dk, dv)), dbias]


def recomputed(at: Context, top: Tensor, terms: int) -> Tensor:
    """The factor on each row's weights, where a backward pass takes them as exp(score - logsumexp).

    The logsumexp is rounded, and the largest score, `top`, twice in each pass: by its product and
    by its scale. If the passes add the product's `terms` in other orders, each also rounds that
    many partial sums, whose mean square is a third of the score's.
    """
    # Scores that are as large in both directions are no mask.
    masked = top.nan_to_num(0, 0, 0).max().mul(-2).clamp_max(MASKED)
    size = top.where(top > masked, 0).abs_()
    if terms:  # A score may be small only because its terms cancel.
        size.clamp_min_(size.median())
    size *= math.sqrt(5 + 2 * terms / 3) * ROUNDING * unit(at.node.wide)
    # The error is in an exponent, so its tail is longer than a normal one.
    spread = size.mul(_DEVIATIONS).expm1_().div_(_DEVIATIONS).where(size < _LOST, math.nan)
    return spread.mul_(at.noise.normal(size)).add_(1)


def _whole_total(at: Context, a: Arguments, rows: slice, top: Tensor, total: Tensor) -> Tensor:
    """What the weights are divided by. Ring attention passes the logsumexp of more keys than these.

    The forward op's own logsumexp is not used: after a mask of -1e9 it has no digits of the total.
    """
    given, kept, name = _rows_of(a["logsumexp"], rows), at.node.notes.kept, f"more keys {rows}"
    if not at.noise and name not in kept:
        kept[name] = bool(((given != top + total.log()) & (total > 0)).any())
    return ((given - top).exp() if kept.get(name) else total).clamp_min(1)


def _blocks(at: Context, a: Arguments) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """exp(score - its row's largest) and that largest, for the CPU kernel's blocks of queries."""
    node, length, key = at.node, a["query"].shape[-2], _per_head(a, "key")
    step, ahead = next(block for limit, block in QUERY_BLOCKS if length < limit), _ahead(at, a)
    # No error reaches the weights of exact 16-bit inputs.
    fixed = at.noise and node.narrow != node.wide and not (node.before.roundings or node.in_steps)
    fixed = fixed and fp16 not in node.kernel.device.flushes
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        keys = slice(0, None if ahead is None else max(rows.stop + ahead, 1))
        block = at, a, rows, key[..., keys, :]
        if fixed:
            both = kept_if_small(at, f"weights {start} {key.dtype}", partial(_joined, *block))
            yield rows, keys, both[..., :-1].clone(), both[..., -1:]
        else:
            yield rows, keys, *_weights(*block)


def _joined(*block: Any) -> Tensor:
    return torch.cat(_weights(*block), -1)


def _ahead(at: Context, a: Arguments) -> int | None:
    """Under a causal mask, query i sees the keys up to i plus this."""
    kind = a.get("custom_mask_type")
    if not (kind or a.get("is_causal")):
        return None
    from_last = kind == _FROM_LAST_KEY or at.node.name in _FLASH
    return a["key"].shape[-2] - a["query"].shape[-2] if from_last else 0


def _weights(at: Context, a: Arguments, rows: slice, key: Tensor) -> tuple[Tensor, Tensor]:
    mask, query = a.get("attn_mask", a.get("attn_bias", a.get("bias"))), a["query"]
    scores = _product(at, query[..., rows, :] * _scale(a), key.mT, f"scores {rows}")
    if mask is not None:
        mask = mask.expand(*mask.shape[:-2], query.shape[-2], a["key"].shape[-2])
        scores += mask[..., rows, : key.shape[-2]]
    if at.noise and at.node.in_steps:
        # Eager attention stores them before and after it scales them.
        at.noise.round(scores, at.node.narrow, math.sqrt(2))
    if wide := at.noise and at.node.narrow == at.node.wide:
        # The scaling, the mask and the subtraction each round a score.
        at.noise.round(scores, at.node.wide, math.sqrt(3))
    if (ahead := _ahead(at, a)) is not None:
        last = scores[..., max(rows.start + ahead, 0) :]
        later = torch.ones(last.shape[-2:], dtype=torch.bool, device=last.device)
        last.masked_fill_(later.triu(1 + min(rows.start + ahead, 0)), -math.inf)
    scores.sub_(top := scores.amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp_()
    if wide:
        at.noise.round(scores, at.node.wide, 2 * at.node.kernel.device.function_ulps)
    return scores, top


def _rows_of(logsumexp: Tensor, rows: slice) -> Tensor:
    """As a column. cuDNN's has that last axis already, and the efficient kernel's is padded."""
    return logsumexp.flatten(2)[..., rows, None]


def _transposed(at: Context, x: Tensor) -> Tensor:
    return x.transpose(1, 2) if at.node.name.startswith(_LENGTH_FIRST) else x


def _heads_first(at: Context, a: Arguments) -> Arguments:
    names = {"query", "key", "value", "out", "grad_out", "grad_out_"}
    return a | {name: _transposed(at, a[name]) for name in names & a.keys()}


def _product(at: Context, left: Tensor, right: Tensor, name: str) -> Tensor:
    """In 16 bits, the rounded weights dwarf the errors of the float32 sums."""
    if not at.noise:
        return left @ right
    out = as_read(at, left, f"left {name}") @ as_read(at, right, f"right {name}")
    if at.node.narrow == at.node.wide:
        terms = product_terms(at, left.shape[-1])
        add_sum_error(at, out, terms, lambda: left.square() @ right.square(), name)
    return out


def _rounded(at: Context, x: Tensor, fmt: Format) -> Tensor:
    if at.noise:
        at.noise.round(x, fmt)
    return x


def _scale(a: Arguments) -> float:
    return a["query"].shape[-1] ** -0.5 if a["scale"] is None else a["scale"]


def _per_head(a: Arguments, name: str) -> Tensor:
    """Keys or values for each head of the queries, where several heads share theirs."""
    group = a["query"].shape[-3] // a[name].shape[-3]
    return a[name] if group == 1 else a[name].repeat_interleave(group, -3)


_FORWARD, _BACKWARD = (Rule("mixing", compute=f, layer="attention") for f in (forward, backward))
_CALLED_BY_SDPA = """flash_attention_for_cpu flash_attention efficient_attention cudnn_attention
    fused_attention_overrideable"""
OPS: dict[str, Rule] = {
    **{f"_scaled_dot_product_{name}": _FORWARD for name in _CALLED_BY_SDPA.split()},
    **{f"_scaled_dot_product_{name}_backward": _BACKWARD for name in _CALLED_BY_SDPA.split()},
    **{f"_{name}_attention_forward": _FORWARD for name in ("flash", "efficient", "cudnn")},
    **{f"_{name}_attention_backward": _BACKWARD for name in ("flash", "efficient", "cudnn")},
}
