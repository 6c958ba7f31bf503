"""A recorded run: aten ops that read and write views of storages.

Views need no ops of their own, and a write through one is seen through all the others.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from tolmodel.describe.kernel import Kernel
from tolmodel.formats import Format, as_format, fp32

# The rules share this much room, 128 MiB in float64, for what does not change from run to run.
_KEPT_VALUES = 2**24


@dataclass(frozen=True)
class Rule:
    """How an op rounds.

    kind: "exact" moves or selects values; "pointwise" rounds each result; "mixing" also combines
        many inputs in each; "random" draws values, which are then held fixed.
    inner: adds the errors made before the last rounding. compute: stands in for the op itself.
    ulps, steps: errors of a pointwise op besides its last rounding: this many ULPs of the format
        that it computes in, and this many more roundings in the format of its result.
    exponent, divisor: the argument that a kernel may multiply by log2(e), or invert, first.
    jump: its result, or that of the argument `decides`, is discontinuous. A "hard" one is
        meant to be, while a "soft" one, such as a comparison, often selects between equal values.
    ambiguous: the kind of decision that `compute` makes (see ambiguity.py, or a "soft" jump), and
        the places of the results that hang on it.
    layer: its name in the platform's tables. factors: the arguments that a matrix unit reads.
    """

    kind: Literal["exact", "pointwise", "mixing", "random"]
    inner: Callable[..., None] | None = None
    compute: Callable[..., Any] | None = None
    ulps: float = 0.0
    steps: int = 0
    exponent: str | None = None
    divisor: str | None = None
    jump: Literal["hard", "soft"] | None = None
    decides: str | None = None
    ambiguous: tuple[str, tuple[int, ...]] = ("", ())
    layer: str = ""
    factors: tuple[str, ...] = ()


@dataclass(frozen=True)
class History:
    """What lies upstream of a value.

    `roundings` bounds how many reach one element, and `unit` is the coarsest one's unit roundoff.
    `is_factor` marks the result of an ambiguous op itself, and is not handed on.
    """

    roundings: float = 0
    unit: float = 0.0
    ops: frozenset[str] = frozenset()
    jumps: frozenset[tuple[str, str]] = frozenset()
    is_factor: bool = False

    def __add__(self, other: "History") -> "History":
        # The count bounds an error at sqrt(3 * count) deviations. Past 1000 that is 55, far beyond
        # any normal quantile in use, so the bound is dropped.
        count = self.roundings + other.roundings
        return History(
            count if count < 1000 else math.inf,
            max(self.unit, other.unit),
            self.ops if other.ops <= self.ops else self.ops | other.ops,
            self.jumps | other.jumps if other.jumps else self.jumps,
        )


@dataclass(frozen=True, slots=True)
class Flow:
    """How a value derives from the inputs, which says what else a kernel may do to get it."""

    # The narrowest format that it comes from; and the widest of the inputs that it only updates,
    # element by element, as an optimizer's step does its state.
    source: Format | None = None
    state: Format | None = None
    # How many additions in a row have built it up, how many of those in 16 bits, and the most
    # such anywhere upstream.
    chain: int = 0
    narrow_chain: int = 0
    longest: int = 0
    # The most parts in which a GPU's library may split a product upstream.
    parts: int = 1
    # The length of the latest product's sums.
    terms: int = 0
    # The most ops, and the most sums, that lie one after another; and whether any op is a
    # library function.
    depth: int = 0
    sums: int = 0
    functions: bool = False
    # Whether it was scaled by a number that `source` cannot hold.
    constants: bool = False
    # Whether a GPU's approximate tanh is allowed for, and whether the last op was a wide addition.
    approximate: bool = False
    added: bool = False
    # Whether it is mostly zeros, and whether it is simulated as rounded to `source`.
    padded: bool = False
    narrowed: bool = False


@dataclass(eq=False)
class Store:
    """A storage of `size` real numbers. `initial` holds them if no recorded op made them."""

    dtype: torch.dtype
    size: int
    device: torch.device
    initial: Tensor | None = None
    widened: Tensor | None = None
    history: History = History()
    # Whether its floats are whole numbers in every run, and the op that rounded them to those.
    whole: bool = False
    rounded_by: "Node | None" = None
    flow: Flow | None = None
    # That of each part which was written by itself, by its offset; under None, that of the rest.
    parts: dict[int | None, Flow] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class View:
    store: Store
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, x: Tensor, store: Store) -> "View":
        layout = tuple(x.shape), x.stride(), int(x.storage_offset())
        return cls(store, x.dtype, *layout, x.is_conj(), x.is_neg())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def format(self) -> Format | None:
        return format_of(self.dtype)


@dataclass
class Notes:
    """What is known of a node from the whole run, and what its rule has measured."""

    # Its rounding is an output's last, which the distribution treats exactly; `reused` if ops read
    # it too.
    last: set[int] = field(default_factory=set)
    reused: set[int] = field(default_factory=set)
    # A later product averages its errors, so that their own tail does not matter.
    averaged: bool = False
    # An addition reads its result. Where the later ops are not known, one may.
    added: bool = True
    # It is a cast that changes no value.
    moves: bool = False
    # How many values its rule may keep from run to run.
    room: int = 2**14
    result: tuple[torch.dtype, Any] | None = None
    kept: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    """One op. `label` names the op that the caller sees, of which this may be a part."""

    op: Any
    name: str
    label: str
    rule: Rule
    arguments: dict[str, Any]
    reads: list[View]
    writes: list[View]
    results: list[View | None]
    # The format that each result is rounded to; None where it is exact.
    formats: list[Format | None]
    # The format of the op's own narrow intermediates, and what its inputs have been through.
    narrow: Format
    before: History
    # The platform as it was set when the op ran, and the intermediates that it stores narrow.
    kernel: Kernel
    stored: tuple[str, ...] = ()
    # What a product's operands really are, where it stands in for one of narrower operands.
    operands: Format | None = None
    # What a kernel may do in its place: round these arguments to `narrow` first, store each step
    # of a softmax or of attention in it, and make the errors that these functions add.
    cuts: tuple[str, ...] = ()
    in_steps: bool = False
    # It may take either side of a tie, even among exact values.
    kink: bool = False
    allowances: tuple[Callable[..., None], ...] = ()
    notes: Notes = field(default_factory=Notes)
    # Stores that no later op needs.
    frees: list[Store] = field(default_factory=list)

    @cached_property
    def wide(self) -> Format:
        """The format that it computes in."""
        return widened(self.narrow)

    @cached_property
    def stays_wide(self) -> bool:
        """Whether its result keeps that format. A 16-bit one dwarfs small errors made inside."""
        return self.wide in self.formats


@cache
def format_of(dtype: torch.dtype) -> Format | None:
    return as_format(dtype.to_real()) if dtype.is_floating_point or dtype.is_complex else None


def widened(fmt: Format) -> Format:
    return fmt if fmt.precision > fp32.precision else fp32


@cache
def defaults(op: Any) -> dict[str, Any]:
    """Every argument of an op, in order, with its default or None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def leaves(value: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in nested lists; much quicker than a pytree."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [mapped(item, kind, function) for item in value]
    return value


def annotate(nodes: list[Node], outputs: list[View]) -> list[Node]:
    """The nodes that matter, with what only a walk backward can tell."""
    # For each store: whether it is an output, and whether exact ops or other ops read it later.
    uses: dict[Store, set[str]] = {}
    for output in outputs:
        # A complex number's parts lie on two grids, so their last roundings are simulated too.
        uses.setdefault(output.store, set()).add(
            "computed" if output.dtype.is_complex else "output"
        )
    needed = []
    for node in reversed(nodes):
        later = [uses.get(view.store, set()) if view else set() for view in node.results]
        if any(node.results) and not any(later):
            continue
        needed.append(node)
        touched = {view.store for view in (*node.reads, *node.results) if view}
        node.frees = [store for store in touched if store not in uses]
        for place, (view, use) in enumerate(zip(node.results, later, strict=True)):
            if view and use and use <= {"output", "moved"}:
                node.notes.last.add(place)
            elif view and "output" in use and "overwritten" not in use:
                node.notes.reused.add(place)
        every = set().union(*later)
        node.notes.averaged = "averaged" in every
        dtypes = {view.dtype for view in (*node.reads, *node.results) if view and view.format}
        node.notes.added = "added" in every
        alike = len(dtypes) == 1 or node.notes.moves
        moves = node.rule == Rule("exact") and alike and any(node.results)
        use = {"moved"} if moves and every <= {"output", "moved"} else {"computed"}
        if node.notes.averaged or node.name.endswith(("mm", "convolution")):
            use.add("averaged")
        if node.name in ("add", "sub", "rsub"):
            use.add("added")
        for view in node.reads:
            uses.setdefault(view.store, set()).update(use)
        for view in node.writes:
            if "computed" in use:
                uses[view.store].add("overwritten")
    mixing = [node.notes for node in needed if node.rule.kind == "mixing"]
    for notes in mixing:
        notes.room = max(notes.room, _KEPT_VALUES // len(mixing))
    return needed[::-1]
