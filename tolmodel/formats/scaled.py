"""Formats whose codes share a scale: scaled fp8, the OCP MX formats and NVFP4."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tolmodel.formats.catalogue import as_format, e8m0, fp32
from tolmodel.formats.format import Array, Format, Rounding

_E4M3 = as_format("e4m3")
_POWERS = ("floor", "even", "rceil", "ceil")


@dataclass(frozen=True, repr=False)
class Scaled(Format):
    """Codes in `element`, times a scale for each `block` of a row, times an outer scale.

    `block` is 0 without block scales. `scaling` is what shares the outer scale: "tensor", "row" or
    "none". `rules` are the ways to choose a scale that are covered. Seen as a plain format, this
    has the precision of its codes and the range of float32.
    """

    element: Format
    block: int = 0
    scaling: str = "none"
    rules: tuple[str, ...] = ("amax",)

    @classmethod
    def of(cls, element: Format, name: str = "", **fields: Any) -> "Scaled":
        top = (2 - element.eps) * 2.0**127
        return cls(
            name or element.name, element.precision, fp32.min_exponent, top, element, **fields
        )

    @property
    def is_mx(self) -> bool:
        return self.block > 0 and self.rules[0] in _POWERS

    @property
    def known_rules(self) -> tuple[str, ...]:
        if self.block:
            return _POWERS if self.is_mx else ("clamped", "subnormal")
        return ("amax", "rceil") if self.scaling != "none" else ()

    @property
    def has_float_scale(self) -> bool:
        """Whether a code times its scale needs more bits than the code has."""
        return not self.is_mx and bool(self.known_rules)

    def each_rule(self) -> list["Scaled"]:
        return [replace(self, rules=(rule,)) for rule in self.rules]

    def scale(self, largest: Any, outer: Any = 0.0) -> Array:
        """The whole scale under the first rule, from the largest magnitudes that share it.

        `largest` is that of the block, and `outer` that of the row or the tensor.
        """
        rule, top = self.rules[0], self.element.max
        if self.block and not self.is_mx:
            unit = np.maximum(outer, e8m0.smallest_normal) / (top * _E4M3.max)
            unit = 1.0 if self.scaling == "none" else unit
            least = _E4M3.smallest_normal if rule == "clamped" else _E4M3.smallest_subnormal
            return unit * _E4M3.round(np.clip(largest / (top * unit), least, _E4M3.max))
        if not self.known_rules:
            return np.ones_like(largest)
        largest = np.maximum(largest if self.block else outer, 1e-300)
        if rule == "amax":
            return largest / top
        if rule == "rceil":
            return e8m0.spacing(np.nextafter(2 * largest / top, 0))
        if rule == "ceil":
            largest = np.nextafter(2 * largest, 0)
        elif rule == "even":
            largest = largest + e8m0.spacing(largest) * self.unit_roundoff
        return e8m0.spacing(largest / e8m0.spacing(top))

    def outer(self, x: Array) -> Any:
        """The largest magnitude that each row's outer scale is taken from."""
        return np.abs(x).max(axis=-1 if self.scaling == "row" else None, keepdims=True, initial=0)

    def scales(self, x: Array, outer: Any = None, nudge: float = 1.0) -> Array:
        """The scale of each value. Blocks run along the last axis, and the last may be short."""
        outer = self.outer(x) if outer is None else outer
        if not self.block:
            return self.scale(outer * nudge, outer * nudge)
        starts = np.arange(0, x.shape[-1], self.block)
        largest = np.maximum.reduceat(np.abs(x), starts, axis=-1) * nudge
        return np.repeat(self.scale(largest, outer), self.block, axis=-1)[..., : x.shape[-1]]

    def codes(self, x: Array, scales: Any, rounding: Rounding = "nearest") -> Array:
        """x over its scales, rounded to the element format and saturated."""
        return self.element.round(
            np.clip(x / scales, -self.element.max, self.element.max), rounding
        )

    def quantize(self, x: Array, outer: Any = None) -> Array:
        """x as it reads back, in exact arithmetic. Codes saturate."""
        scales = self.scales(x, outer)
        return self.codes(x, scales) * scales


def _mx(name: str, element: str) -> Scaled:
    # "ceil" never uses the top binade of the codes, and is covered only when it is named.
    return Scaled.of(as_format(element), name, block=32, rules=_POWERS[:3])


BLOCK_FORMATS = {
    fmt.name: fmt
    for fmt in (
        _mx("mxfp8", "e4m3"),
        _mx("mxfp8_e5m2", "e5m2"),
        _mx("mxfp6_e2m3", "e2m3"),
        _mx("mxfp6_e3m2", "e3m2"),
        _mx("mxfp4", "e2m1"),
        Scaled.of(
            as_format("e2m1"), "nvfp4", block=16, scaling="tensor", rules=("clamped", "subnormal")
        ),
    )
}
BLOCK_FORMATS |= {"mxfp8_e4m3": BLOCK_FORMATS["mxfp8"], "mxfp4_e2m1": BLOCK_FORMATS["mxfp4"]}


def as_scaled(fmt: Format) -> Scaled:
    """A plain format is one whose scale is always 1."""
    return fmt if isinstance(fmt, Scaled) else Scaled.of(fmt)
