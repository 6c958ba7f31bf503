"""From one call of an op to its rule: looked up by name, then fitted to the arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tolmodel.describe import values
from tolmodel.errors import UnknownOp
from tolmodel.formats import Format, bf16, fp16, fp32, fp64
from tolmodel.platforms.hardware import HARDWARE
from tolmodel.tracing.arrays import host
from tolmodel.tracing.graph import Node, Rule, defaults, format_of, leaves
from tolmodel.tracing.noise import pieces
from tolmodel.tracing.rules import attention, device_ops, layers, products, reductions, stand_ins
from tolmodel.tracing.rules.catalogue import EXACT, PREDICATES, ROUNDED, RULES

aten = torch.ops.aten
# These keep a Python number in float32, and its rounding is a relative error of their result.
SCALING = ("mul", "div", "leaky_relu")
# Under this, a number stands for minus infinity. Masks use -1e9, which bf16 rounds to -9.98e8.
MASKED_BELOW = -9.9e8
# Decomposed ops whose kernels keep float32 inside. Any other may round after each of its parts.
_WIDE_INSIDE = ("_norm", "var", "std", "_fused")
_REGISTERED: dict[str, Rule | Callable[..., Any]] = {}


def register(op: Any, rule: Any) -> None:
    op = getattr(op, "_opoverload", op)
    name = (
        op
        if isinstance(op, str)
        else getattr(op, "_qualified_op_name", None) or getattr(op, "_name", None)
    )
    if not isinstance(name, str):
        raise TypeError(f"op must be one of torch.ops, or a name like 'lib::op'; got {op!r:.60}")
    if isinstance(rule, str):
        rule = values.choice(rule, "rule", {"exact": EXACT, "rounded": ROUNDED})
    elif not (callable(rule) or isinstance(rule, Rule)):
        rule = Rule("pointwise", layers.stated_ulps(values.non_negative(rule, "rule")))
    library, _, name = (name if "::" in name else name.replace(".", "::", 1)).rpartition("::")
    _REGISTERED[f"{library or 'aten'}::{name.partition('.')[0]}"] = rule


@cache
def name_of(op: Any) -> str:
    name = op._schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def composite(op: Any) -> Callable[..., Any] | None:
    """An op that is no more than a call of others."""
    return None if op._schema.name in _REGISTERED else _composite(op)


@cache
def _composite(op: Any) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return op.impl_aten
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return partial(op._op_dk, key) if has(key) and not has(torch._C.DispatchKey.CPU) else None


def lookup(op: Any, arguments: dict[str, Any], hardware: str = "any") -> Rule | Callable[..., Any]:
    name = name_of(op)
    if (known := _REGISTERED.get(op._schema.name)) is not None:
        return known
    if op.namespace == "aten":
        if name.startswith("_foreach_"):
            return partial(stand_ins.one_by_one, op._schema.name.partition("_foreach_")[2])
        if name in attention.OPS or "dropout_p" in arguments:
            attention.check_followed(op, arguments)
        if name in products.MATRIX_PRODUCTS and "out_dtype" in arguments:
            return partial(device_ops.with_out_dtype, name)
        if name == "logsumexp" and arguments["self"].is_complex():
            return stand_ins.complex_logsumexp
        if name in stand_ins.BATCH_NORMS:
            return partial(stand_ins.BATCH_NORMS[name], on_cpu=HARDWARE[hardware].cpu)
        if name in RULES:
            rule: Any = RULES[name]
            writes = op._schema.is_mutable and name in stand_ins.OPS
            return partial(stand_ins.in_place, rule) if writes else rule
        tensors = list(leaves(list(arguments.values()), Tensor))
        if torch.Tag.pointwise not in op.tags and not any(format_of(x.dtype) for x in tensors):
            return EXACT
        if name.startswith(("bitwise_", "logical_", "is", "__")) or name in PREDICATES:
            return Rule("exact", jump="soft")
        if op in decomposition_table:
            return decomposition_table[op]
        if name.endswith("_copy"):
            return EXACT
    raise unknown(op)


def unknown(op: Any) -> UnknownOp:
    return UnknownOp(
        f"the rounding of {op} is not known. Say what it computes with tolmodel.register_rule("
        f'"{op._schema.name}", rule), where rule is the same op in plain torch, "exact", "rounded" '
        "or its error in ULPs."
    )


def unknown_higher_order(op: Any) -> UnknownOp:
    instead = "Python's own if, for or while"
    if op.name().startswith("flex_attention"):
        instead = "softmax(score_mod(q @ k.mT * scale)) @ v, or F.scaled_dot_product_attention"
    return UnknownOp(
        f"the roundings inside {op.name()} cannot be followed. It may be the kernel under test; in "
        f"the reference, write it with {instead}."
    )


def widens_operands(op: Any) -> bool:
    """Whether the op's stand-in multiplies in float32 what the op multiplies as it is."""
    name = name_of(op)
    return name in device_ops.PRODUCTS or name in products.MATRIX_PRODUCTS


def may_be_narrow(op: Any) -> bool:
    registered = op._schema.name in _REGISTERED
    return not (registered or widens_operands(op) or is_wide_inside(name_of(op)))


def is_wide_inside(name: str) -> bool:
    return any(part in name for part in _WIDE_INSIDE)


