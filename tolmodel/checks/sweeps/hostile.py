"""What a sweep does to one tensor or JAX array. The lines that reproduce a failure call these.

None of them draws random numbers, or writes to its argument. A row is the last axis.
"""

import math
import random
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.checks.kernels import fences
from tolmodel.tracing.arrays import as_array, as_tensor
from tolmodel.tracing.record import isolation

# The poison on each side of a view, in elements: a common block, so one that lacks its mask reaches
# it. As a multiple of 64 it keeps the alignment.
_MARGIN = 128


def draw(make: Callable[..., Any], seed: int, /, **sizes: Any) -> Any:
    """What `make` returns with the global generators seeded. They are then restored."""
    with isolation.isolated(()):
        seeded = {x: torch.Generator(x).manual_seed(seed) for x in isolation.random_states()}
        isolation.set_random_states({x: rng.get_state() for x, rng in seeded.items()})
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        made = make(**sizes)
    if made is None:
        raise TypeError("make must return the kernel's arguments; it returned None")
    return list(made) if isinstance(made, tuple | list) else made if type(made) is dict else [made]


def tensor_of(x: Any) -> Tensor:
    return x.detach() if isinstance(x, Tensor) else as_tensor(x)


def wide_values(x: Any) -> Tensor:
    """A real copy in at least float32."""
    x = tensor_of(x).resolve_conj()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.to(torch.float64 if x.itemsize == 8 else torch.float32, copy=True)


def typical(x: Any) -> float:
    """The power of two that is nearest to the RMS of its finite values."""
    size = float(wide_values(x).nan_to_num(0, 0, 0).cpu().double().square().mean().sqrt())
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


def _like(x: Any, values: Tensor) -> Any:
    """In the dtype, library and layout of `x`."""
    old = tensor_of(x)
    values = torch.view_as_complex(values.contiguous()) if old.is_complex() else values
    new = torch.empty_like(old).copy_(values)
    if isinstance(x, Tensor):
        return new.requires_grad_(x.requires_grad)
    if isinstance(x, np.ndarray):
        return as_array(new, "numpy")
    import jax

    return jax.device_put(as_array(new, "jax"), x.sharding if x.committed else None)


def _on_rows(change: Callable[..., Any]) -> Callable[..., Any]:
    """`change` writes to a matrix of the values. Finite ones stay finite; the others stay."""

    @wraps(change)
    def changed(x: Any, *amount: float) -> Any:
        old, limits = wide_values(x), torch.finfo(tensor_of(x).dtype)
        rows = old.reshape(-1, old.shape[-1] if old.ndim else 1).nan_to_num(0, 0, 0)
        change(rows, *amount)
        new = rows.clamp_(limits.min, limits.max).view(old.shape)
        return _like(x, new.where(old.isfinite(), old))

    return changed


def _lines(rows: Tensor) -> Tensor:
    """In a single row, each element stands for a row."""
    return rows if len(rows) > 1 else rows.T


@_on_rows
def scaled(rows: Tensor, by: float) -> None:
    rows.mul_(by)


@_on_rows
def shifted(rows: Tensor, by: float) -> None:
    rows.add_(by)


@_on_rows
def positive(rows: Tensor) -> None:
    rows.abs_()


@_on_rows
def negative(rows: Tensor) -> None:
    rows.abs_().neg_()


@_on_rows
def uneven_rows(rows: Tensor, by: float) -> None:
    _lines(rows)[1::3] *= by
    _lines(rows)[2::3] /= by


@_on_rows
def outliers(rows: Tensor, size: float) -> None:
    """One in every other row. The first comes last, when a running maximum has long been set."""
    for start, sign, column in ((0, 1, -1), (2, -1, rows.shape[1] // 2), (4, 1, 0)):
        rows[start::6, column] = sign * size


@_on_rows
def zero_rows(rows: Tensor) -> None:
    _lines(rows)[::3] = 0


@_on_rows
def zeros(rows: Tensor) -> None:
    rows.zero_()


@_on_rows
def constant_rows(rows: Tensor) -> None:
    rows[::2] = rows[::2, :1].clone()


@_on_rows
def tied(rows: Tensor) -> None:
    """Five values, so that the largest is shared too."""
    step = typical(rows)
    rows.div_(step).round_().clamp_(-2, 2).mul_(step)


def subnormal(x: Any) -> Any:
    return _tiny_rows(x, torch.finfo(tensor_of(x).dtype).smallest_normal / 4 / typical(x))


@_on_rows
def _tiny_rows(rows: Tensor, by: float) -> None:
    _lines(rows)[::2] *= by


def with_element(x: Any, value: float | str, row: int, column: int) -> Any:
    values = wide_values(x).contiguous()
    values.view(-1, values.shape[-1] if values.ndim else 1)[row, column] = float(value)
    return _like(x, values)


def mask(shape: tuple[int, ...], places: list[int]) -> Tensor:
    """True at these flat places."""
    flat = torch.zeros(math.prod(shape), dtype=torch.bool, device="cpu")
    flat[places] = True
    return flat.view(shape)


def _laid_out(x: Tensor, strides: list[int], offset: int = 0) -> Tensor:
    """The same values amid poison, in memory that a kernel which ignores strides stays inside."""
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, strides, strict=True))
    memory = x.new_zeros(max(span, x.numel()) + offset + 2 * _MARGIN)
    # An integer may be an index, which poison would send out of the process's memory.
    if x.is_floating_point() or x.is_complex():
        fences.poison(memory)
    view = memory.as_strided(x.shape, strides, _MARGIN + offset)
    first = tuple(slice(None if step else 1) for step in strides)
    view[first] = x.detach()[first]
    return view.detach().requires_grad_(x.requires_grad)


def _strides(shape: Any) -> list[int]:
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


def transposed(x: Tensor, axis: int = -1) -> Tensor:
    """In memory, that axis changes places with the one before it."""
    axis = max(axis % x.ndim, 1)
    strides = _strides(x.transpose(axis - 1, axis).shape)
    strides[axis - 1], strides[axis] = strides[axis], strides[axis - 1]
    return _laid_out(x, strides)


def sliced(x: Tensor) -> Tensor:
    """The first part of each axis of a larger tensor. Rows keep their alignment."""
    return _laid_out(x, _strides([*(n + 1 for n in x.shape[:-1]), x.shape[-1] + 16]))


def strided(x: Tensor) -> Tensor:
    return _laid_out(x, [2 * step for step in _strides(x.shape)])


def offset(x: Tensor) -> Tensor:
    return _laid_out(x, _strides(x.shape), 1)


def broadcast(x: Tensor) -> Tensor:
    """The first slice along the first axis that has several, repeated with a stride of 0."""
    strides = _strides(x.shape)
    strides[next((i for i, n in enumerate(x.shape) if n > 1), 0)] = 0
    return _laid_out(x, strides)
