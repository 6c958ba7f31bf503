"""Follows the model's ops as it runs, and simulates any tensor's roundings when asked.

This and `steps` are all that `locate` knows of the tracer.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tolmodel.checks.models.choices import CHOICE, Choices
from tolmodel.checks.models.simulation import Simulated, Simulation
from tolmodel.checks.models.steps import Graph, Op, Plant, Step
from tolmodel.errors import UnknownOp
from tolmodel.formats import Format, as_format, bf16, fp16, fp32, fp64
from tolmodel.tracing.arrays import host
from tolmodel.tracing.graph import History, Node, Store, View, leaves
from tolmodel.tracing.noise import Noise
from tolmodel.tracing.record.calls import Calls
from tolmodel.tracing.record.copies import whole
from tolmodel.tracing.record.guard import Guard, as_given, storage_of
from tolmodel.tracing.record.isolation import aside
from tolmodel.tracing.record.recorder import Recorder
from tolmodel.tracing.replay import structure
from tolmodel.tracing.rules import table
from tolmodel.tracing.rules.latitude import Latitude

# Kinds of marks on a tensor: it comes from a wrong input, or the data decide the order of its rows.
WRONG, ORDER = "wrong", "order"
# Variances of values between these, times u^2, stay in float32's range.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**48
# The errors of a tensor with more values than this are kept in 16 bits. So many values of the
# latest planted tensors keep their `room`.
_LARGE, _ROOMS = 2**22, 2**24
# Looking for freed storages takes as long as recording an op, so it is done this seldom.
_SWEEP = 32


class _Recorder(Recorder):
    def __init__(self, platform: Mapping[str, Any], replay: "Replay") -> None:
        super().__init__(platform, False, replay._follow, Latitude.REGROUPED)
        self._replay, self._ops = replay, count()

    def as_written(self, node: Node) -> bool:
        """So few runs tell a row's shared error too poorly to allow for more of them. A statistic
        that the candidate rounds, or a loss's 1 / count, is left to the margin for leaning."""
        statistic = all(x.shape[-1:] == (1,) for x in node.results if x)
        return statistic or node.name.startswith("nll_loss") or super().as_written(node)

    def freed(self) -> list[Store]:
        return [] if next(self._ops) % _SWEEP else super().freed()

    def adopted(self, tensor: Tensor) -> View:
        """Take a tensor that was made aside for one that the run made."""
        self._made.add(storage_of(tensor))
        return self.view(tensor, made=True)

    def execute(self, op: Any, given: dict[str, Any], own: dict[str, Any]) -> Any:
        """One op with no rule costs one comparison, not the whole model."""
        try:
            result = super().execute(op, given, own)
        except UnknownOp:
            result = as_given(op(**own), given, own)
            self._unknown(op, [result, *(given.values() if op._schema.is_mutable else ())])
        replay = self._replay
        if replay.choices.applies(op, given):
            with aside():
                scores = replay.simulation(given["self"], rounded=True).run
                indices = replay.choices.made(op, given, result, scores)
            with self:
                result = replay.choices.result(op, given, result, indices)
            *values, chosen = leaves(result, Tensor)
            # Every run makes this same choice, so nothing that is rounded leads to it.
            store = self.view(chosen).store
            store.history = History(jumps=self.view(given["self"]).store.history.jumps)
            for x in (chosen, *values * (table.name_of(op) in ("topk", "sort"))):
                replay.mark(x, CHOICE, str(len(replay.choices.all) - 1))
        if table.name_of(op) == "sort" or table.has_dynamic_shape(op, given):
            for x in leaves(result, Tensor):
                replay.mark(x, ORDER)
        return result

    def higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._unknown(op, result := Guard.higher_order(self, op, args, kwargs))
        return result

    def _unknown(self, op: Any, results: Any) -> None:
        for x in leaves(results, Tensor):
            self._replay.mark(x, "unknown", str(op))


