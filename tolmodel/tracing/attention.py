"""Flash attention on any device, a block of queries at a time, with the roundings that it makes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tolmodel.platforms.intermediates import KEY_BLOCK, QUERY_BLOCKS, WEIGHTS
from tolmodel.tracing.context import Arguments, Context
from tolmodel.tracing.reductions import add_sum_error, terms_of

OPS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)


def forward(at: Context, a: Arguments) -> list[Tensor]:
    out, values = at.zeros(at.node.results[0]), _per_head(a, "value")
    for rows, keys, weights in _blocks(at, a):
        total = weights.sum(-1, keepdim=True).clamp_min_(1)
        # The weights are rounded for the second product, but their sum is taken before that.
        largest = weights == 1
        at.stored(WEIGHTS, weights).masked_fill_(largest, 1)
        out[..., rows, :] = _product(at, weights, values[..., keys, :]) / total
    return [out]


def backward(at: Context, a: Arguments) -> list[Tensor | None]:
    node, grad, query = at.node, next(iter(a.values())), a["query"]
    key, value = _per_head(a, "key"), _per_head(a, "value")
    dq, dk, dv = (torch.zeros_like(x) for x in (query, key, value))
    dbias = at.zeros(node.results[3]) if len(node.results) > 3 and node.results[3] else None
    # This uses the output as it was stored, which is the main error of the gradients.
    delta = (grad * a["out"]).sum(-1, keepdim=True)
    for rows, keys, p in _blocks(at, a):
        p /= p.sum(-1, keepdim=True).clamp_min_(1)
        g = grad[..., rows, :]
        ds = _product(at, g, value[..., keys, :].mT).sub_(delta[..., rows, :]).mul_(p)
        if dbias is not None:
            dbias[..., rows, keys] = ds
        ds = _rounded(at, ds).mul_(_scale(a))
        dq[..., rows, :] = _product(at, ds, key[..., keys, :])
        for total, left, right in ((dk, ds, query[..., rows, :]), (dv, _rounded(at, p), g)):
            # torch's CPU kernel keeps these running sums in the narrow format.
            part = total[..., keys, :]
            _rounded(at, part).add_(_product(at, left.mT, right))
    if at.noise and (stored := (key.shape[-2] - 1) // KEY_BLOCK):
        at.noise.round(dq, node.narrow, math.sqrt(stored))
    heads = a["key"].shape[-3]
    if heads != query.shape[-3]:
        dk, dv = (
            _rounded(at, x.unflatten(-3, (heads, -1)).cumsum(-3))[..., -1, :, :] for x in (dk, dv)
        )
    return [dq, dk, dv, dbias]


def _blocks(at: Context, a: Arguments) -> Iterator[tuple[slice, slice, Tensor]]:
    """exp(score - its row's largest), for blocks of queries as long as the CPU kernel's."""
    query, key = a["query"], _per_head(a, "key")
    mask, length = a.get("attn_mask", a.get("attn_bias")), query.shape[-2]
    step = next(block for limit, block in QUERY_BLOCKS if length < limit)
    for start in range(0, length, step):
        rows = slice(start, start + step)
        keys = slice(0, start + step if a["is_causal"] else None)
        scores = _product(at, query[..., rows, :] * _scale(a), key[..., keys, :].mT)
        if mask is not None:
            scores += mask.expand(*mask.shape[:-2], length, key.shape[-2])[..., rows, keys]
        if a["is_causal"]:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores.masked_fill_(later.triu(start + 1), -math.inf)
        wide = at.noise and at.node.narrow == at.node.wide
        if wide:
            # The scaling, the mask and the subtraction each round a score.
            at.noise.round(scores, at.node.wide, math.sqrt(3))
        scores.sub_(scores.amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp_()
        if wide:
            at.noise.round(scores, at.node.wide, 2 * at.node.kernel.device.function_ulps)
        yield rows, keys, scores


def _product(at: Context, left: Tensor, right: Tensor) -> Tensor:
    """In 16 bits, the rounded weights dwarf the errors of the float32 sums."""
    out = left @ right
    if at.noise and at.node.narrow == at.node.wide:
        terms = terms_of(at, left.shape[-1], operands=at.node.reads[0].format)
        add_sum_error(at, out, terms, left.square() @ right.square())
    return out


def _rounded(at: Context, x: Tensor) -> Tensor:
    if at.noise:
        at.noise.round(x, at.node.narrow)
    return x


def _scale(a: Arguments) -> float:
    return a["query"].shape[-1] ** -0.5 if a["scale"] is None else a["scale"]


def _per_head(a: Arguments, name: str) -> Tensor:
    """Keys or values for each head of the queries, where several heads share theirs."""
    group = a["query"].shape[-3] // a[name].shape[-3]
    return a[name] if group == 1 else a[name].repeat_interleave(group, -3)
