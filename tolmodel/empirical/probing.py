"""Measuring how a black box adds.

Nearly every experiment is one row with three terms: +M, -M and a small t. The result is t if the
large pair cancels before t joins either of them, or if the adder has the bits to hold both. So
lowering t gives the precision, and moving the terms gives the order. M is 1.5 times a power of two,
which keeps M + t and M - t in one binade.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolmodel.describe.kernel import Kernel
from tolmodel.describe.orders import Blocked, Order
from tolmodel.empirical import emulation
from tolmodel.empirical.black_box import BlackBox
from tolmodel.formats import Format, Rounding, bf16, fp16, fp32, fp64, tf32
from tolmodel.platforms.hardware import GPUS, USUAL_GPUS, tensor_core
from tolmodel.platforms.units import PROMOTION_INTERVAL, TensorCore
from tolmodel.report.layout import Page, Paged, Section

# The positions of +M, -M and t.
Triple = tuple[int, int, int]
# An experiment over positions has as many rows as hold this many values, within these limits.
_VALUES, _FEWEST_ROWS, _MOST_ROWS = 2**23, 32, 512
# Stochastic rounding of a tie goes the same way this many times with a chance of 2^-31.
_REPEATS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Mapping[str, Any], Paged):
    """Keyword arguments for `recommend`, and the evidence for each.

    `precision` is the accumulator's significant bits; `tensor_core` is set for a fused unit.
    """

    arguments: Mapping[str, Any]
    precision: int
    tensor_core: TensorCore | None
    _evidence: tuple[tuple[str, str], ...]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arguments)

    def __len__(self) -> int:
        return len(self.arguments)

    def __repr__(self) -> str:
        shown = {key: str(x) if isinstance(x, Format) else x for key, x in self.items()}
        return f"Probe({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def _page(self) -> Page:
        lead = "These hold for this size, layout and thread count: a kernel may choose by them."
        return Page(repr(self), [lead], [Section("Measured", self._evidence)])


class Experiments:
    def __init__(self, box: BlackBox) -> None:
        self.box, self.n = box, box.n
        self.count = min(max(_VALUES // box.n, _FEWEST_ROWS), _MOST_ROWS)
        exponents = np.array(box.exponents)
        returned = box.sums([{0: 2.0**e} for e in exponents]) == 2.0**exponents
        if not (returned[exponents == 0].all() and box.sums([{0: 1, box.n - 1: 2}]) == 3):
            raise ValueError(f"fn does not compute op {box.op!r}: 1 + 2 is not 3, or 1 is not 1")
        self.top = int(exponents[-1])
        # How many bits the largest term and the smallest that comes back span together.
        self.span = self.top - int(exponents[returned].min()) + 1

    def row(self, triple: Triple, bits: int, times: float = 1) -> dict[int, float]:
        """t is `times` the last place of a `bits`-bit M."""
        large = 1.5 * 2.0**self.top
        return dict(zip(triple, (large, -large, times * 2.0 ** (self.top + 1 - bits)), strict=True))

    def survives(self, triples: Sequence[Triple], bits: Any) -> NDArray[np.bool_]:
        rows = list(map(self.row, triples, np.broadcast_to(bits, len(triples)).tolist()))
        return self.box.sums(rows) == [row[t] for row, (*_, t) in zip(rows, triples, strict=True)]

    def precisions(self, triples: Sequence[Triple]) -> NDArray[np.int64]:
        """The most bits at which t survives in each, by bisection; `span` if it always does."""
        low: NDArray[np.int64] = np.ones(len(triples), np.int64)
        high = low + self.span
        while (high - low > 1).any():
            middle = (low + high) // 2
            kept = self.survives(triples, middle)
            low, high = np.where(kept, middle, low), np.where(kept, high, middle)
        return low

    def rounding(self, triple: Triple, bits: int) -> Rounding:
        """t of 1.5 last places is a tie, which becomes 2 to nearest and 1 toward zero."""
        signs = np.repeat([1, -1], _REPEATS)
        results = self.box.sums([self.row(triple, bits, 1.5 * sign) for sign in signs])
        return _classify(np.abs(results).reshape(2, -1) / 2.0 ** (self.top + 1 - bits))

    def output_rounding(self) -> Rounding:
        place = 16 * self.box.out_dtype.eps
        results = self.box.sums([{0: 16, 1: 1.5 * place}] * _REPEATS)
        return _classify((results[None] - 16) / place)

    def input_rounding(self) -> Rounding | None:
        """How float32 factors are cut to TF32, if they are."""
        whole, rest = self.box.sums([{0: 1 + x * tf32.eps, 1: -1} for x in (1, 0.75)]) / tf32.eps
        if whole != 1:
            raise ValueError(
                "fn casts its float32 inputs to fewer bits than TF32 has. Probe it with that "
                "narrower dtype, and give recommend the same with reference='unquantized'"
            )
        return "truncate" if rest == 0 else "nearest" if rest == 1 else None

    def rounds_products(self) -> bool:
        """Whether (1 + eps)^2 - (1 + 2 eps) loses its eps^2, where the result could show it."""
        eps, scale = self.box.format.eps, 2.0 ** (min(self.top, 8) // 2)
        rest, factor = (scale * eps) ** 2, scale * (1 + eps)
        (found,) = self.box.sums([{0: (factor, factor), 1: (-scale * (1 + 2 * eps), scale)}])
        return bool(found != rest == self.box.out_dtype.round(rest))

    def flushes(self) -> bool:
        """Whether a subnormal factor counts as zero, where its product would be normal."""
        return not self.box.sums([{0: (self.box.format.smallest_normal / 2, 2.0**10)}])[0]

    def width(self) -> int:
        """How many terms are aligned together: t is lost in the group of the cancelling pair."""
        others = range(2, min(self.n, 2 * PROMOTION_INTERVAL))
        return 2 + int((~self.survives([(0, 1, t) for t in others], self.span)).sum())

    def splits(self, bits: int) -> int:
        """t beside +M outlives a narrow partial sum only where -M is in the same run."""
        places = np.linspace(2, self.n - 1, min(self.count, self.n - 2)).round().astype(int)
        kept = self.survives([(0, place, 1) for place in places.tolist()], bits)
        return max(round(self.n / (2 + kept.mean() * (self.n - 2))), 2)

    def order(self, split_k: int) -> Order:
        """The named order that loses t in the same rows as the box, or else "any"."""
        n, rng = self.n, np.random.default_rng(0)
        # In blocks, the first neighbours that cancel before they meet term 0 start the second.
        guesses = {*range(2, self.count), *(1 << e for e in range(1, 40))}
        starts = sorted(
            x for x in guesses | {-(-n // parts) for parts in range(2, 17)} if 1 < x < n - 1
        )
        triples = [(start, start + 1, 0) for start in starts]
        for reach in np.geomspace(3, n, self.count).round().astype(int):
            places = rng.integers(n - reach + 1) + rng.choice(reach, 3, replace=False)
            triples.append(tuple(places.tolist()))
        kept = self.survives(triples, self.span)
        orders: list[Order] = ["sequential", "tree"]
        orders += [Blocked(start) for start in itertools.compress(starts, kept)][:1]

        def predicts(order: Order, triple: Triple, seen: bool) -> bool:
            terms = np.zeros((1, n))
            terms[0, list(triple)] = 2.0**40, -(2.0**40), 1
            kernel = Kernel(fp32, fp32, fp32, order, split_k=split_k)
            return bool(emulation.reduce(terms, kernel)[0]) == seen

        fits = (x for x in orders if all(map(predicts, itertools.repeat(x), triples, kept)))
        return next(fits, "any")


def _classify(places: NDArray[np.float64]) -> Rounding:
    """From repeats, along the last axis, of a tie between 1 and 2 last places."""
    if ((places == 1).any(-1) & (places == 2).any(-1)).any():
        return "stochastic"
    return "truncate" if (places == 1).any() else "nearest"


def _format(bits: int, dtype: Format) -> Format:
    """The widest ordinary format that has no more bits than were measured."""
    fitting = [
        fmt for fmt in (dtype, bf16, fp16, fp32, fp64) if fmt.precision <= bits and fmt != tf32
    ]
    if not fitting:
        raise ValueError(f"fn adds with {bits} bits, fewer than {dtype} has, or it overflows")
    return max(fitting, key=lambda fmt: fmt.precision)


def measure(box: BlackBox) -> Probe:
    lab, last = Experiments(box), box.n - 1
    near: list[Triple] = [(0, 1, 2), (0, 2, 1), (1, 2, 0)]
    far: list[Triple] = [(0, last, 1), (0, last, last - 1), (0, last, box.n // 2)]
    bits = lab.precisions(near + far)
    inner, outer = int(bits[:3].min()), int(bits[3:].min())
    found: dict[str, Any] = {"out_dtype": box.out_dtype}
    evidence = []

    # Among three terms added in pairs, one pair meets first, and then t survives at any size.
    core = None
    if box.multiplies and bits[:3].max() < lab.span:
        core = TensorCore(lab.width(), inner - 1)
        stored = min(inner, fp32.precision)
        if core.width < box.n:
            core = replace(core, rounding=lab.rounding((0, core.width, 1), stored))
        found["accum_dtype"] = fp32
        text = f"{core.width} products at a time are cut to {core.fraction_bits} fraction bits"
        evidence.append(("matrix unit", f"{text}; their sum is rounded: {core.rounding}"))
    elif inner == lab.span:
        stored = inner
        found["accum_dtype"] = fp32 if inner > fp16.precision else _format(inner, box.format)
        text = f"at least {inner} bits, all that {box.format} terms can show"
        evidence.append(("accumulator", f"{text}; taken as {found['accum_dtype']}"))
    else:
        stored = inner
        found["accum_dtype"] = _format(inner, box.format)
        found["accum_rounding"] = lab.rounding(near[int(bits[:3].argmin())], inner)
        text = f"a small term survives beside a large one down to {inner} bits"
        evidence.append(("accumulator", f"{text}: {found['accum_dtype']}"))
        evidence.append(("its rounding", f"a tie is rounded: {found['accum_rounding']}"))

    if outer < stored and _format(outer, box.format) != found["accum_dtype"]:
        found |= {"split_k": lab.splits(stored), "reduce_dtype": _format(outer, box.format)}
        text = f"about {found['split_k']} partial sums keep only {outer} bits"
        evidence.append(("partial sums", f"{text}: {found['reduce_dtype']}"))

    found["order"] = "any" if core or inner == lab.span else lab.order(found.get("split_k", 1))
    if found["order"] != "any":
        evidence.append(
            ("order", f"small terms are lost exactly where {found['order']} loses them")
        )
    elif not core:
        evidence.append(("order", "not shown to be sequential, a tree or blocked; 'any' covers it"))

    if box.out_dtype.precision + 1 < min(stored, outer):
        found["rounding"] = lab.output_rounding()
        evidence.append(("output", f"the cast to {box.out_dtype} rounds: {found['rounding']}"))
    if box.multiplies:
        factors = box.format
        if min(stored, outer) >= 2 * factors.precision and lab.rounds_products():
            raise ValueError(
                "fn rounds each product before it adds them, as (a * b).sum(-1) does. "
                "recommend has no argument for that: give such code to recommend_for"
            )
        if factors == fp32 and stored >= fp32.precision and (cut := lab.input_rounding()):
            found |= {"input_precision": (factors := tf32), "input_rounding": cut}
            evidence.append(("inputs", f"float32 factors are cut to TF32: {cut}"))
        found |= _hardware(lab, core, factors, evidence) if core else {"hardware": "cpu"}
        core = core and _from_table(core, factors)
        if factors == fp16 and lab.flushes():
            found["hardware"] = next(gpu for gpu in GPUS if fp16 in GPUS[gpu].flushes)
            evidence.append(("subnormals", f"are flushed to zero, as on {found['hardware']}"))
    return Probe(found, inner, core, tuple(evidence))


def _from_table(core: TensorCore, factors: Format) -> TensorCore:
    """The known unit with these measurements, whose design they do not show by themselves."""
    known = filter(None, (tensor_core(gpu, factors) for gpu in GPUS))
    return next((x for x in known if replace(x, design="fused", lanes=1) == core), core)


def _hardware(
    lab: Experiments, core: TensorCore, factors: Format, evidence: list[tuple[str, str]]
) -> dict[str, Any]:
    gpus = [gpu for gpu in GPUS if tensor_core(gpu, factors) == _from_table(core, factors)]
    gpus.sort(key=lambda gpu: gpu not in USUAL_GPUS)
    text = f"the table has this unit for {', '.join(gpus)}"
    unknown = "this unit is not in the table, so 'any' may not cover it: use verify(kernel=...)"
    evidence.append(("hardware", text if gpus else unknown))
    found: dict[str, Any] = {"hardware": gpus[0] if gpus else "any"}
    if core.stored != fp32 and lab.n > PROMOTION_INTERVAL:
        # t in one interval, and the pair in the next. Without room, fast is the safe guess.
        apart = (PROMOTION_INTERVAL, PROMOTION_INTERVAL + 1, 0)
        promoted = lab.n > apart[1] and lab.survives([apart], fp32.precision)[0]
        found["fast_accum"] = not promoted
        seen = "moves" if promoted else "was not seen to move"
        evidence.append(("fast_accum", f"the running sum {seen} into float32"))
    return found
