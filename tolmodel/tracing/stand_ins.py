"""Ops that torch does not decompose, or not as its kernels compute them, in simpler ops."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    size = x.abs().to(torch.promote_types(x.dtype.to_real(), dtype or torch.float32))
    if math.isinf(order):
        result = (size.amax if order > 0 else size.amin)(dim or (), keepdim)
    elif order == 0:
        result = (size != 0).sum(dim, keepdim)
    else:
        result = (size**order).sum(dim, keepdim) ** (1 / order)
    return result.to(dtype or x.dtype.to_real())


def _moments(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dim, keepdim=True)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    variance = (wide - mean).abs().square().sum(dim, keepdim) / max(count, 0)
    return variance, mean.reshape(variance.shape)


def _variance(x: Tensor, *args: Any, root: bool, mean: bool, **options: Any) -> Any:
    variance, centre = _moments(x, *args, **options)
    result = (variance.sqrt() if root else variance).to(x.dtype.to_real())
    return (result, centre.to(x.dtype)) if mean else result


def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """torch stores the sum after each batch."""
    total = x.expand(left.shape[1], right.shape[2]) * beta if not len(left) else x
    for i, (a, b) in enumerate(zip(left, right, strict=True)):
        total = torch.addmm(total, a, b, beta=1 if i else beta, alpha=alpha)
    return total


def in_place(
    stand_in: Callable[..., Tensor], *args: Any, out: Any = None, **options: Any
) -> Tensor:
    result = stand_in(*args, **options)
    return (args[0] if out is None else out.resize_(result.shape)).copy_(result)


def _batch_norm(x: Tensor, weight: Any, bias: Any, *running: Any) -> Any:
    """The CPU kernel normalizes with the mean and the scale as it stores them."""
    mean, variance, training, momentum, eps = running
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if training:
        stored = next((p.dtype for p in (weight, mean) if p is not None), x.dtype)
        found, centre = _moments(wide, axes, correction=0)
        count = x.numel() // x.shape[1]
        for old, new in ((mean, centre), (variance, found * (count / max(count - 1, 1)))):
            if old is not None:
                old.copy_(momentum * new + (1 - momentum) * old.to(wide))
        mean, scale = centre.to(stored), (found + eps).rsqrt().to(stored)
    else:
        scale = (variance.to(wide) + eps).rsqrt()
    factor = scale.to(wide) if weight is None else scale.to(wide) * weight
    shift = -mean * factor if bias is None else bias - mean * factor
    return (wide * factor.view(shape) + shift.view(shape)).to(x.dtype), mean, scale


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    """The CPU kernel for channels-last inputs takes the variance as E[x^2] - E[x]^2."""
    batch, channels, places, groups, eps = sizes
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide.reshape(batch, groups, channels // groups, places)
    if x.is_contiguous():
        variance, mean = _moments(wide, (2, 3), correction=0, keepdim=True)
    else:
        mean = wide.mean((2, 3), keepdim=True)
        variance = (wide.square().mean((2, 3), keepdim=True) - mean.square()).clamp_min(0)
    scale = (variance + eps).rsqrt()
    factor = scale if weight is None else scale * weight.view(groups, -1, 1)
    shift = -mean * factor if bias is None else bias.view(groups, -1, 1) - mean * factor
    stored = (weight if weight is not None else x).dtype
    saved = (t.reshape(batch, groups).to(stored) for t in (mean, scale))
    return (wide * factor + shift).to(x.dtype).reshape(x.shape), *saved


def _fake_quantize(x: Tensor, scale: Any, zero: Any, *limits: int) -> Any:
    *axis, low, high = limits
    if axis:
        scale, zero = (t.view(-1, *[1] * (x.ndim - 1 - axis[0])) for t in (scale, zero))
    code = (x.float() * (1 / scale)).round() + zero
    return ((code.clamp(low, high) - zero) * scale).to(x.dtype), (code >= low) & (code <= high)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def one_by_one(name: str, *args: Any, **options: Any) -> list[Any]:
    """A foreach op, as a loop."""
    op = getattr(aten, {"norm": "linalg_vector_norm"}.get(name, name))
    rows = [[x[i] if isinstance(x, list) else x for x in args] for i in range(len(args[0]))]
    if name.startswith(("addcmul", "addcdiv")) and len(args) > 3:
        return [op(*row[:3], value=row[3]) for row in rows]
    return [op(*row, **options) for row in rows]


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """A scan that doubles its stride: a shared maximum could underflow the early terms."""
    x = x.movedim(dim, 0)
    for power in range((len(x) - 1).bit_length()):
        x = torch.cat([x[: 2**power], x[2**power :].logaddexp(x[: -(2**power)])])
    return x.movedim(0, dim)


def _cdist(x: Tensor, y: Tensor, p: float, mode: Any) -> Tensor:
    return _norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _cdist_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, distance: Tensor) -> Tensor:
    apart, distance = x.unsqueeze(-2) - y.unsqueeze(-3), distance.unsqueeze(-1)
    slope = (apart.abs() / distance).nan_to_num() ** (p - 1) * apart.sign()
    return (grad.unsqueeze(-1) * slope).sum(-2)


def _pinv(x: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if hermitian:
        values, u = torch.linalg.eigh(x)
        vh = u.mH
    else:
        u, values, vh = torch.linalg.svd(x, full_matrices=False)
    if not x.numel():
        return vh.mH @ u.mH
    least = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = (least == 0) * (torch.finfo(x.dtype).eps * max(x.shape[-2:]))
    cutoff = torch.maximum(least, rtol * values.abs().amax(-1)).unsqueeze(-1)
    return vh.mH * torch.where(values.abs() > cutoff, 1 / values, 0).unsqueeze(-2) @ u.mH


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    result = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


def _embedding_bag(input: Tensor, weight: Tensor, **a: Any) -> Tensor:
    if a["max_norm"] or a["scale_grad_by_freq"] or a["padding_idx"] is not None:
        return F.embedding_bag(input, weight, **a)
    index, places = input.flatten(), torch.arange(input.numel(), device=input.device)
    starts = places[:: input.shape[1]] if input.ndim == 2 else a["offsets"]
    count = len(starts) - (a["include_last_offset"] and input.ndim == 1)
    bag = torch.bucketize(places, starts[:count].contiguous(), right=True) - 1
    rows = F.embedding(index, weight)
    if a["per_sample_weights"] is not None:
        rows = rows * a["per_sample_weights"].reshape(-1, 1)
    return rows.new_zeros(count, rows.shape[1]).scatter_reduce(
        0, bag[:, None].expand_as(rows), rows, a["mode"].replace("max", "amax"), include_self=False
    )


def _unfused(recurrent: Any, *args: Any) -> Any:
    """Without oneDNN and cuDNN, torch runs a recurrent layer one op at a time."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as undo:
        for backend in backends:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        return recurrent(*args)


# By the name of an aten op.
OPS: dict[str, Callable[..., Any]] = {
    "logcumsumexp": _logcumsumexp,
    "linalg_vector_norm": _norm,
    "var": partial(_variance, root=False, mean=False),
    "std": partial(_variance, root=True, mean=False),
    "var_mean": partial(_variance, root=False, mean=True),
    "std_mean": partial(_variance, root=True, mean=True),
    "_cdist_forward": _cdist,
    "_cdist_backward": _cdist_backward,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantize,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantize,
    "addbmm": _addbmm,
    "linalg_pinv": _pinv,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
}
# These are replaced above autograd, which then supplies their backward pass.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.bilinear: _bilinear,
    torch._weight_norm: _weight_norm,
    F.embedding_bag: _embedding_bag,
    **{f: partial(_unfused, f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
