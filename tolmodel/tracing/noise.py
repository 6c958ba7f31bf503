"""The random errors of one simulated run. They never touch torch's generators."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.formats import Format, fp64

# Temporaries of this many float64 values stay in a CPU's cache. A GPU wants more work per launch.
_PIECE, _GPU_PIECE = 2**15, 2**22
_EXPONENT_BITS = 0x7FF << 52
# float64 cannot carry its own rounding errors, so they are simulated this much larger.
FLOAT64_GAIN = 2.0**12


def gain(fmt: Format) -> float:
    return FLOAT64_GAIN if fmt == fp64 else 1.0


def unit(fmt: Format) -> float:
    """The unit roundoff, as it is simulated."""
    return fmt.unit_roundoff * gain(fmt)


class Noise:
    """Errors `amplitude` times their real size; the opposite amplitude mirrors them."""

    def __init__(self, seed: int, amplitude: float = 1.0) -> None:
        self._rng, self._amplitude = np.random.default_rng(seed), amplitude

    def round(self, x: Tensor, fmt: Format, ulps: float = 1.0, below: float = 1e300) -> None:
        """Move each value by an error uniform over `ulps` steps of `fmt`, taken at most at `below`.

        The error is a hash of the value, so equal values err alike, as they do when rounded.
        """
        key = int(self._rng.integers(2**62)) * 2 + 1
        scale = self._amplitude * ulps * fmt.eps * gain(fmt) / 2**64
        for (piece,) in pieces(torch.view_as_real(x) if x.is_complex() else x):
            bits = piece.view(torch.int64)
            binade = (bits & _EXPONENT_BITS).view(torch.float64).clamp_(fmt.smallest_normal, below)
            piece.addcmul_(binade, (bits * key).double(), value=scale)

    def add(self, x: Tensor, deviation: Callable[..., Tensor] | Tensor, *operands: Tensor) -> None:
        """Add normal errors. A function gives their deviations from pieces of x and `operands`."""
        if isinstance(deviation, Tensor):
            return self.add(x, lambda _, given: given, deviation)
        for piece, *others in pieces(x, *operands):
            size = deviation(piece, *others).nan_to_num(0, 0, 0)
            for part in (piece.real, piece.imag) if piece.is_complex() else (piece,):
                part.addcmul_(size, self.normal(part))

    def normal(self, like: Tensor) -> Tensor:
        pool, count = _pool(like.device), like.numel()
        if count > len(pool) // 8:
            pool = pool.repeat(count // len(pool) + 2)
        start = int(self._rng.integers(len(pool) - count))
        return pool[start : start + count].view(like.shape) * self._amplitude

    def bias(self) -> float:
        """The factor for an error of known size that every element shares.

        It ends up in a deviation, and no pair stops short of two of those: so it is a half.
        """
        return math.copysign(0.5, self._rng.random() - 0.5) * self._amplitude


@cache
def _pool(device: torch.device) -> Tensor:
    """Drawing afresh would cost more than most ops do."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(2**19)).to(device)


def pieces(*tensors: Tensor, whole: Sequence[int] = ()) -> Iterator[Sequence[Any]]:
    """Matching small parts of tensors that broadcast to the first, uncut along the axes `whole`."""
    first = tensors[0]
    limit = _PIECE if first.is_cpu else _GPU_PIECE
    axes = first.numel() > limit and [
        i for i, n in enumerate(first.shape) if n > 1 and i not in whole
    ]
    if not axes:
        yield tensors
        return
    axis = max(axes, key=first.stride)
    step = max(limit * first.shape[axis] // first.numel(), 1)
    back, count = axis - first.ndim, -(-first.shape[axis] // step)
    cut = [
        x.split(step, back) if x.ndim >= -back and x.shape[back] > 1 else [x] * count
        for x in tensors
    ]
    for parts in zip(*cut, strict=True):
        yield from pieces(*parts, whole=whole)
