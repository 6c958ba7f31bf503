"""Convolutions, as one matrix product for each group: patches against filters."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tolmodel.empirical.families.matmul import Grid, Indices, Matmul
from tolmodel.empirical.families.products import Product
from tolmodel.empirical.family import Batch, Callback, Runner, rounded, sample
from tolmodel.ops.conv import Window

# Drawn images give this many outputs along each axis, and more where they are padded.
_SIDE = 2


class Conv(Matmul):
    ops = ("conv",)

    @property
    def window(self) -> tuple[int, ...]:
        return self.problem["kernel_size"]

    @cached_property
    def _moves(self) -> Window:
        return Window(dict(self.problem.parameters))

    def _shape(self, image: Sequence[int], filters: int) -> tuple[int, ...]:
        """(images, filters, *sides), whether or not the input has a batch axis."""
        axes = len(self.window)
        return math.prod(image[: -axes - 1]), filters, *self._moves.places(tuple(image[-axes:]))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self._shape(self.arrays[0].shape, len(self.arrays[1]))

    @property
    def grid(self) -> Grid:
        groups = self.problem["groups"]
        if not self.problem.has_tensors:
            return groups, self.problem.numel, self.problem.numel
        images, filters, *sides = self.result_shape
        return groups, images * math.prod(sides), filters // groups

    @property
    def granule(self) -> int:
        return 1 if self.problem.has_tensors else self.problem["groups"]

    def tile(self, elements: int) -> Grid:
        if self.problem.has_tensors:
            return super().tile(elements)
        return self.granule, *super().tile(-(-elements // self.granule))[1:]

    def values(self, elements: int) -> int:
        """Patches are held beside the images, and beside the indices that cut them."""
        return 2 * super().values(elements)

    def draw_tile(self, tile: Grid, rng: Generator) -> Batch:
        groups, rows, columns = tile
        channels = self.problem["in_channels"]
        sides = (_SIDE - 1) * np.array(self._moves.stride) + self._moves.extent
        patches = math.prod(self._shape((channels, *sides), 1))
        shapes = [
            (-(-rows // patches), channels, *sides),
            (groups * columns, channels // groups, *self.window),
            (groups * columns,),
        ]
        arrays = [sample(*each, rng) for each in zip(self.inputs, shapes, strict=False)]
        chosen = np.sort(rng.choice(len(arrays[0]) * patches, rows, replace=False))
        batch = self.cut(arrays, np.arange(groups), chosen, np.arange(columns))
        return replace(batch, source=tuple(arrays))

    def cut(
        self, arrays: Sequence[NDArray[Any]], matrices: Indices, rows: Indices, columns: Indices
    ) -> Batch:
        image, weight, *bias = arrays
        shape = self._shape(image.shape, len(weight))
        image = image.reshape(shape[0], *image.shape[-len(self.window) - 1 :])
        number, *place = np.unravel_index(rows, (shape[0], *shape[2:]))
        # Indices of shape (groups, rows, k), some of which fall in the padding.
        channel, *offsets = np.unravel_index(np.arange(self.length), weight.shape[1:])
        starts = np.array(place).T * self._moves.stride - np.array(self._moves.padding)[:, 0]
        spots = starts[:, None] + np.array(offsets).T * self._moves.dilation
        inside = np.clip(spots, 0, np.array(image.shape[2:]) - 1)
        channels = matrices[:, None, None] * weight.shape[1] + channel
        index = (number[:, None], channels, *np.moveaxis(inside, -1, 0))
        patches = image[index]
        patches = np.where((spots == inside).all(-1), patches.astype(np.float64), 0.0)

        filters = (matrices[:, None] * (len(weight) // self.problem["groups"]) + columns)[:, None]
        factors = [patches, weight[filters].reshape(len(matrices), len(columns), -1)]
        outputs = (number[:, None], filters, *(along[:, None] for along in place))
        positions = np.ravel_multi_index(outputs, shape).reshape(-1)
        return self.batch([*factors, *(x[filters] for x in bias)], positions)

    def product(self, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        """torch's conv on one image that holds the patches side by side."""
        groups, rows = a.shape[:2]
        image = a.reshape(groups, rows, -1, *self.window).movedim(1, 2).flatten(0, 1).flatten(1, 2)
        weight = b.flatten(0, 1).unflatten(1, (-1, *self.window))
        conv = getattr(torch, f"conv{len(self.window)}d")
        result = conv(
            image[None], weight, *(x.flatten() for x in bias), stride=self.window, groups=groups
        )
        return result.reshape(groups, -1, rows).mT

    def real_kernels(self) -> list[Runner]:
        """torch has no convolution whose result is wider than its operands."""
        return Product.real_kernels(self)

    def arguments(self, batch: Batch, kernel: Callback) -> tuple[list[torch.Tensor], Sequence[int]]:
        if self.problem.has_tensors:
            tensors = list(map(self.whole, self.inputs, self.formats))
        else:
            pairs = zip(batch.source, self.formats, strict=True)
            tensors = [self.device.tensor(rounded(x, fmt), fmt) for x, fmt in pairs]
        return tensors, self._shape(tensors[0].shape, len(tensors[1]))
