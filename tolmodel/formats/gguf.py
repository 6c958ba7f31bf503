"""GGUF's formats of 32 integer codes with a float16 scale, as the gguf package quantises them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tolmodel.formats.catalogue import fp16, fp32
from tolmodel.formats.format import Array
from tolmodel.formats.scaled import Integers, Scaled

_BLOCK = 32


@dataclass(frozen=True, repr=False)
class Gguf(Scaled):
    """Codes are chosen with the scale and the offset in float32; those are then stored in float16.

    The rule "amax" makes the largest magnitude the largest code. "extreme" makes that value, with
    its sign, the most negative code. "min_max" spreads codes from 0 up over the block's range.
    """

    @property
    def known_rules(self) -> tuple[str, ...]:
        return self.rules

    @property
    def code_range(self) -> tuple[float, float]:
        top = self.element.max
        ranges = {"amax": (-top, top), "extreme": (-top - 1, top), "min_max": (0, 2 * top + 1)}
        return ranges[self.rules[0]]

    def grid(self, low: Any, high: Any, upper: Any = None) -> tuple[Any, Any]:
        """The unrounded scale and offset of a block whose values run from `low` to `high`.

        `upper` is whether `high` counts as the larger in magnitude.
        """
        first, last = self.code_range
        if self.rules == ("min_max",):
            return (high - low) / last, low
        extreme = np.where(high >= -low if upper is None else upper, high, low)
        scale = np.abs(extreme) / last if self.rules == ("amax",) else extreme / first
        return scale, np.zeros_like(scale)

    def parts(self, x: Array, outer: Any = None) -> tuple[Array, Array, Any]:
        """In ggml's own float32 arithmetic, which decides the ties."""
        narrow = x.astype(np.float32)
        scales, offsets = (_each_value(one, x) for one in self.grid(*_ends(narrow)))
        with np.errstate(divide="ignore", over="ignore"):
            inverse = 1 / scales
        steps = (narrow - offsets) * np.where(np.isfinite(inverse), inverse, 0)
        if self.rules == ("amax",):
            codes = np.sign(steps) * np.floor(np.abs(steps, dtype=np.float64) + 0.5)
        else:
            first = self.code_range[0]
            codes = np.floor(steps + np.float32(0.5 - first)).astype(np.float64) + first
        return self._stored(codes, scales, offsets)

    def nearby_parts(
        self, x: Array, outer: Any, jitter: float
    ) -> Iterator[tuple[Array, Array, Any]]:
        low, high, upper = _ends(x)
        reach = jitter * np.maximum(high, -low)
        # Where the two ends are equally large, either may set the scale's sign.
        tied = (np.abs(high + low) <= reach) & (self.rules == ("extreme",))
        for choice in (upper, upper ^ tied)[: 1 + bool(tied.any())]:
            scale, offset = self.grid(low, high, choice)
            slack = reach / np.abs(self.code_range).max()
            step = _each_value(np.where(scale == 0, np.inf, scale), x)
            steps = (x - _each_value(offset, x)) / step
            moved = (_each_value(2 * reach, x) if self.rules == ("min_max",) else jitter * x) / step
            stored = list(product((-1, 1), (-1, 1) if self.rules == ("min_max",) else (0,)))
            for way, (up, right) in product((-1, 1), stored):
                scales, offsets = scale + up * slack, offset * (1 + right * jitter)
                codes = np.rint(steps + way * moved)
                yield self._stored(codes, _each_value(scales, x), _each_value(offsets, x))

    def _stored(self, codes: Array, scales: Any, offsets: Any) -> tuple[Array, Array, Array]:
        scales, offsets = (fp16.round(np.clip(x, -fp16.max, fp16.max)) for x in (scales, offsets))
        return np.clip(codes, *self.code_range), scales, offsets

    def lowest(self, x: Array) -> Array:
        """For each value, what its block's stored code 0 reads back as. q8_0's codes are signed."""
        _, scales, offsets = self.parts(x)
        return (self.code_range[0] * scales + offsets) * (self.rules != ("amax",))


def _ends(x: Any) -> tuple[Any, Any, Any]:
    """Each block's least and greatest value, and whether the first largest magnitude is its top."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK)]
    blocks = np.pad(x, padding, "edge").reshape(*x.shape[:-1], -1, _BLOCK)
    first = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), -1)
    return blocks.min(axis=-1), blocks.max(axis=-1), first[..., 0] >= 0


def _each_value(of_blocks: Any, x: Array) -> Any:
    return np.repeat(of_blocks, _BLOCK, axis=-1)[..., : x.shape[-1]]


def _gguf(name: str, bits: int, rule: str) -> Gguf:
    element = Integers.of(bits)
    # Beyond this the scale or the offset may overflow float16.
    top = fp16.max * {"amax": element.max, "extreme": element.max + 1, "min_max": 1}[rule]
    return Gguf(name, element.precision, fp32.min_exponent, top, element, _BLOCK, rules=(rule,))


GGUF_FORMATS = {
    fmt.name: fmt
    for fmt in (
        _gguf("q8_0", 8, "amax"),
        _gguf("q4_0", 4, "extreme"),
        _gguf("q5_0", 5, "extreme"),
        _gguf("q4_1", 4, "min_max"),
        _gguf("q5_1", 5, "min_max"),
    )
}
