"""Padded positions, and the candidate's tensors in the model's own batching and padding."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, product
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from tolmodel.checks.models.outputs import is_dense, tensors_of
from tolmodel.tracing.record.isolation import Arguments

# A part of a larger tensor is the model's only if its rows are nearer than this share of both their
# sizes together. Unrelated rows are 0.7 away.
_RELATED = 0.25
# Padding does not reach the real positions at all, but a model may sum in another order for it. So
# a reading of a mask is rejected if it leaks this many times as much as the other, and than bf16
# rounds.
_LEAKS, _ROUNDING = 8, 2.0**-12
_MOST_OFFSETS = 256
# Parts of the names of arguments that lie along the tokens, and are not the tokens.
_NOT_INPUTS = "mask", "label", "position"
# An additive mask hides a key with this value or less: the usual ones go from -1e4 down.
_HIDDEN = -1e3


@dataclass(frozen=True)
class Padding:
    """For each argument that is a padding mask: batch by length, and True at real positions.

    With a cache, a mask is longer than the input, whose `new` positions are its last.
    """

    masks: dict[str, Tensor]
    new: int

    @classmethod
    def of(
        cls,
        model: Any,
        arguments: Arguments,
        stated: Tensor | None = None,
        run: Callable[[Arguments], Any] | None = None,
    ) -> "Padding":
        """`run` calls the model, to tell which of a mask's two values it takes for padding."""
        given = {
            name: x
            for name, x in by_name(model, arguments.args, arguments.kwargs).items()
            if isinstance(x, Tensor) and x.ndim > 1
        }
        inputs = [x for name, x in given.items() if "mask" not in name]
        new = inputs[0].shape[1] if inputs else 0
        inputs = [x for name, x in given.items() if not any(y in name for y in _NOT_INPUTS)]
        if stated is not None:
            found = {"mask": stated > _HIDDEN if (stated <= _HIDDEN).any() else stated != 0}
        else:
            found = {}
            for name, x in given.items():
                if "mask" in name and (readings := _readings(name, x.detach().cpu())):
                    found[name] = _heeded(readings, inputs, arguments, run)
        return cls({name: x for name, x in found.items() if not x.all()}, new)

    @property
    def batch(self) -> int:
        return next((len(x) for x in self.masks.values()), 0)

    def real(self, shape: torch.Size) -> Tensor | None:
        """Broadcasts to `shape`. None if no position of such a tensor is padding."""
        masks = self.masks.values()
        found = [x for mask in masks if (x := _spread(mask, shape, self.new)) is not None]
        return reduce(torch.logical_and, found) if found else None

    def without_garbage(self, actual: Tensor, own: Tensor) -> Tensor:
        """The candidate's values, to be planted in the place of the model's."""
        if (real := self.real(actual.shape)) is None:
            return actual
        if not (own := own.cpu()).is_floating_point():
            return actual.to(own).where(real, own)
        # Padding may hold anything, and a mask hides neither NaN nor a huge value.
        usual = actual.abs() <= 2 * own.nan_to_num(0, 0, 0).abs().max().double()
        return actual.where(real | usual, 0)


