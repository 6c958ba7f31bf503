"""A kernel as a nest of chains. A tree is a nest of chains of two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked, Order
from tolmodel.formats import Format, Rounding, fp32
from tolmodel.platforms.hardware import tensor_cores
from tolmodel.platforms.units import PROMOTION_INTERVAL, TensorCore

# A level with more groups than this is averaged over them; otherwise each group is followed.
MOST_GROUPS = 16
# A level's partial sums are followed at about this many places.
_PLACES = 32
# The most products that a matrix unit adds at once.
_WIDEST = 32


@dataclass(frozen=True)
class Level:
    """Each group of `span` terms adds up its parts of `part` terms, one after another.

    The parts arrive in `source` (None for the terms themselves). A level whose `part` equals its
    `span` adds nothing, and only stores each sum in `format`. `unordered` stands for every order,
    and `any_length` for every shorter sum.
    """

    span: int
    part: int
    format: Format
    rounding: Rounding = "nearest"
    source: Format | None = None
    core: TensorCore | None = None
    unordered: bool = False
    any_length: bool = False

    @property
    def biases_cancel(self) -> bool:
        """Another order meets them with other weights, and a shorter sum meets only some."""
        return not (self.unordered or self.any_length)

    @property
    def stores(self) -> bool:
        return self.span == self.part and self.core is None

    def places(self, start: int, end: int, groups: int) -> list[int]:
        """Where to look at one group's running sum: after every part, or at even intervals."""
        most = max(_PLACES // groups, 4)
        # Long sums are looked at after whole instructions, so that every unit shares the places.
        long = end - start >= _WIDEST * most and not _WIDEST % self.part
        grain = _WIDEST if long else self.part
        parts = math.ceil((end - start) / grain)
        steps = min(parts, most)
        return [min(start + grain * (parts * i // steps), end) for i in range(steps + 1)]


Plan = tuple[Level, ...]
Group = tuple[int, int]


def plans(kernel: Kernel, n: int, operands: Format | None = None) -> list[Plan]:
    """Every way that the kernel may add n terms, innermost level first.

    `operands` is the format that a matrix unit would multiply, and None for a plain sum.
    """
    return [_plan(kernel, n, core) for core in _units(kernel, operands)]


def groups_by_level(plan: Plan, n: int) -> Iterator[tuple[Level, list[Group] | None, int]]:
    """Each level from the outermost in, with its groups (None when many) and its roundings."""
    groups: list[Group] | None = [(0, n)]
    counts = {n: 1}
    for level in reversed(plan):
        parts: dict[int, int] = {}
        for length, count in counts.items():
            for size, many in ((level.part, length // level.part), (length % level.part, 1)):
                if size and many:
                    parts[size] = parts.get(size, 0) + many * count
        free = 0 if level.stores or level.core else sum(counts.values())
        yield level, groups, sum(parts.values()) - free
        counts = parts
        if groups is None or sum(parts.values()) > MOST_GROUPS:
            groups = None
        else:
            step = level.part
            groups = [
                (i, min(i + step, end)) for start, end in groups for i in range(start, end, step)
            ]


def _units(kernel: Kernel, operands: Format | None) -> list[TensorCore | None]:
    """The arithmetic units to cover. None is ordinary arithmetic."""
    if operands is None or kernel.accum_dtype.precision > fp32.precision:
        return [None]
    cores = tensor_cores(kernel.hardware, operands)
    if not kernel.device.like:
        # Another accumulator than a matrix unit's usual one may as well belong to a plain loop.
        usual = (kernel.accum_dtype, kernel.accum_rounding) == (fp32, "nearest")
        return [*cores] if usual and cores else [None, *cores]
    # A unit that rounds to nearest errs less than a plain loop. Of the others, one that is no
    # wider and keeps no more bits errs at least as much: only the worst need to be followed.
    worst: list[TensorCore] = []
    for core in sorted(cores, key=lambda core: (core.fraction_bits, core.width)):
        if core.rounding == "truncate" and all(core.width < other.width for other in worst):
            worst.append(core)
    return [None, *worst]


def _plan(kernel: Kernel, n: int, core: TensorCore | None) -> Plan:
    accum, run = kernel.accum_dtype, math.ceil(n / kernel.split_k)
    adding = Level(run, 1, accum, kernel.accum_rounding)
    if core is None:
        levels = _ordered(adding, kernel.order)
    else:
        levels = _on_matrix_unit(adding, kernel, core)
    if kernel.split_k > 1:
        stored = kernel.partials
        if not stored.holds(accum):
            levels.append(Level(run, run, stored, source=accum))
        if not kernel.reduce_dtype.holds(stored):
            levels.append(Level(run, run, kernel.reduce_dtype, source=stored))
            stored = kernel.reduce_dtype
        across = Level(n, run, kernel.reduce_dtype, kernel.accum_rounding, stored)
        levels += _ordered(
            across, "sequential" if isinstance(kernel.order, Blocked) else kernel.order
        )
    return tuple(levels)


def _ordered(whole: Level, order: Order) -> list[Level]:
    """One level of additions, nested as the order says."""
    spans = [whole.part]
    if order == "tree" or (isinstance(order, Blocked) and order.nested):
        run = order.size if isinstance(order, Blocked) else 2
        while run * spans[-1] < whole.span:
            spans.append(run * spans[-1])
    elif isinstance(order, Blocked):
        spans.append(min(order.size, whole.span))
    spans = sorted({*spans, whole.span})
    # A sequence has the longest partial sums of any order, so it stands for all of them.
    return [
        replace(
            whole,
            span=span,
            part=part,
            source=whole.source if part == whole.part else whole.format,
            unordered=order == "any",
        )
        for part, span in pairwise(spans)
    ]


def _on_matrix_unit(whole: Level, kernel: Kernel, core: TensorCore) -> list[Level]:
    span = min(kernel.order.size, whole.span) if isinstance(kernel.order, Blocked) else whole.span
    if core.stored != fp32 and not kernel.fast_accum:
        span = min(span, PROMOTION_INTERVAL)
    stored, rounding = core.stored, core.rounding
    if not whole.format.holds(fp32):
        stored, rounding = whole.format, whole.rounding
    unordered = kernel.order == "any"
    inner = [Level(span, core.width, stored, rounding, core=core, unordered=unordered)]
    if core.design == "pairs":
        step = min(core.width, span)
        inner = _ordered(Level(step, 1, fp32), "tree")
        inner += [Level(span, step, stored, source=fp32, unordered=unordered)] * (step < span)
    outer = replace(whole, part=span, source=stored, unordered=unordered)
    return [*inner, outer] if span < whole.span else inner
