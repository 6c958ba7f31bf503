"""index_add and scatter_add: sums of unequal length, made by atomic additions in any order."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tolmodel.describe import layout, values
from tolmodel.describe.inputs import Given, as_input
from tolmodel.describe.kernel import REDUCTION_ARGUMENTS
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, as_float64
from tolmodel.model.sums.comparison import Side
from tolmodel.ops.base import COMMON_ARGUMENTS, register
from tolmodel.ops.reduction import Part, shorter_lengths
from tolmodel.ops.sum import AlongAxis
from tolmodel.ops.tensors import Tensors


def _is_index(operand: object) -> bool:
    return isinstance(operand, Given) and "int" in str(operand.array.dtype)


def _as_index(value: Any, argument: str) -> Given:
    index = as_input(np.asarray(value) if isinstance(value, list) else value, argument)
    if not isinstance(index, Given) or not _is_index(index):
        raise TypeError(f"{argument} must be a tensor or an array of integers; got {value!r:.60}")
    return index


@register
class IndexAdd(AlongAxis):
    name = "index_add"
    summary = "values added into zeros by index; n is the most that one element receives"
    meanings = AlongAxis.meanings | {"n": "the largest fan-in", "index": "where each value goes"}
    sparse = True
    arguments = (
        COMMON_ARGUMENTS
        | REDUCTION_ARGUMENTS
        | {"n": values.size, "dim": values.integer, "index": _as_index}
    )

    def describe(self, stated: dict[str, Any]) -> Problem:
        if any(map(_is_index, stated.get("inputs", ()))):
            stated = _from_torch_order(stated)
        dtypes, inputs = self.operands(stated, 1)
        source, index, dim = inputs[0], stated.get("index"), stated.get("dim", -1)
        defaults: dict[str, Any] = {"accum_dtype": dtypes[0]}
        if not isinstance(source, Given):
            if index is not None:
                raise ValueError("index goes with the source tensor as inputs; else give n")
            n = self.required(stated, "n", "the most values that one element receives")
        elif index is None:
            shape = layout.reduced_last(source, dim).shape
            n, defaults["numel"] = shape[-1], self.results(shape)
            if stated.get("n", n) != n:
                raise ValueError(f"n={stated['n']} is not the length of dim={dim}: give index too")
        else:
            array, targets = self.targets(source, index, dim)
            fan_ins = np.unique(targets, return_counts=True)[1]
            n = self.agreed(stated, n=int(fan_ins.max(initial=0)))["n"]
            defaults["numel"] = len(fan_ins) * math.prod(array.shape[:-1])
        return self.problem(
            stated, dtypes, inputs, {"n": n, "dim": dim, "index": index}, **defaults
        )

    def targets(self, source: Given, index: Given, dim: int) -> tuple[Any, Array]:
        """The source with its scattered axis last, and the element that each entry goes to."""
        array = layout.reduced_last(source, dim)
        if index.shape != (array.shape[-1],):
            raise ValueError(
                f"index of shape {index.shape} needs one entry for each of the {array.shape[-1]} "
                f"along dim={dim} of the inputs, of shape {source.shape}"
            )
        return array, as_float64(index.array)

    def lengths(self, problem: Problem) -> Mapping[int, float]:
        """Any share of the elements may have any fan-in, so each length counts in full."""
        return dict.fromkeys(shorter_lengths(problem["n"]), 1.0)

    def mean_magnitude(
        self, problem: Problem, magnitudes: list[float], shares: list[float]
    ) -> float:
        return (
            super().mean_magnitude(problem, magnitudes, shares)
            if problem.has_tensors
            else magnitudes[0]
        )

    def given(self, problem: Problem, sides: list[Side]) -> list[Part]:
        if problem["index"] is None:
            return super().given(problem, sides)
        tensors = Tensors(problem, sides)
        array, targets = self.targets(tensors.given[0], problem["index"], problem["dim"])
        order = np.argsort(targets, kind="stable")
        _, starts, fan_ins = np.unique(targets[order], return_index=True, return_counts=True)
        parts: list[Part] = []
        # Elements whose fan-ins lie within a factor of two are padded with zeros to one length.
        classes = np.ceil(np.log2(fan_ins))
        for chosen in (classes == size for size in np.unique(classes)[::-1]):
            first, count = starts[chosen, None], fan_ins[chosen, None]
            survey = tensors.survey(int(count.max()), problem.numel)

            def terms(piece: tuple[slice, ...], first: Any = first, count: Any = count) -> Array:
                *outer, rows, columns = piece
                place = np.arange(columns.start, columns.stop)
                entries = order[first[rows] + np.minimum(place, count[rows] - 1)]
                return tensors.read(0, array[tuple(outer)][..., entries]) * (place < count[rows])

            for read in tensors.row_readers((*array.shape[:-1], len(first), survey.n), terms):
                survey.add_rows(read)
            parts.append((survey.sums(tensors.shifts), float(chosen.mean())))
        return parts


@register
class ScatterAdd(IndexAdd):
    name = "scatter_add"
    summary = "the same, with an index for every value"

    def targets(self, source: Given, index: Given, dim: int) -> tuple[Any, Array]:
        if len(index.shape) != len(source.shape) or any(np.greater(index.shape, source.shape)):
            raise ValueError(f"index of shape {index.shape} must fit in the inputs' {source.shape}")
        used = Given(layout.native(source)[tuple(slice(size) for size in index.shape)])
        places = as_float64(layout.reduced_last(index, dim))
        rows = np.arange(math.prod(places.shape[:-1])).reshape(*places.shape[:-1], 1)
        targets = places + rows * (places.max(initial=0) + 1)
        return layout.reduced_last(used, dim).reshape(-1), targets.ravel()


def _from_torch_order(stated: dict[str, Any]) -> dict[str, Any]:
    """Accept inputs=(index, source) and (zeros, index, source)."""
    *before, index, source = stated["inputs"] if len(stated["inputs"]) > 1 else (None, None)
    if len(before) > 1 or not _is_index(index) or _is_index(source):
        raise TypeError(
            "inputs must be the floating-point source, (index, source) or (zeros, index, source)"
        )
    if before and layout.largest_magnitude(before[0], before[0].format):
        raise ValueError(
            "the tensor that is added into must be zeros. To cover its values, put them in front "
            "of the source, with their own positions in front of the index"
        )
    return {**stated, "inputs": (source,), "index": index}