def by_name(module: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments in order, under the names that `forward` has for them, or their positions."""
    try:
        known = inspect.signature(module.forward if isinstance(module, nn.Module) else module)
        names = [x.name for x in known.parameters.values() if x.kind < x.VAR_POSITIONAL]
    except (TypeError, ValueError):
        names = []
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | dict(kwargs)


def _readings(name: str, x: Tensor) -> list[Tensor]:
    """Where the real positions may be, the likeliest first. Nothing if it marks no padding."""
    additive = bool((x <= _HIDDEN).any())
    if x.ndim in (3, 4) and "att" in name and x.numel():
        # A key that no query attends to. torch's own masks of three axes are for each head.
        ways = [x > _HIDDEN] if additive else [x != 0, x == 0] * bool(((x == 0) | (x == 1)).all())
        ways = [way.flatten(1, -2).any(1) for way in ways if x.ndim == 4 or name != "attn_mask"]
        return [way for way in ways if way.any(1).all()]
    # torch's own square masks are between queries and keys.
    if x.ndim != 2 or not x.numel() or name in ("src_mask", "tgt_mask", "memory_mask"):
        return []
    ways = [x == 0, x != 0] if "pad" in name or (x < 0).any() else [x != 0, x == 0]
    ways = [x > _HIDDEN] if additive else ways
    if "key_padding" not in name and not name.endswith("attention_mask"):
        # Under another name, padding is what some rows end or begin with.
        triangle = torch.ones_like(ways[0]).tril()
        causal = triangle, ~triangle.tril(-1), ~triangle, triangle.tril(-1)
        if any(torch.equal(ways[0], y) for y in causal) or (ways[0].diff().sum(1) > 1).any():
            return []
    # Every row has a real position, as a rule.
    return sorted((way for way in ways if way.any()), key=lambda way: not way.any(1).all())


def _heeded(
    readings: list[Tensor],
    inputs: list[Tensor],
    arguments: Arguments,
    run: Callable[[Arguments], Any] | None,
) -> Tensor:
    """The reading under which other values at the padding leave the real positions as they are."""
    like = next((x for x in inputs if x.shape[:2] == readings[0].shape), None)
    if len(readings) == 1 or like is None or run is None:
        return readings[0]

    def output(real: Tensor) -> Tensor | None:
        places = like.detach().flatten(0, 1)
        others = places.flip(0).roll(len(places) // 3, 0).view(like.shape)
        changed = like.detach().where(
            real.to(like.device).view(*real.shape, *[1] * (like.ndim - 2)), others
        )
        found = run(arguments.copied(lambda x: changed if x is like else x.detach().clone()))
        floats = (x for x in tensors_of(found).values() if is_dense(x) and x.is_floating_point())
        return next((x.cpu() for x in floats if x.ndim), None)

    if (usual := output(torch.ones_like(readings[0]))) is None:
        return readings[0]
    leaks = []
    for real in readings:
        moved = output(real)
        same = moved is not None and moved.shape == usual.shape
        leaks.append(_distance(moved, usual, _spread(real, usual.shape, 0)) if same else 0.0)  # type: ignore[arg-type]
    return readings[leaks[0] > _LEAKS * max(leaks[1], _ROUNDING)]


def _spread(mask: Tensor, shape: torch.Size, new: int) -> Tensor | None:
    batch, length = mask.shape
    if len(shape) == 2 and shape[0] == batch * length:
        return mask.reshape(-1, 1)
    if len(shape) < 2:
        return None
    view = [1] * len(shape)
    if shape[0] == batch and length in shape[1:]:
        # Heads may come before the positions; channels too, but not in a tensor of three axes.
        axes = [axis for axis in range(1, len(shape)) if shape[axis] == length]
        found = torch.ones(view, dtype=torch.bool, device=mask.device)
        for axis in [axis for axis in axes if axis < len(shape) - 1] or axes:
            found = found & mask.view(batch, *view[1:axis], length, *view[axis + 1 :])
        return found
    if shape[:2] == (length, batch):
        return mask.T.reshape(length, batch, *view[2:])
    return _spread(mask[:, -new:], shape, 0) if 0 < new < length else None


def fitted(
    pieces: list[Tensor],
    like: Tensor,
    padding: Padding | None,
    batches: Mapping[int, int] | None = None,
) -> Tensor | None:
    """The candidate's calls as one tensor that matches `like`, the model's; None if they cannot.

    `batches` is as `batches_of` gives it.
    """
    pieces = [x.to(like.device) for x in pieces]
    if len(pieces) > 1 and pieces[0].shape == like.shape:
        # A table that each chunk asks for again.
        same = all(torch.equal(x, pieces[0]) for x in pieces)
        return pieces[0] if same else None
    real = padding.real(like.shape) if padding else None
    whole = _joined(pieces, like.shape)
    fits = whole is not None and _same_axes(whole.shape, like.shape)
    given = whole.reshape(like.shape) if whole is not None and fits else None
    if (axis := _short_axis(pieces, like.shape)) is not None:
        batch = (batches or {}).get(axis) or batches_of([(pieces, like)], padding).get(axis)
        if batch in _batches(pieces, like.shape):
            given = _interleaved(pieces, axis, batch)
    ways = [] if given is None else [given]
    if real is not None and real.shape == (*like.shape[:2], 1):
        ways += _repadded(pieces, whole, like, real[..., 0])
    elif padding and real is not None and like.ndim == 2 and real.shape == (len(like), 1):
        grid = padding.batch, -1, like.shape[1]
        even = whole is not None and whole.ndim == 2 and not len(whole) % padding.batch
        rows = whole.unflatten(0, grid[:2]) if whole is not None and even else whole
        ways += (
            x.view(like.shape)
            for x in _repadded(pieces, rows, like.reshape(grid), real.view(grid[:2]))
        )
    if whole is not None and given is None:
        ways += _cropped(whole, like.shape)
    if len(ways) == (given is not None):
        return given
    # Another arrangement has to be plainly the right one, or else a fault could pick it.
    distance, best = min((_distance(x, like, real), i) for i, x in enumerate(ways))
    if distance >= _RELATED:
        return given
    return ways[best] if given is None or _is_much_nearer(ways[best], given, like, real) else given


def _is_much_nearer(one: Tensor, other: Tensor, like: Tensor, real: Tensor | None) -> bool:
    """Where rows are much alike, every arrangement is near. So `one` must halve the mean distance,
    or the largest, which still shows one moved row among many."""
    new, old = (_distances(x, like, real) for x in (one, other))
    if not (len(new) and len(old)):
        return False
    return bool(new.mean() < old.mean() / 2 or new.max() < old.max() / 2)


def batches_of(
    tensors: list[tuple[list[Tensor], Tensor]], padding: Padding | None
) -> dict[int, int]:
    """How many sequences each step of decoding holds, for each axis on which a module sees the
    batch and the tokens as one. All of a call's tensors decide together, each as its pieces and the
    model's."""
    # A router's choices and their weights may be in any order within a row.
    listed = [like.shape for _, like in tensors if not like.is_floating_point()]
    along: dict[int, list[tuple[list[Tensor], Tensor]]] = {}
    for pieces, like in tensors:
        if (axis := _short_axis(pieces, like.shape)) is not None and _batches(pieces, like.shape):
            along.setdefault(axis, []).append((pieces, like))

    def distance(axis: int, batch: int) -> float:
        total = 0.0
        for pieces, like in along[axis]:
            sides = _interleaved(pieces, axis, batch).to(like.device), like
            x, y = (z.sort().values if like.ndim > 1 and like.shape in listed else z for z in sides)
            total += _distance(x, y, padding.real(like.shape) if padding else None)
        return total

    found = {}
    for axis, some in along.items():
        common = sorted(set.intersection(*({*_batches(x, like.shape)} for x, like in some)))
        found[axis] = min(common, key=partial(distance, axis)) if len(common) > 1 else 1
    return found


def _batches(pieces: list[Tensor], shape: torch.Size) -> list[int]:
    if len(pieces) < 2 or (axis := _short_axis(pieces, shape)) is None:
        return []
    lengths = [x.shape[axis] for x in pieces]
    common = math.gcd(*lengths) if sum(lengths) == shape[axis] else 0
    return [n for n in range(1, common + 1) if not common % n]


def _interleaved(pieces: list[Tensor], axis: int, batch: int) -> Tensor:
    steps = [x.unflatten(axis, (batch, x.shape[axis] // batch)) for x in pieces]
    return torch.cat(steps, axis + 1).flatten(axis, axis + 1)


def _short_axis(pieces: list[Tensor], shape: torch.Size) -> int | None:
    if any(x.ndim != len(shape) for x in pieces):
        return None
    short = {axis for x in pieces for axis, size in enumerate(shape) if x.shape[axis] != size}
    return short.pop() if len(short) == 1 else None


def _joined(pieces: list[Tensor], shape: torch.Size) -> Tensor | None:
    """Steps of decoding, or parts of the batch, along the one axis that is short."""
    if len(pieces) == 1:
        return pieces[0]
    whole = None if (axis := _short_axis(pieces, shape)) is None else torch.cat(pieces, axis)
    return whole if whole is not None and whole.shape == shape else None


def _same_axes(one: torch.Size, other: torch.Size) -> bool:
    """Whether one shape only merges neighbouring axes of the other."""
    first, second = ({1, *accumulate(shape, mul)} for shape in (one, other))
    return one.numel() == other.numel() and (first <= second or second <= first)


def _repadded(
    pieces: list[Tensor], whole: Tensor | None, like: Tensor, tokens: Tensor
) -> Iterator[Tensor]:
    """From the real tokens alone, or from rows that are padded on the other side or further."""
    width, counts = like.shape[-1], tokens.sum(1, keepdim=True)
    if any(x.shape[-1:] != (width,) for x in pieces):
        return
    packed = []
    if sum(x.numel() for x in pieces) == int(counts.sum()) * width:
        packed.append(torch.cat([x.reshape(-1, width) for x in pieces]))
    if whole is not None and whole.ndim == 3 and len(whole) == len(like):
        place = torch.arange(whole.shape[1], device=like.device)
        if len(place) >= counts.max():
            packed += [whole[place < counts], whole[place.flip(0) < counts]]
    for rows in packed:
        yield like.to(rows.dtype).index_put((tokens,), rows)


def _cropped(whole: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    if whole.ndim != len(shape) or any(a < b for a, b in zip(whole.shape, shape, strict=True)):
        return
    spare = [a - b for a, b in zip(whole.shape, shape, strict=True)]
    few = math.prod(x + 1 for x in spare) <= _MOST_OFFSETS
    for starts in product(*(range(x + 1) if few else sorted({0, x}) for x in spare)):
        yield whole[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))]


def _distance(x: Tensor, like: Tensor, real: Tensor | None) -> float:
    """From 0 to 1. Each row counts alike, so that a few wrong ones do not decide."""
    return float(_distances(x, like, real).mean().nan_to_num(0))


def _distances(x: Tensor, like: Tensor, real: Tensor | None) -> Tensor:
    """That of each row which is not zero on both sides."""
    sides = [
        torch.atleast_1d(y.float() if real is None else y.float().where(real, 0)) for y in (x, like)
    ]
    apart, *sizes = (y.norm(dim=-1) for y in (sides[0] - sides[1], *sides))
    used = (total := sizes[0] + sizes[1]) != 0
    return (apart / total)[used].nan_to_num(1, 1)
