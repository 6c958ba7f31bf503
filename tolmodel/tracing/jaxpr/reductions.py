"""The primitives that combine values along axes or over windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.platforms.libraries import XLA_SUM_RUN
from tolmodel.tracing.arrays import as_tensor
from tolmodel.tracing.jaxpr.indexing import Shape, pad
from tolmodel.tracing.jaxpr.pointwise import Row


def _rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with those axes made into one, the last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return x.permute([*kept, *axes]).reshape([*(x.shape[axis] for axis in kept), length])


def _add_into(rows: Tensor, sums: Any) -> Tensor:
    """Add each term, in the rows' own format, to the sum whose number `sums` gives."""
    blank = rows.new_zeros([*rows.shape[:-1], int(sums.max()) + 1])
    return blank.index_add(rows.ndim - 1, as_tensor(sums), rows)


def add_rows(rows: Tensor) -> Tensor:
    """The sums along the last axis. XLA keeps a running sum of 16-bit terms in those 16 bits."""
    if not (rows.is_floating_point() and rows.itemsize < 4 and rows.numel()):
        return rows.sum(-1)
    return _add_into(rows, np.zeros(rows.shape[-1], np.int64)).squeeze(-1)


def _sum(x: Tensor, *, axes: Shape, **_: Any) -> Tensor:
    if not axes:
        return x
    if not (x.is_floating_point() and x.itemsize < 4 and x.numel()):
        return x.sum(axes)
    rows, sizes = _rows(x, axes), [x.shape[axis] for axis in axes]
    while max(sizes) > XLA_SUM_RUN:
        blocks = np.indices(sizes).reshape(len(sizes), -1) // XLA_SUM_RUN
        sizes = [-(-size // XLA_SUM_RUN) for size in sizes]
        rows = _add_into(rows, np.ravel_multi_index(tuple(blocks), sizes))
    return add_rows(rows)


def _along_rows(function: Row) -> Row:
    return lambda x, *, axes, **_: function(_rows(x, axes), -1)


def _arg(function: Row) -> Row:
    return lambda x, *, axes, **_: function(x.byte() if x.dtype == torch.bool else x, axes[0])


def _cumulative(function: Row) -> Row:
    def row(x: Tensor, *, axis: int, reverse: bool, **_: Any) -> Tensor:
        return function(x.flip(axis), axis).flip(axis) if reverse else function(x, axis)

    return row


def _running(better: Row, x: Tensor, axis: int) -> Tensor:
    """A running extreme, by doubling: torch's own also decides on indices, and so jumps."""
    length, step = x.shape[axis], 1
    while step < length:
        later = better(x.narrow(axis, step, length - step), x.narrow(axis, 0, length - step))
        x, step = torch.cat([x.narrow(axis, 0, step), later], axis), 2 * step
    return x


def _windows(x: Tensor, fill: float, window: dict[str, Any]) -> Tensor:
    """The values in each window, along a new last axis."""
    ones = [1] * x.ndim
    between = window.get("base_dilation", ones)
    config = [(*ends, gap - 1) for ends, gap in zip(window["padding"], between, strict=True)]
    x = pad(x, x.new_full((), fill), padding_config=config)
    sizes, gaps = window["window_dimensions"], window.get("window_dilation", ones)
    for axis, stride in enumerate(window["window_strides"]):
        x = x.unfold(axis, (sizes[axis] - 1) * gaps[axis] + 1, stride)[..., :: gaps[axis]]
    return x.flatten(len(ones))


def _worst(x: Tensor, largest: bool) -> float:
    if x.is_floating_point():
        return -math.inf if largest else math.inf
    return torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max


def _window_extreme(largest: bool, x: Tensor, **window: Any) -> Tensor:
    values = _windows(x, _worst(x, largest), window)
    return values.amax(-1) if largest else values.amin(-1)


def _chosen(x: Tensor, window: dict[str, Any]) -> Tensor:
    """A mask of the first extreme in each window."""
    largest = window["select_prim"].name == "ge"
    values = _windows(x, _worst(x, largest), window)
    best = values == (values.amax(-1, keepdim=True) if largest else values.amin(-1, keepdim=True))
    return best & (best.cumsum(-1) == 1)


def _select_and_scatter_add(source: Tensor, x: Tensor, **window: Any) -> Tensor:
    places = _windows(as_tensor(np.arange(x.numel()).reshape(x.shape)), 0, window)
    chosen = (places * _chosen(x, window)).sum(-1).reshape(-1)
    return x.new_zeros(x.numel()).index_add(0, chosen, source.reshape(-1)).view(x.shape)


def _select_and_gather_add(tangents: Tensor, x: Tensor, **window: Any) -> Tensor:
    return _windows(tangents, 0, window).masked_fill(~_chosen(x, window), -math.inf).amax(-1)


ROWS: dict[str, Row] = {
    "reduce_sum": _sum,
    "reduce_prod": _along_rows(torch.prod),
    "reduce_max": _along_rows(torch.amax),
    "reduce_min": _along_rows(torch.amin),
    "reduce_and": _along_rows(torch.all),
    "reduce_or": _along_rows(torch.any),
    "argmax": _arg(torch.argmax),
    "argmin": _arg(torch.argmin),
    "cumsum": _cumulative(torch.cumsum),
    "cumprod": _cumulative(torch.cumprod),
    "cumlogsumexp": _cumulative(torch.logcumsumexp),
    "cummax": _cumulative(partial(_running, torch.maximum)),
    "cummin": _cumulative(partial(_running, torch.minimum)),
    "reduce_window_sum": lambda x, **window: add_rows(_windows(x, 0, window)),
    "reduce_window_max": partial(_window_extreme, True),
    "reduce_window_min": partial(_window_extreme, False),
    "select_and_scatter_add": _select_and_scatter_add,
    "select_and_gather_add": _select_and_gather_add,
}
