"""The devices of a `shard_map`: their shards, and the collectives between them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.tracing.arrays import as_tensor
from tolmodel.tracing.jaxpr.reductions import add_rows

# For each named axis of the mesh, a device's index and the axis's size.
Place = Mapping[Any, tuple[int, int]]


def places(sizes: Mapping[Any, int]) -> list[Place]:
    return [
        {name: (index, sizes[name]) for name, index in zip(sizes, indices, strict=True)}
        for indices in product(*map(range, sizes.values()))
    ]


def rank(place: Place, names: Any) -> tuple[int, int]:
    """A device's index along one axis or several together, and how many there are."""
    index, count = 0, 1
    for name in _listed(names):
        own, size = place.get(name, (0, 1))
        index, count = index * size + own, count * size
    return index, count


def _listed(names: Any) -> tuple[Any, ...]:
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def shard(x: Any, spec: Sequence[Any], place: Place) -> Any:
    parts = [(*rank(place, names), size) for names, size in zip(spec, x.shape, strict=False)]
    return x[tuple(slice(i * size // n, (i + 1) * size // n) for i, n, size in parts)]


def joined(shards: Sequence[Tensor], spec: Sequence[Any], among: Sequence[Place]) -> Tensor:
    blocks = {
        tuple(rank(place, names)[0] for names in spec): x
        for place, x in zip(among, shards, strict=True)
    }

    def block(*index: int) -> Tensor:
        if (axis := len(index)) == len(spec):
            return blocks[index]
        return torch.cat([block(*index, i) for i in range(rank(among[0], spec[axis])[1])], axis)

    return block()


def groups(among: Sequence[Place], params: Mapping[str, Any]) -> list[list[int]]:
    """The devices that take part in each instance of a collective, in the order of their ranks."""
    names = _listed(params["axes"] if "axes" in params else params["axis_name"])
    found: dict[Any, list[int]] = {}
    for device in sorted(range(len(among)), key=lambda device: rank(among[device], names)):
        others = tuple(index for name, index in among[device].items() if name not in names)
        found.setdefault(others, []).append(device)
    if any(len(group) < rank(among[0], names)[1] for group in found.values()):
        raise ValueError("fn's devices take different branches, with a collective inside")
    parts = params.get("axis_index_groups") or [range(rank(among[0], names)[1])]
    return [[group[index] for index in part] for group in found.values() for part in parts]


def _sum(xs: list[Tensor]) -> Tensor:
    return add_rows(torch.stack(xs, -1))


def _all_gather(xs: list[Tensor], *, all_gather_dimension: int, tiled: bool, **_: Any) -> Any:
    return [(torch.cat if tiled else torch.stack)(xs, all_gather_dimension)] * len(xs)


def _reduce_scatter(xs: list[Tensor], *, scatter_dimension: int, tiled: bool, **_: Any) -> Any:
    total = _sum(xs)
    return total.chunk(len(xs), scatter_dimension) if tiled else total.unbind(scatter_dimension)


def _all_to_all(xs: list[Tensor], *, split_axis: int, concat_axis: int, **_: Any) -> Any:
    sent = [x.chunk(len(xs), split_axis) for x in xs]
    return [torch.cat(received, concat_axis) for received in zip(*sent, strict=True)]


def _permute(xs: list[Tensor], *, perm: Sequence[tuple[int, int]], **_: Any) -> Any:
    received = {target: xs[source] for source, target in perm}
    return [received.get(index, torch.zeros_like(xs[0])) for index in range(len(xs))]


# From one operand on each device of a group, to the result on each.
COLLECTIVES: dict[str, Callable[..., Sequence[Tensor]]] = {
    **dict.fromkeys(("psum", "psum2", "psum_invariant"), lambda xs, **_: [_sum(xs)] * len(xs)),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), _all_gather),
    "pmax": lambda xs, **_: [torch.stack(xs).amax(0)] * len(xs),
    "pmin": lambda xs, **_: [torch.stack(xs).amin(0)] * len(xs),
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "ppermute": _permute,
}


def axis_index(place: Place, axis_name: Any) -> Tensor:
    return as_tensor(np.int32(rank(place, axis_name)[0]))