class _Connected(torch.autograd.Function):
    """Other values, whose gradient goes to the tensor that they replace."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, made: list[Tensor]) -> Tensor:
        return made.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Replay:
    """The model runs once, in its own dtypes, and its integers and branches hold for every replay.

    So casts and `finfo` mean what they mean to the candidate. Call all but `following` `aside`.
    `release` frees the candidate's tensors that have been read, and comes before each simulation.
    """

    def __init__(
        self,
        platform: Mapping[str, Any],
        choices: Choices,
        gradients: bool,
        release: Callable[[], None],
    ) -> None:
        self.choices, self._gradients, self._release = choices, gradients, release
        self._recorder, self._graph, self._numbers = _Recorder(platform, self), Graph(), count()
        # The step that last wrote each store that is still in use.
        self._last: dict[Store, Step] = {}
        # The stores that hold planted values, or copies of them, each with what was said of those.
        self._planted: WeakKeyDictionary[Store, tuple[Step | None, Any]] = WeakKeyDictionary()
        self._extreme: WeakKeyDictionary[Store, bool] = WeakKeyDictionary()
        self._rooms: deque[Plant] = deque()
        self._room_values = 0
        # Every op so far that has no rule, or that draws random values.
        self.unfollowed: set[str] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        with Calls(self._recorder), self._recorder:
            yield

    def current(self, tensor: Tensor) -> Tensor:
        return self._recorder.current(tensor).detach()

    def constant(self, tensor: Tensor) -> Tensor:
        """A tensor that was made aside, for the model's run to use as it does an argument."""
        self._recorder.view(tensor)
        return tensor

    def simulation(
        self, tensor: Tensor, *, rounded: bool = False, through: bool = False
    ) -> Simulation:
        """Of its present values. With `rounded`, the errors hold the last rounding whatever the op.
        See `Graph` for `through`."""
        view, fmt = self._recorder.view(tensor), as_format(tensor.dtype)
        history, step = view.store.history, self._last.get(view.store)
        node = step.node if isinstance(step, Op) else None
        early = not (rounded or through) and node is not None and bool(node.notes.reused)
        unit, eager = max(history.unit, fmt.unit_roundoff), self.current(tensor)
        facts: dict[str, Any] = {
            "decisions": self.marks(tensor, "hard", "soft"),
            "random": self.marks(tensor, "random"),
            "rounded": not early,
        }
        if node:
            facts["terms"] = structure.length(node)
            facts["float32_product"] = structure.has_float32_product([node])
        if step and (history.roundings or through):
            replays = partial(self._graph.replayed, step, view, through=through, early=early)
        else:
            replays = partial(_rounded_once, eager.clone(), fmt)

        def simulate(runs: int) -> Simulated:
            self._release()
            exact = next(each := replays(runs))
            short = torch.bfloat16 if exact.numel() > _LARGE else torch.float32
            errors = exact.new_empty((runs, *exact.shape), dtype=short if fmt != fp64 else None)
            for error in errors:
                torch.sub(next(each), exact, out=error).nan_to_num_(0, 0, 0)
            return Simulated(exact, errors, fmt, unit, **facts)

        return Simulation(eager.to(host(eager.device)), simulate)

    def is_rounded(self, tensor: Tensor) -> bool:
        """Whether a rounding or a random draw could change these integers."""
        history = self._recorder.view(tensor).store.history
        return bool(history.roundings or self.marks(tensor, "hard", "soft", "random", "unknown"))

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether any op lies between it and the arguments or the planted tensors."""
        store = self._recorder.view(tensor).store
        return store in self._last and self._as_planted(store) is None

    def is_planted(self, tensor: Tensor) -> bool:
        """Whether it holds the candidate's values, or was computed from them element by element."""
        store = self._recorder.view(tensor).store
        step = self._last.get(store)
        while isinstance(step, Op) and step.node.rule.kind != "mixing" and len(step.sources) == 1:
            (step,) = step.sources.values()
        return isinstance(step, Plant) or self._as_planted(store) is not None

    def note_on(self, tensor: Tensor) -> Any:
        """The note that it was planted with, if it is all of such a tensor."""
        store = self._recorder.view(tensor).store
        return (
            found[1]
            if (found := self._as_planted(store)) and store.size == tensor.numel()
            else None
        )

    def mark(self, tensor: Tensor, kind: str, label: str = "") -> None:
        """Whatever is computed from this tensor lists `label` among its marks of this kind."""
        self._recorder.view(tensor).store.history += History(jumps=frozenset([(label, kind)]))
        self.unfollowed |= {label} if kind == "unknown" else set()

    def marks(self, tensor: Tensor, *kinds: str) -> tuple[str, ...]:
        jumps = self._recorder.view(tensor).store.history.jumps
        return tuple(sorted({label for label, kind in jumps if kind in kinds}))

    def planted(
        self, values: Tensor, like: Tensor, exact: Tensor | None = None, note: Any = None
    ) -> Tensor:
        """What takes the place of the model's tensor `like`, if the candidate had `values`.

        A compiled or fused candidate may have gone on with more digits than it recorded. So the
        noisy runs round `values` once more, but by at most twice their distance from `exact`:
        a cosine that is recorded as 1 and is truly 0.9999 was not 1.003. Without `exact` the values
        are taken as given, even where errors are to pile up.
        """
        old, room = self._recorder.view(like), None
        fmt = old.format
        if fmt and exact is not None:
            values = (
                values if values.is_floating_point() and values.itemsize > 1 else values.double()
            )
            given = values.to(exact.device).to(torch.promote_types(values.dtype, exact.dtype))
            room = (given - exact).abs_()
            if values.dtype != like.dtype:
                # What it recorded with more digits than the model has, it may yet round.
                room = room.maximum((given - given.to(like.dtype).to(given)).abs_())
            if not (room.any() or old.store.history.jumps):
                self._planted[old.store] = self._last.get(old.store), note
                return like
            room = room.mul_(2).nan_to_num_(0, 0).to(torch.bfloat16 if fmt != fp64 else room.dtype)
        made = torch.empty_like(like, requires_grad=False).copy_(values.to(like.dtype))
        view = self._recorder.adopted(made)
        if fmt:
            noisy = fmt if bf16.precision <= fmt.precision < fp64.precision else None
            behind = self._last.get(old.store) if exact is not None else None
            narrow = fmt.precision <= fp16.precision and not self._is_extreme(view.store, made)
            work = torch.float32 if narrow and values.itemsize <= 4 else torch.float64
            common = (
                next(self._numbers),
                {old.store: behind} if behind else {},
                view.store.size,
                work,
            )
            self._last[view.store] = step = Plant(*common, view, old, values, noisy, room)
            view.store.history = History(1, fmt.unit_roundoff) if noisy else History()
            self._keep_room(step)
        else:
            view.store.initial = whole(made, made.dtype).clone()
        self._planted[view.store] = self._last.get(view.store), note
        connected = like.requires_grad and torch.is_grad_enabled()
        return _Connected.apply(like, [made]) if connected else made

    def _as_planted(self, store: Store) -> tuple[Step | None, Any] | None:
        found = self._planted.get(store)
        return found if found and found[0] is self._last.get(store) else None

    def _keep_room(self, step: Plant) -> None:
        """Without it the noise is only a little larger."""
        self._rooms.append(step)
        self._room_values += step.size
        while self._room_values > _ROOMS and len(self._rooms) > 1:
            oldest = self._rooms.popleft()
            oldest.room, self._room_values = None, self._room_values - oldest.size

    def _is_extreme(self, store: Store, x: Tensor) -> bool:
        """Notes whether it is out of float32's safe range, as a mask is."""
        if x.numel() and x.is_floating_point() and x.itemsize > 1:
            least, most = map(float, torch.aminmax(x.detach()))
            if not ((size := max(-least, most)) == 0 or _SMALLEST < size < _LARGEST):
                self._extreme[store] = True
        return store in self._extreme

    def _follow(self, node: Node, result: Any, tensors: list[Tensor | None]) -> Any:
        self._recorder.nodes.clear()
        made = [(v, x) for v, x in zip(node.results, tensors, strict=True) if v and x is not None]
        for store in node.frees:
            self._last.pop(store, None)
        node.frees = []
        self.unfollowed |= {node.label} if node.rule.kind == "random" else set()
        if node.rule.jump and not node.before.roundings:
            for view, _ in made:  # A decision on exact values is the same for everyone.
                jumps = view.store.history.jumps - (
                    {(node.label, node.rule.jump)} - node.before.jumps
                )
                view.store.history = replace(view.store.history, jumps=jumps)
        if self._needs_no_replay(node):
            for view, x in made:
                if view.store.initial is None and view.store not in self._last:
                    view.store.initial = whole(x, view.store.dtype).clone()
            return result
        if node.rule.factors and not node.before.roundings and len(made) == 1:
            node.notes.reused.update([0] * bool(node.formats[0]))
        # Later ops are not known yet, so any softmax may be that of an attention.
        node.notes.averaged = self._gradients and "softmax" in node.name
        node.notes.room = _LARGE
        sources = {x.store: self._last[x.store] for x in node.reads if x.store in self._last}
        for view in node.reads:
            if view.store not in sources and view not in node.writes:
                _narrow(view)
        extreme = [self._is_extreme(view.store, x) for view, x in made]
        extreme += [store in self._extreme for store in sources]
        work = torch.float32 if _fits_float32(node, sources) and not any(extreme) else torch.float64
        size = max((view.store.size for view, _ in made), default=0)
        integers = [(view, x.clone()) for view, x in made if not view.format]
        step = Op(next(self._numbers), sources, size, work, node, integers)
        copied = self._as_planted(node.reads[0].store) if node.name == "clone" else None
        for view in (*(view for view, _ in made), *node.writes):
            self._last[view.store] = step
            if copied and view.numel == node.reads[0].store.size:
                self._planted[view.store] = step, copied[1]
        return result

    def _needs_no_replay(self, node: Node) -> bool:
        if node.writes:
            return False
        copies = node.rule.kind == "exact" and not node.rule.inner
        if copies and not any(view.store in self._last for view in node.reads):
            return True
        return not any(view and view.format for view in node.results)


