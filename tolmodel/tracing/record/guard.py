"""Running the caller's code without changing the caller's tensors or generators."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from tolmodel.tracing.graph import defaults, leaves, mapped
from tolmodel.tracing.record import settings
from tolmodel.tracing.record.copies import laid_out_as
from tolmodel.tracing.record.copies import storage_of as storage_of
from tolmodel.tracing.record.isolation import eagerly
from tolmodel.tracing.record.schemas import as_without_a_mode, by_name, tensors_in, written_in
from tolmodel.tracing.record.usage import Usage

LAZY = "fn has a lazy module with no parameters yet; call it once first"
_OF_SIZES = ("aten::_has_same_storage_numel", "aten::is_same_size")
aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default
# So many 16-bit multiplications take a CPU with no unit for them about a millisecond.
_SLOW = 2**22


class Guard(TorchDispatchMode):
    """A tensor that the run did not make is copied when first written, and the copy used after."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._made: set[StorageWeakRef] = set()
        self._copies: dict[StorageWeakRef, Any] = {}
        self._seen: set[int] = set()
        self._undo, self._depth = ExitStack(), 0
        # If set, it is told of every op.
        self.usage: Usage | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler at the first op, which takes seconds."""
        return False

    def __enter__(self) -> "Guard":
        if not self._depth:
            # Otherwise torch.compile would go on to compile this mode's own code.
            self._undo.enter_context(eagerly())
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        # A decomposition enters this mode again; only the outermost exit undoes anything.
        self._depth -= 1
        if not self._depth:
            with torch._C.DisableTorchFunction():
                self._undo.close()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_without_a_mode():
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(op, HigherOrderOperator):
            return self.higher_order(op, args, kwargs or {})
        if op.namespace == "profiler" or op._schema.name in _OF_SIZES:
            return op(*args, **kwargs or {})
        given = by_name(op, args, kwargs)
        tensors = tensors_in(given)
        # Forward-mode autograd works out the shapes of its zeros on the meta device.
        if any(x.is_meta for x in tensors) or str(given.get("device")) == "meta":
            return op(**given)
        result = self._guarded(op, given, tensors)
        if self.usage:
            self.usage.note(op, given, result)
        return result

    def _guarded(self, op: Any, given: dict[str, Any], tensors: list[Tensor]) -> Any:
        for tensor in tensors:
            self._remember(tensor)
        known = {storage_of(tensor) for tensor in tensors}
        if reshapes := torch.Tag.inplace_view in op.tags:
            self.restore_later(tensors[0])
        if op.is_view or reshapes:
            return self.alias(op, given)
        if (rng := given.get("generator")) is not None:
            self._undo.callback(rng.set_state, rng.get_state())
        for tensor in written_in(op, given):
            if (key := storage_of(tensor)) not in self._made and key not in self._copies:
                self._copies[key] = tensor.untyped_storage().clone()
        own = {name: mapped(value, Tensor, self.current) for name, value in given.items()}
        result = self.execute(op, given, own)
        self._made.update(
            key for x in leaves(result, Tensor) if (key := storage_of(x)) not in known
        )
        return result

    def higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op that takes functions, as flex_attention does. These write to no argument."""
        args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs))
        return op(*args, **kwargs)

    def alias(self, op: Any, given: dict[str, Any]) -> Any:
        return op(**given)

    def execute(self, op: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
        """Run on `own`, the arguments as this run has left them."""
        return as_given(op(**own), given, own)

    def restore_later(self, tensor: Tensor) -> None:
        """Undo, at the end, changes to what a tensor views and to whether it needs a gradient."""
        if (
            torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            or storage_of(tensor) in self._made
        ):
            return
        with _disable_current_modes():
            if tensor.is_leaf:
                self._undo.callback(tensor.requires_grad_, tensor.requires_grad)
            self._undo.callback(setattr, tensor, "data", tensor.data)

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor with this run's writes."""
        if not self._copies or (copy := self._copies.get(storage_of(tensor))) is None:
            return tensor
        return laid_out_as(tensor, copy)

    def _remember(self, tensor: Tensor) -> None:
        check_dense(tensor)
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            self._undo.callback(setattr, tensor, "grad", tensor.grad)


def quickly(op: Any, own: dict[str, Any]) -> Any:
    """On a CPU with no 16-bit matrix unit, torch's 16-bit product takes 10 to 100 times as long as
    its float32 one. It adds in float32 too, so a large one is done there and rounded once."""
    if op in _PRODUCTS and not settings.operand_format("matmul", "cpu"):
        tensors = {name: own[name] for name in defaults(op) if isinstance(own.get(name), Tensor)}
        *_, left, right = tensors.values()
        narrow = {x.dtype for x in tensors.values()} in ({torch.bfloat16}, {torch.float16})
        if narrow and left.is_cpu and right.ndim > 1 and left.numel() * right.shape[-1] > _SLOW:
            return op(**own | {name: x.float() for name, x in tensors.items()}).to(left.dtype)
    return op(**own)


def check_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError("recommend_for follows dense tensors, not sparse, nested or meta ones")
    if tensor.is_quantized or (tensor.is_floating_point() and "_x2" in str(tensor.dtype)):
        raise TypeError(
            f"recommend_for does not follow {tensor.dtype}. Pass the tensor dequantized, and "
            "write the quantization as fake_quantize or round; or describe it to recommend."
        )


def as_given(result: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
    """An op that writes in place must return the very tensor that it was given."""
    pairs = zip(tensors_in(own), tensors_in(given), strict=True)
    originals = {id(copy): tensor for copy, tensor in pairs}
    if isinstance(result, tuple):
        return tuple(originals.get(id(x), x) for x in result)
    return originals.get(id(result), result)
