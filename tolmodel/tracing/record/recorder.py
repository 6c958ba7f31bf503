"""Runs the caller's code as eager torch would, and writes down its aten ops."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from tolmodel.errors import UnknownOp
from tolmodel.formats import Format, bf16, fp16, fp32
from tolmodel.platforms.intermediates import (
    DIFFERENCES,
    EXPONENTIALS,
    LOGARITHM,
    PRODUCTS,
    TOTAL,
    WEIGHTS,
    stored_narrow,
)
from tolmodel.platforms.libraries import narrow_sum
from tolmodel.tracing import memory
from tolmodel.tracing.graph import (
    History,
    Node,
    Rule,
    Store,
    View,
    defaults,
    format_of,
    leaves,
    mapped,
    widened,
)
from tolmodel.tracing.record import settings, whole_numbers
from tolmodel.tracing.record.copies import is_plain, storage_of, whole
from tolmodel.tracing.record.guard import Guard, as_given, check_dense, quickly
from tolmodel.tracing.record.isolation import aside
from tolmodel.tracing.record.schemas import is_empty, reads_values, tensors_in, written_by
from tolmodel.tracing.rules import approximations, device_ops, table
from tolmodel.tracing.rules.context import SHORT
from tolmodel.tracing.rules.latitude import (
    ADDS,
    Latitude,
    follow,
    is_kink,
    steps_of,
    store_flow,
    widen,
)

aten = torch.ops.aten
UNFOLLOWED = (
    "Roundings made there cannot be followed. Write that step in torch on the calling thread, pass "
    "its result as an argument, or read single numbers with item()."
)
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Recorder(Guard):
    """With `follower`, each node is simulated at once, and the code follows the simulation."""

    def __init__(
        self,
        platform: Mapping[str, Any],
        fused: bool,
        follower: Callable[..., Any] | None = None,
        latitude: Latitude = Latitude.OWN,
    ) -> None:
        super().__init__()
        self.platform, self.fused, self.follower = platform, fused, follower
        self.latitude = Latitude.OWN if fused else latitude
        self.nodes: list[Node] = []
        self.stores: dict[StorageWeakRef, Store] = {}
        # Whether a rounded value reaches Python or a shape, so that the ops may differ by run.
        self.branches = False
        # The op being decomposed, and the format that its intermediates may be rounded to.
        self._within: tuple[str, Format | None] | None = None
        self._decomposing: list[Any] = []
        # The format of its operands if it is a product, and whether it asks for fast accumulation.
        self._product: tuple[Format | None, bool] = None, False
        # Whether floats have gone to Python as a list.
        self.listed = False
        # Whether the present ops are those of one torch function that keeps float32 inside.
        self.wide_inside = False
        # The storages that were made as zeros or empty, and that no op has used yet.
        self._blank: WeakSet[Any] = WeakSet()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if not (self._depth or error[0] or self.follower):
            with aside():
                self._check_blank(list(self._blank))

    def _check_blank(self, storages: Iterable[Any]) -> None:
        """Only code that we cannot see changes a tensor between its creation and its first use."""
        for storage in (x for x in storages if x in self._blank):
            self._blank.discard(storage)
            if not _as_bytes(storage).any():
                continue
            store = self.stores[key := StorageWeakRef(storage)]
            if not store.dtype.is_floating_point:
                # Integers hold no rounding, and some of torch's own composite ops fill theirs so.
                initial = _as_bytes(storage.clone()).view(store.dtype)
                self.stores[key] = Store(store.dtype, store.size, store.device, initial)
            else:
                raise UnknownOp(
                    "fn calls a kernel that torch cannot see, such as a Triton one, which writes "
                    f"into a tensor from torch.empty or torch.zeros. {UNFOLLOWED}"
                )

    def view(self, tensor: Tensor, *, made: bool = False) -> View:
        key, storage = storage_of(tensor), tensor.untyped_storage()
        if key not in self.stores:
            check_dense(tensor)
            dtype = tensor.dtype.to_real()
            initial = None if made else whole(tensor, dtype)
            self.stores[key] = Store(dtype, 0, tensor.device, initial)
        store = self.stores[key]
        store.size = storage.nbytes() // store.dtype.itemsize
        return View.of(tensor, store)

    def higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise table.unknown_higher_order(op)

    def alias(self, op: Any, given: dict[str, Any]) -> Any:
        if composite := table.composite(op):
            with self:
                return _call(composite, op, given)
        for tensor in tensors_in(given):
            self.view(tensor)
        if op is aten.lift_fresh.default and self.listed and given["self"].is_floating_point():
            raise ValueError(f"fn builds a tensor after it calls tolist() on one. {UNFOLLOWED}")
        if op is aten.lift_fresh.default and not table.is_round(literal := given["self"]):
            # torch.tensor(0.1, dtype=...) has rounded its numbers before any op sees them.
            result = literal.clone()
            self._record(aten.clone.default, Rule("pointwise"), given, result, "tensor")
            return result
        return op(**given)

    def execute(self, op: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
        if composite := table.composite(op):
            with self:
                return _call(composite, op, given)
        for tensor in tensors_in(given):
            memory.check(tensor.numel(), tensor.device, "one of fn's tensors")
        if reads_values(table.name_of(op)):
            self._check_blank(x.untyped_storage() for x in tensors_in(given))
        if op is aten.native_dropout.default:
            return self._dropout(given, own)
        if table.name_of(op) == "rrelu_with_noise":
            return self._rrelu(op, given, own)
        if op is aten._linalg_check_errors.default:
            return op(**own)  # It steers nothing: a replay that fails gives NaN.
        rule = steps_of(op, table.name_of(op), self.latitude) or table.lookup(
            op, own, self.platform.get("hardware", "any")
        )
        if not isinstance(rule, Rule):
            return self._decompose(op, rule, given, own)
        for tensor in tensors_in(given):
            self.view(tensor)
        result = as_given(quickly(op, own), given, own)
        blank = is_empty(op) or table.name_of(op) in _ZEROS
        if blank and is_plain(result) and not op._schema.is_mutable:
            # The replays take unwritten memory for zeros too.
            self._blank.add(_as_bytes(result.untyped_storage()).zero_().untyped_storage())
        return self._record(op, table.refined(rule, op, own, result), given, result)

    def _dropout(self, given: dict[str, Any], own: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The mask that the real op drew is held fixed."""
        out, mask = aten.native_dropout(**own)
        kept = 1.0 if given["train"] is False else 1 - given["p"]
        self._record(aten.native_dropout.default, Rule("random"), {}, mask)
        scaled = {"grad_output": given["input"], "mask": mask, "scale": kept and 1 / kept}
        op = aten.native_dropout_backward.default
        rule = table.lookup(op, scaled)
        assert isinstance(rule, Rule)
        return self._record(op, rule, scaled, out, "native_dropout"), mask

    def _rrelu(self, op: Any, given: dict[str, Any], own: dict[str, Any]) -> Tensor:
        """The slopes that the real op drew are held fixed."""
        x, a, in_place = given["self"], defaults(op) | given, "self" in written_by(op)
        self.view(x)
        out = as_given(op(**own), given, own)
        if a["training"]:
            self._record(op, Rule("random"), {}, a["noise"])
            scaling, factor = (
                aten.mul_.Tensor if in_place else aten.mul.Tensor,
                {"other": a["noise"]},
            )
        else:
            scaling = aten.leaky_relu_.default if in_place else aten.leaky_relu.default
            factor = {"negative_slope": (a["lower"] + a["upper"]) / 2}
        # The slope may be stored only after the product has used it, or be rounded before.
        return self._record(
            scaling, Rule("pointwise", steps=1), {"self": x, **factor}, out, "rrelu"
        )

    def _decompose(self, op: Any, parts: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
        """Record the op's parts, but carry on with what torch's own kernel returns."""
        outer, name = self._within, table.name_of(op)
        # An op may occur among its own parts, as with other dtypes. A third level means that
        # it decomposes into its own primitive, which would never end.
        if self._decomposing.count(op) > 2:
            raise table.unknown(op)
        formats = [format_of(x.dtype) for x in tensors_in(given)]
        narrow = next((fmt for fmt in formats if fmt in (bf16, fp16)), None)
        spare = {
            key: mapped(own[key], Tensor, Tensor.clone) for key in written_by(op) if key in own
        }
        self._within = outer or (name, narrow if table.may_be_narrow(op) else None)
        product = self._product
        if table.widens_operands(op):
            operand = given["mat2" if "mat2" in given else "batch2"]
            self._product = format_of(operand.dtype), bool(given.get("use_fast_accum"))
        self._decomposing.append(op)
        try:
            with self:
                pieces = _call(parts, op, given)
            if outer or (op._schema.is_mutable and "batch_norm" not in name):
                return pieces if op._schema.returns else None
            try:
                result = op(**own | spare)
            except (RuntimeError, ValueError):
                on_cpu = all(x.is_cpu for x in tensors_in(own))
                if not (on_cpu and (name in device_ops.OPS or table.widens_operands(op))):
                    raise
                return pieces  # Only a device has a kernel for these arguments.
            for real, piece in zip(tree_leaves(result), tree_leaves(pieces), strict=False):
                if isinstance(real, Tensor) and piece is not None and real.numel() == piece.numel():
                    copied = {"self": piece.reshape(real.shape), "dtype": real.dtype}
                    if storage_of(copied["self"]) != storage_of(piece):
                        self._record(
                            aten.clone.default, table.EXACT, {"self": piece}, copied["self"]
                        )
                    rule = table.refined(table.EXACT, aten._to_copy.default, copied, real)
                    self._record(aten._to_copy.default, rule, copied, real)
            return result
        finally:
            self._within, self._product = outer, product
            self._decomposing.pop()

    def _record(
        self, op: Any, rule: Rule, given: dict[str, Any], result: Any, name: str = ""
    ) -> Any:
        name = name or table.name_of(op)
        label, stored = self._within or (name, None)
        arguments = {key: mapped(value, Tensor, self.view) for key, value in given.items()}
        reads = list(leaves(list(arguments.values()), View))
        writes = list(leaves([arguments.get(key) for key in written_by(op)], View))
        tensors = [x if isinstance(x, Tensor) else None for x in tree_leaves(result)]
        results = [None if x is None else self.view(x, made=True) for x in tensors]
        if rule.kind == "random":
            drawn = self.current(result).clone()
            op, arguments = aten.alias.default, {"self": self.view(drawn)}
            reads = [arguments["self"], *writes]

        before = sum((view.store.history for view in reads if reads_values(name)), History())
        formats = [view.format if view else None for view in results]
        narrow = stored or next(filter(None, [*formats, *(v.format for v in reads)]), fp32)
        if self.fused:
            narrow = widened(narrow)
        # Inside an op whose parts all round to the narrow format, the last cast adds nothing.
        if stored and rule.kind == "pointwise" and name in ("_to_copy", "copy"):
            rule = rule if not before.unit else table.EXACT
        for place, fmt in enumerate(formats):
            if fmt is None or rule.kind in ("exact", "random"):
                formats[place] = None
            elif fmt.precision >= bf16.precision:
                formats[place] = widened(fmt) if self.fused else stored or fmt
        origin, (operands, fast) = settings.ORIGIN.get(), self._product
        label, operands = origin.label or label, operands or origin.operands
        multiplied = operands or (reads[0].format if reads else None)
        kernel = settings.kernel_of(self.platform, rule.layer, multiplied)
        views = reads, writes, results
        node = Node(op, name, label, rule, arguments, *views, formats, narrow, before, kernel)
        node.operands = operands
        flow = follow(node, reads * reads_values(name))
        store_flow(node, flow if self.as_written(node) else widen(node, flow, self.latitude))
        if node.operands != operands:
            node.kernel = settings.kernel_of(self.platform, rule.layer, node.operands)
        if node.kernel.chooses_split and self.latitude == Latitude.OWN:
            node.kernel = replace(node.kernel, chooses_split=False)
        if fast and "fast_accum" not in self.platform:
            node.kernel = replace(node.kernel, fast_accum=True)
        if node.narrow != node.wide:
            _narrow_inside(node)
        node.rule = approximations.of_library(node)
        node.kink = is_kink(node, self.latitude)
        if rule.jump == "soft" and not (
            before.roundings or node.kink or table.inexact_scalars(node)
        ):
            node.rule = replace(rule, jump=None, decides=None)

        def current() -> tuple[dict[str, Any], Any]:
            own = {key: mapped(value, Tensor, self.current) for key, value in given.items()}
            return own, mapped(tensors[0], Tensor, self.current)

        whole_numbers.refine(node, current)
        self._trace_history(node)
        self.nodes.append(node)
        to_python = not any(results) or table.has_dynamic_shape(op, given)
        self.branches |= to_python and bool(before.roundings)
        if self.follower is None:
            return result
        node.frees = self.freed()
        return self.follower(node, result, [x if x is None else self.current(x) for x in tensors])

    def freed(self) -> list[Store]:
        """Forgets the stores whose tensors are gone."""
        return [self.stores.pop(key) for key in list(self.stores) if key.expired()]

    def as_written(self, node: Node) -> bool:
        """The steps inside a library's op are known, unless a kernel may spell that op out."""
        return bool(self._within or self.wide_inside) and self.latitude < Latitude.REWRITTEN

    def _trace_history(self, node: Node) -> None:
        rule, own = node.rule, History()
        inexact = len(table.inexact_scalars(node))
        if rule.kind == "mixing" and not _stores_only(node):
            own = History(math.inf, node.wide.unit_roundoff)
        if any(node.formats) or inexact or rule.inner is whole_numbers.round_large:
            unit = max(fmt.unit_roundoff for fmt in node.formats if fmt) if any(node.formats) else 0
            # A rounded scalar errs by up to 2 deviations and a uniform error by sqrt(3), so it
            # counts as 4 / 3 roundings. A factor's is negligible beside a 16-bit result's.
            dwarfed = any(node.formats) and not node.stays_wide and node.name in table.SCALING
            count = any(node.formats) + (not dwarfed) * inexact * 4 / 3
            count += 2 * rule.steps + bool(rule.inner) + len(node.stored)
            count += len(node.cuts) + (len(node.allowances) if node.name not in ADDS else 0)
            if node.stays_wide:
                count += bool(rule.ulps) + bool(rule.exponent or rule.divisor)
            own += History(count, unit or node.narrow.unit_roundoff, frozenset([node.label]))
        for place, (view, fmt) in enumerate(zip(node.results, node.formats, strict=True)):
            if view is None:
                continue
            history = node.before + own
            if rule.kind == "random":
                history = view.store.history + History(jumps=frozenset([(node.label, "random")]))
            # The values of a sort are continuous; only its indices jump.
            elif rule.jump and (len(node.results) == 1 or not view.format or fmt):
                history += History(jumps=frozenset([(node.label, rule.jump)]))
            if place in rule.ambiguous[1]:
                history += History(jumps=frozenset([(node.label, rule.ambiguous[0])]))
                history = replace(history, is_factor=True)
            view.store.history = history


def _narrow_inside(node: Node) -> None:
    """Note what a 16-bit op rounds on the way. Eager torch is covered whatever the library."""
    rule, kernel = node.rule, node.kernel
    if rule.layer:
        last_axis = node.arguments.get("dim") in (-1, len(node.reads[0].shape) - 1)
        node.stored = stored_narrow("torch", rule.layer, kernel.device, last_axis)
    stepwise = node.in_steps and rule.layer == "softmax"
    if stepwise or narrow_sum(kernel.library, kernel.hardware, rule.layer, node.narrow):
        node.stored = DIFFERENCES, EXPONENTIALS, TOTAL, LOGARITHM
    # A library that builds its softmax from 16-bit steps builds its activations so too.
    compound = rule.kind == "pointwise" and rule.ulps and (rule.inner or rule.ulps > 1)
    if compound and narrow_sum(kernel.library, kernel.hardware, "softmax", node.narrow):
        node.rule, node.wide = replace(rule, ulps=0, steps=3, exponent=None), node.narrow


def _stores_only(node: Node) -> bool:
    """Whether a layer's error is that of its few stored values: no sum mixes rounded terms."""
    summed = {DIFFERENCES, EXPONENTIALS, WEIGHTS, PRODUCTS}
    if node.before.roundings or node.in_steps or not node.stored or summed & set(node.stored):
        return False
    return (node.reads[0].shape or (1,))[node.arguments["dim"]] <= SHORT


def _as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _call(function: Any, op: Any, given: dict[str, Any]) -> Any:
    """Call a stand-in as the op was called: its own parameter names may differ."""
    keywords = {a.name for a in op._schema.arguments if a.kwarg_only}
    args = [given[name] for name in defaults(op) if name in given and name not in keywords]
    return function(*args, **{name: given[name] for name in given if name in keywords})