def _rounded_once(eager: Tensor, fmt: Format, runs: int) -> Iterator[Tensor]:
    """The model only copies it. A candidate that computes it may still round it once."""
    yield (exact := eager.to(host(eager.device)).double())
    for run in range(runs):
        Noise(run).round(x := exact.clone(), fmt)
        yield x


def _fits_float32(node: Node, sources: Mapping[Store, Step]) -> bool:
    """Whether its inputs and results are rounded to 16 bits: 2^13 times float32's error."""
    if node.name in ("_to_copy", "clone") and sources and not any(node.formats):
        return all(x.work == torch.float32 for x in sources.values())
    pairs = zip(node.results, node.formats, strict=True)
    bits = [(fmt or view.format or fp32).precision for view, fmt in pairs if view]
    rounded = node.before.unit >= fp16.unit_roundoff
    return rounded and bool(bits) and all(bf16.precision <= x <= fp16.precision for x in bits)


def _narrow(view: View) -> None:
    """Widen only what is read, where many weights or experts share one storage."""
    store = view.store
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride, strict=True))
    widens = view.dtype == store.dtype != torch.float64 and view.format and view.numel
    if widens and store.initial is not None and span < store.size:
        part = store.initial[view.offset : view.offset + span]
        view.store, view.offset = Store(store.dtype, span, store.device, part), 0