def refined(rule: Rule, op: Any, arguments: dict[str, Any], result: Any) -> Rule:
    """The rule for these very arguments: many calls of an op round less, or more, than most."""
    name, first = name_of(op), next(leaves(result, Tensor), None)
    if first is None or rule.kind == "random" or op._schema.name in _REGISTERED:
        return rule
    tensors = list(leaves(list(arguments.values()), Tensor))
    sources = [fmt for x in tensors if (fmt := format_of(x.dtype))]
    if (fmt := format_of(first.dtype)) is None:
        jump = rule.jump or ("soft" if first.dtype == torch.bool else "hard")
        if not sources:
            return rule if rule.kind == "exact" and not rule.jump else EXACT
        return Rule("exact", jump=jump)
    if name in ("_to_copy", "copy"):
        source = tensors[-1]
        if fmt.precision < bf16.precision and source.dtype != first.dtype:
            return Rule("pointwise", jump="hard")
        held = (
            fmt.holds(sources[-1])
            if format_of(source.dtype)
            else bool((first.long() == source.to(first.device)).all())
        )
        return EXACT if held else ROUNDED
    if arguments.get("rounding_mode"):
        return Rule("pointwise", jump="hard")
    if name in ("max", "min", "median") and isinstance(result, Tensor):
        return EXACT
    if rule.compute is reductions.scattered and not reductions.accumulates(name, arguments):
        return EXACT
    if name == "arange" and first.numel():
        whole = not any(x % 1 for x in leaves(list(arguments.values()), float))
        return EXACT if whole and first.abs().max() < 2**fmt.precision else rule
    if name in ("abs", "sgn") and tensors[0].is_complex():
        return Rule("pointwise", ulps=1)
    if first.is_complex() and rule.kind == "pointwise" and name not in ("add", "sub"):
        return replace(rule, inner=layers.complex_parts, exponent=None, divisor=None)
    if (
        name == "pow"
        and isinstance(power := arguments["exponent"], int | float)
        and power in (0, 1, 2)
    ):
        return ROUNDED if power == 2 else EXACT
    if name in ("add", "sub", "rsub"):
        if arguments.get("alpha", 1) not in (1, -1):
            return Rule("pointwise", layers.scaled_operand)
        if any(_all(arguments[key], _is_mask) for key in ("self", "other")):
            return EXACT
    if name in ("mul", "div") and not first.is_complex():
        factors = [arguments["other"], *([arguments["self"]] if name == "mul" else [])]
        if any(_all(factor, _is_power_of_two) for factor in factors):
            # Exact, unless the result may be subnormal.
            small = (first.abs() < fmt.smallest_normal) & (first != 0)
            return Rule("exact", layers.subnormal) if small.any() else EXACT
        if not isinstance(arguments["other"], Tensor):
            return ROUNDED  # A number's reciprocal is known: see `inexact_scalars`.
    return rule


def _all(value: Any, test: Callable[[Tensor], Tensor]) -> bool:
    """Whether every element passes. Most tensors fail in their first row."""
    x = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    parts = chain([(x[(slice(1),) * (x.ndim - 1)],)], pieces(x))
    return not x.is_complex() and all(test(_double(piece)).all() for (piece,) in parts)


def _double(x: Tensor) -> Tensor:
    return x.to(host(x.device)).double()


def _is_mask(x: Tensor) -> Tensor:
    """Zero, or one of the usual stand-ins for minus infinity: the sum is then masked out."""
    return (x == 0) | (x < MASKED_BELOW) | (x == -fp16.max)


def _is_power_of_two(x: Tensor) -> Tensor:
    return (x == 0) | (torch.frexp(x).mantissa.abs() == 0.5)


def is_round(x: Tensor) -> bool:
    """Whether these numbers are so short that they are surely what was written, as 0.75 is.

    They have at most four significant bits. A number that bf16 rounded has that few once in 16.
    """
    if not x.is_floating_point():
        return True
    mantissa = torch.frexp(_double(x).nan_to_num(0, 0, 0)).mantissa
    return bool((mantissa * 16).frac().eq(0).all())


def has_dynamic_shape(op: Any, arguments: dict[str, Any]) -> bool:
    if "indices" in arguments and name_of(op).startswith(("index", "_index")):
        return any(x.dtype == torch.bool for x in leaves(arguments["indices"], Tensor))
    return torch.Tag.dynamic_output_shape in op.tags


def inexact_scalars(node: Node) -> dict[str, float]:
    """By how much each Python number moves when the op rounds it to its own format."""
    if "scalars" not in node.notes.kept:
        # A factor is kept in float32; most other numbers are first cast to the tensor's dtype.
        factor = node.name in (*SCALING, "addcmul", "addcdiv", "lerp")
        fmt: Format = node.wide if factor else node.narrow
        floats = (
            any(view and view.format for view in (*node.results, *node.reads))
            and node.rule.kind != "mixing"
        )
        node.notes.kept["scalars"] = {
            name: shift
            for name, value in (defaults(node.op) | node.arguments).items()
            if floats
            and fmt != fp64
            and _is_operand(node.op, name)
            and type(value) in (int, float)
            and abs(value) <= fmt.max
            and (shift := _shift(value, fmt, divides=node.name == "div" and not node.rule.jump))
        }
    return node.notes.kept["scalars"]


def _shift(value: float, fmt: Format, *, divides: bool) -> float:
    """A divisor may be inverted before it is rounded, after that, or not at all."""
    used = [float(fmt.round(value))]
    if divides and 1 / fmt.max < abs(value):
        used += [1 / float(fmt.round(1 / x)) for x in (value, used[0])]
    # 1 - 0.999 is not the number 0.001. A kernel may take that difference from a rounded 0.999.
    if fmt == fp32 and 0 < value < 1 / 16 and 1 - (1 - value) == value != used[0]:
        used.append(1 - float(fmt.round(1 - value)))
    return max((x - value for x in used), key=abs)


@cache
def _is_operand(op: Any, name: str) -> bool:
    kind = str(op._schema.arguments[list(defaults(op)).index(name)].type)
    return "number" in kind or "Tensor" in kind
