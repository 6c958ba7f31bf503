"""Arithmetic on the whole numbers that round and floor give, as in a quantiser. It is exact,
as are a mask's cast and its complement.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tolmodel.tracing.arrays import host
from tolmodel.tracing.graph import Node, Rule, View
from tolmodel.tracing.noise import pieces
from tolmodel.tracing.rules.context import Arguments, Context

_ROUNDING = ("round", "floor", "ceil", "trunc")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "remainder", "fmod", "floor_divide", "_to_copy", "copy")
_SELECTING = (
    *("neg", "abs", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where"),
    *("masked_fill", "clone", "cat", "stack", "index", "index_select", "gather", "flip"),
)


def refine(node: Node, current: Callable[[], tuple[dict[str, Any], Any]]) -> None:
    """Note whether the node gives whole numbers, and take away its rounding if so.

    `current` gives the values of its arguments and of its result.
    """
    view = node.results[0] if len(node.results) == 1 else None
    if not (view and view.dtype.is_floating_point):
        return
    store, decided = view.store, any(kind == "hard" for _, kind in node.before.jumps)
    rest = view.numel == store.size or not node.writes or store.whole
    if node.name in _ROUNDING and not node.arguments.get("decimals"):
        store.whole, store.rounded_by = rest, node
        return
    # Any error in 1 - mask would be multiplied by the format's largest value.
    masking = not (node.before.roundings or node.before.jumps) and (
        node.name == "rsub" or (node.name == "_to_copy" and _is_mask(current()[0]["self"]))
    )
    if not (masking or (decided and node.name in (*_ARITHMETIC, *_SELECTING))):
        store.whole, store.rounded_by = False, None
        return
    own, result = current()
    names = own.keys() - {"self"} if node.name == "copy" else own
    whole = all(_is_whole(node.arguments[name], own[name]) for name in names)
    earlier = [x.store.rounded_by for x in node.reads if x.store.rounded_by]
    kept = whole and (node.name in _SELECTING or node.name == "_to_copy")
    store.whole, store.rounded_by = whole and rest, earlier[0] if kept and earlier else None
    # A cast to fp8 is a quantiser of its own.
    if not (whole and (fmt := node.formats[0]) and view.format and view.dtype.itemsize > 1):
        return
    sizes = (float(x.abs().nan_to_num_(0, 0, 0).max()) for (x,) in pieces(result) if x.numel())
    largest = max(sizes, default=0)
    # Less one, so that there is room for a decision that falls the other way.
    exact = largest < 2 ** min(fmt.precision, view.format.precision) - 1
    node.formats[0] = None
    node.allowances = () if masking else node.allowances
    node.rule = Rule("exact", None if exact else round_large, jump=node.rule.jump)
    # A kernel may add the zero point before it rounds, which moves values that are near a tie.
    for first in earlier if node.name in ("add", "sub", "rsub") else ():
        if first.name == "round":
            first.rule = replace(first.rule, compute=_AfterAdding(largest))


def _is_mask(values: Tensor) -> bool:
    plain = values.is_floating_point() and values.itemsize > 1
    return plain and all(bool(((x == 0) | (x == 1)).all()) for (x,) in pieces(values))


def _is_whole(argument: Any, value: Any) -> bool:
    if isinstance(argument, list):
        return all(map(_is_whole, argument, value))
    if not isinstance(argument, View):
        return not isinstance(argument, float) or argument.is_integer()
    if not argument.format or argument.store.whole:
        return True
    history = argument.store.history
    given = not (history.roundings or history.jumps or value.is_complex())
    return given and not any(x.to(host(x.device)).double().frac().any() for (x,) in pieces(value))


def round_large(at: Context, a: Arguments, out: Tensor) -> None:
    """Beyond 2^precision, not every whole number is a value of the format."""
    fmt = at.node.narrow
    at.noise.round(moved := out.clone(), fmt)
    out.copy_(moved.where(out.abs() > 2**fmt.precision, out))


@dataclass(frozen=True)
class _AfterAdding:
    """round(x + n) - n, for a whole number n that makes the sum as large as `size`."""

    size: float

    def __call__(self, at: Context, a: Arguments) -> Tensor:
        x = a["self"]
        if at.noise and at.stressed:
            at.noise.round(total := x.abs() + self.size, at.node.wide)
            x = x + (total - (x.abs() + self.size))
        return torch.round(x)
